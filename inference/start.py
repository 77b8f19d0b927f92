"""The starting point that all algorithms share."""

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
    """Assignments that occupy every part, r from each image's centroid, and Θ̂ given those."""
    key, subkey = jax.random.split(key)
    corpus = problem.corpus
    draw = {
        name: biject_to(prior.support)(jnp.zeros(())) for name, prior in problem.learned.items()
    }
    if problem.references is not None:
        draw["reference"] = given.get("reference", _centroids(problem))
    if problem.parts is not None:
        shape = problem.num_banks, problem.num_parts, 2
        draw["part_mean"] = problem.unbanked(jnp.broadcast_to(corpus.positions.mean(axis=0), shape))
    if "assignments" in given:
        assignments = given["assignments"].astype(jnp.int32)
    else:
        assignments = _dealt(subkey, corpus.num_features, problem.num_parts)
    statistics = recount(problem, assignments, draw)
    draw = point_estimate(problem, statistics, sampled_references(problem, draw), draw)
    return GibbsState(draw, assignments, None, **summarise(problem, statistics, draw), rng_key=key)


def _centroids(problem: Problem) -> Float[Array, "image 2"]:
    corpus = problem.corpus
    centre = corpus.positions.mean(axis=0)
    offsets = sum_by(corpus.positions - centre, corpus.image_index, corpus.num_images)
    return offsets / jnp.maximum(corpus.lengths, 1)[:, None]


def _dealt(key: PRNGKeyArray, num_features: int, num_parts: int) -> Int[Array, " feature"]:
    """Deal the parts out like cards, each round from a random part.

    All parts start broad and alike, and draw apart gradually. That finds better modes than
    starting from spatial clusters, which tend to stay split or merged.
    """
    rounds, places = jnp.divmod(jnp.arange(num_features, dtype=jnp.int32), num_parts)
    firsts = jax.random.randint(key, (num_features // num_parts + 1,), 0, num_parts, jnp.int32)
    return (firsts[rounds] + places) % num_parts
