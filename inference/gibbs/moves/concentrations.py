"""Learning α and β, with θ and φ integrated out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.conjugate.problem import Concentration, Problem
from sharedparts.inference.conjugate.statistics import Statistics, weight_counts
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams

# The posterior's width on the log scale shrinks with the corpus. One of these will suit it.
_STEP_SIZES = (1.5, 0.5, 0.15, 0.05, 0.015)


def update_concentrations(
    key: PRNGKeyArray, problem: Problem, statistics: Statistics, draw: Draw
) -> Draw:
    """New values of whichever of α and β the model learns, given z."""
    candidates = {
        "alpha": (problem.alpha, weight_counts(problem, statistics)),
        "beta": (problem.beta, statistics.word_counts),
    }
    return {
        name: _metropolis(streams.split(key)[index], concentration, counts, draw[name])
        for index, (name, (concentration, counts)) in enumerate(candidates.items())
        if concentration.prior is not None
    }


def _metropolis(
    key: PRNGKeyArray, concentration: Concentration, counts: Array, value: Array
) -> Array:
    """Random-walk Metropolis steps on the logarithm."""
    base, prior = concentration

    def log_rising(start: Array, steps: Array) -> Array:
        # log Γ(start + steps) − log Γ(start), less a large constant that float32 cannot carry.
        return jnp.where(steps > 0, -betaln(start, jnp.maximum(steps, 1)), 0)

    def log_terms(value: Array) -> Array:
        entries = log_rising(base * value, counts).sum(axis=1)
        return entries - log_rising(base.sum(axis=1) * value, counts.sum(axis=1))

    def step(state: tuple[Array, Array], noise: tuple[Array, Array]) -> tuple[Any, None]:
        (value, terms), (jump, threshold) = state, noise
        proposal = value * jnp.exp(jump)
        proposed_terms = log_terms(proposal)
        gain = (proposed_terms - terms).sum() + prior.log_prob(proposal) - prior.log_prob(value)
        accept = prior.support(proposal) & (gain + jump > -threshold)
        return (jnp.where(accept, proposal, value), jnp.where(accept, proposed_terms, terms)), None

    jump_key, threshold_key = streams.split(key)
    jumps = jnp.array(_STEP_SIZES) * streams.normal(jump_key, (len(_STEP_SIZES),))
    thresholds = -jnp.log(streams.uniform(threshold_key, jumps.shape))
    (value, _), _ = jax.lax.scan(step, (value, log_terms(value)), (jumps, thresholds))
    return value
