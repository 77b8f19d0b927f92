"""Gibbs sampling for new categories, whose parts are given and stay fixed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from sharedparts.inference.conjugate.conditionals import all_reference_conditionals
from sharedparts.inference.conjugate.families import sum_by
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import (
    recount,
    reference_moments,
    sampled_references,
    weight_counts,
)
from sharedparts.inference.gibbs.estimates import sample_assignments
from sharedparts.model.call import Draw
from sharedparts.model.numerics.plane import Symmetric, Vector

OWN_SITES = ("part_weights", "reference_mean", "reference_cov", "reference")


class TransferState(NamedTuple):
    """A draw and a point estimate of the sites that belong to the new categories."""

    draw: Draw
    estimate: Draw
    assignments: Int[Array, " feature"]
    rng_key: PRNGKeyArray


@jax.jit
def init(key: PRNGKeyArray, problem: Problem, fitted: Draw) -> TransferState:
    """Start as the average fitted category, placed by each image's centroid."""
    corpus, weights = problem.corpus, fitted["part_weights"].mean(axis=0)
    own = {"part_weights": jnp.tile(weights, (corpus.num_categories, 1))}
    if problem.references is not None:
        offsets = corpus.positions - weights @ fitted["part_mean"]
        sums = sum_by(offsets, corpus.image_index, corpus.num_images)
        own["reference"] = sums / jnp.maximum(corpus.lengths, 1)[:, None]
        own["reference_mean"] = jnp.zeros((corpus.num_categories, 2))
        own["reference_cov"] = jnp.zeros((corpus.num_categories, 2, 2))
    return TransferState(own, own, jnp.zeros(corpus.num_features, jnp.int32), key)


@jax.jit
def step(problem: Problem, fitted: Draw, state: TransferState) -> TransferState:
    """Draw z, then θ, ζ and Φ, and then r, given the parts in `fitted`."""
    key, *keys = jax.random.split(state.rng_key, 6)
    sites = fitted | state.draw
    assignments = sample_assignments(keys[0], sites, problem.corpus)
    statistics = recount(problem, assignments, sites)
    counts = problem.concentrations(sites)[0] + weight_counts(problem, statistics)
    weights = jax.nn.softmax(jax.random.loggamma(keys[1], counts))
    draw = {"part_weights": jnp.maximum(weights, jnp.finfo(weights.dtype).tiny)}
    estimate = {"part_weights": counts / counts.sum(axis=1, keepdims=True)}
    if problem.references is not None:
        moments = reference_moments(problem, sampled_references(problem, sites))
        posterior = problem.references.given(moments)
        category = posterior.draw(
            jax.random.loggamma(keys[2], posterior.gamma_shapes()),
            jax.random.normal(keys[3], (3, len(counts))),
        )
        parts = Vector.of(sites["part_mean"][None]), Symmetric.of(sites["part_cov"][None])
        gaussians = {"part": parts, "reference": category}
        mean, cov = all_reference_conditionals(problem, statistics.image_parts, gaussians)
        noise = Vector(*jax.random.normal(keys[4], (2, problem.corpus.num_images)))
        draw |= _reference_sites(*category, mean + cov.root_times(noise))
        estimate |= _reference_sites(*posterior.point_estimate(), mean)
    return TransferState(draw, estimate, assignments, key)


def _reference_sites(mean: Vector, cov: Symmetric, reference: Vector) -> Draw:
    return dict(zip(OWN_SITES[1:], (mean.array(), cov.array(), reference.array()), strict=True))
