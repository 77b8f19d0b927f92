"""The starting point that all algorithms share."""

import os
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import biject_to

from sharedparts.inference.call import Draw
from sharedparts.inference.conditionals import point_estimate
from sharedparts.inference.conjugate import sum_by
from sharedparts.inference.problem import Problem
from sharedparts.inference.state import GibbsState
from sharedparts.inference.statistics import recount, sampled_references, summarise


def init(key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
    """Assignments that occupy every part, r at each image's centroid, and Θ̂ given those."""
    key, subkey = jax.random.split(key)
    corpus = problem.corpus
    draw = {
        name: biject_to(concentration.prior.support)(jnp.zeros(()))
        for name, concentration in {"alpha": problem.alpha, "beta": problem.beta}.items()
        if concentration.prior is not None
    }
    points = corpus.positions
    if problem.references is not None:
        draw["reference"] = given.get("reference", _centroids(problem))
        points = points - draw["reference"][corpus.image_index]
    if problem.parts is not None:
        shape = problem.num_banks, problem.num_parts, 2
        draw["part_mean"] = problem.unbanked(jnp.broadcast_to(points.mean(axis=0), shape))
    if "assignments" in given:
        assignments = given["assignments"].astype(jnp.int32)
    else:
        assignments = _scatter(subkey, problem, points)
    statistics = recount(problem, assignments, draw)
    draw = point_estimate(problem, statistics, sampled_references(problem, draw), draw)
    return GibbsState(draw, assignments, None, **summarise(problem, statistics, draw), rng_key=key)


def _centroids(problem: Problem) -> Float[Array, "image 2"]:
    corpus = problem.corpus
    centre = corpus.positions.mean(axis=0)
    offsets = sum_by(corpus.positions - centre, corpus.image_index, corpus.num_images)
    return centre + offsets / jnp.maximum(corpus.lengths, 1)[:, None]


def _scatter(key: PRNGKeyArray, problem: Problem, points) -> Int[Array, " feature"]:
    mode = os.environ.get("START", "random")
    P, N = problem.num_parts, len(points)
    if mode == "random":
        return jax.random.randint(key, (N,), 0, P, jnp.int32)
    cat = problem.corpus.category_index[problem.corpus.image_index]
    idx = jax.random.choice(key, N, (P,), replace=False)
    if mode == "space":
        return jax.lax.map(lambda p: ((points[idx] - p) ** 2).sum(-1).argmin(), points, batch_size=1024).astype(jnp.int32)
    if mode == "cat":
        return jax.lax.map(lambda a: (((points[idx] - a[0]) ** 2).sum(-1) + 10 * (cat[idx] != a[1])).argmin(), (points, cat), batch_size=1024).astype(jnp.int32)
