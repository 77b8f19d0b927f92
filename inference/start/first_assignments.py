"""The starting point that all algorithms share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import biject_to

from sharedparts.inference.conjugate.conditionals import point_estimate
from sharedparts.inference.conjugate.families import sum_by
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import num_occupied, recount, sampled_references
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.inference.start.mode_search import num_rounds, search
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams


@jax.jit
def init(key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
    """Assignments that occupy every part, an r for each image, and Θ̂ given those.

    A small problem is searched for its best mode. A large one starts from random assignments and
    the images' centroids. The log joint is −∞ until the first sweep.
    """
    key, subkey = streams.split(key)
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
    elif not given and num_rounds(problem):
        references = sampled_references(problem, draw).mean.array()
        assignments, references = search(subkey, problem, references)
        assignments = _occupying_all(assignments, problem.num_parts)
        draw |= {"reference": references} if "reference" in draw else {}
    else:
        assignments = _dealt(subkey, corpus.num_features, problem.num_parts)
    statistics = recount(problem, assignments, draw)
    draw = point_estimate(problem, statistics, sampled_references(problem, draw), draw)
    log_joint = jnp.full((), -jnp.inf, float)
    return GibbsState(draw, assignments, None, log_joint, num_occupied(statistics), key)


def _occupying_all(assignments: Int[Array, " feature"], num_parts: int) -> Int[Array, " feature"]:
    """Give each empty part a feature, since it would rarely revive by itself."""
    stride, parts = len(assignments) // num_parts, jnp.arange(num_parts, dtype=jnp.int32)
    empty = jnp.bincount(assignments, length=num_parts) == 0
    return assignments.at[parts * stride].set(jnp.where(empty, parts, assignments[parts * stride]))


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
    firsts = (streams.uniform(key, (num_features // num_parts + 1,)) * num_parts).astype(jnp.int32)
    return (firsts[rounds] + places) % num_parts
