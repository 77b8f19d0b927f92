"""Learning α and β, with θ and φ integrated out."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.conditionals import weight_counts
from sharedparts.inference.problem import Concentration, Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import log_rising

# The posterior's width on the log scale shrinks with the corpus. One of these will suit it.
_STEP_SIZES = (1.5, 0.5, 0.15, 0.05, 0.015)


def _update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
    draw, statistics = state.draw, state.statistics
    rates: list[Array] = []
    candidates = {
        "alpha": (problem.priors.alpha, weight_counts(problem, statistics)),
        "beta": (problem.priors.beta, statistics.word_counts),
    }
    for subkey, (role, (concentration, counts)) in zip(
        streams.split(key), candidates.items(), strict=True
    ):
        if problem.structure.samples(role):
            value = getattr(problem.parameters(draw), role)
            value, rate = _metropolis(subkey, concentration, counts, value)
            draw, rates = problem.updated(draw, **{role: value}), [*rates, rate]
    return state._replace(draw=draw), jnp.array(rates)


def _metropolis(
    key: PRNGKeyArray, concentration: Concentration, counts: Array, value: Array
) -> tuple[Array, Array]:
    """Random-walk Metropolis steps on the logarithm, and which were accepted."""
    base, prior = concentration
    assert prior is not None

    def log_terms(value: Array) -> Array:
        entries = log_rising(base * value, counts).sum(axis=1)
        return entries - log_rising(base.sum(axis=1) * value, counts.sum(axis=1))

    def step(
        state: tuple[Array, Array], noise: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (value, terms), (jump, threshold) = state, noise
        proposal = value * jnp.exp(jump)
        proposed_terms = log_terms(proposal)
        gain = (proposed_terms - terms).sum() + prior.log_prob(proposal) - prior.log_prob(value)
        accept = prior.support(proposal) & (gain + jump > -threshold)
        return (
            jnp.where(accept, proposal, value),
            jnp.where(accept, proposed_terms, terms),
        ), accept

    jump_key, threshold_key = streams.split(key)
    jumps = jnp.array(_STEP_SIZES) * streams.normal(jump_key, (len(_STEP_SIZES),))
    thresholds = -jnp.log(streams.uniform(threshold_key, jumps.shape))
    (value, _), accepted = jax.lax.scan(step, (value, log_terms(value)), (jumps, thresholds))
    return value, accepted


learn_concentrations = Move("collapsed Metropolis", ("alpha", "beta"), _update)
