"""Random walks along ridges that moves of one site at a time cross too slowly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.gibbs.moves.conjugate_proposals import normal_conditional
from sharedparts.inference.gibbs.moves.target import log_ratio
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State, label_of
from sharedparts.inference.symmetries import stretched
from sharedparts.model.call import Draw, coordinates_of, log_jacobian
from sharedparts.model.numerics import streams
from sharedparts.model.structure import Step

_TARGET_ACCEPTANCE = 0.4

# From a key and a step size to new values, and the log of their Hastings ratio and Jacobian.
Propose = Callable[[PRNGKeyArray, Array, Problem, State], tuple[Draw, Array]]


def integrated_walk(step: Step) -> Move:
    """Given a normal site, a spread that scales it can hardly move.

    So each proposal comes with a new draw of that site from its conditional, which leaves only the
    marginal density in the test.
    """
    walker, normal = step.sites

    def propose(
        key: PRNGKeyArray, size: Array, problem: Problem, state: State
    ) -> tuple[Draw, Array]:
        (step_key, draw_key), sites = streams.split(key), problem.call.trace(state.draw)
        old = coordinates_of(sites)[walker]
        new = old + size * streams.normal(step_key, old.shape)
        site = problem.call.trace(state.draw, {walker: new})[walker]

        def redrawn(value: Array) -> tuple[Array, Array, Array]:
            there = state._replace(draw=state.draw | {walker: value})
            conditional = normal_conditional(step._replace(sites=(normal,)), problem, there)
            drawn, present = conditional.draw(draw_key), state.draw[normal].ravel()
            return drawn, conditional.log_density(drawn), conditional.log_density(present)

        # A loop, so that the conditional is compiled once for both directions.
        drawn, there, back = jax.lax.map(redrawn, jnp.stack([site["value"], state.draw[walker]]))
        proposal = {walker: site["value"], normal: drawn[0].reshape(state.draw[normal].shape)}
        jacobian = (log_jacobian(site, new) - log_jacobian(sites[walker], old)).sum()
        return proposal, jacobian + back[1] - there[0]

    return _adaptive(f"random walk, with {normal} integrated out", step, propose)


def trade_of_sizes(step: Step) -> Move:
    """Make every image larger and every part smaller, which leaves the likelihood as it is."""
    powers = dict(zip(step.sites, step.powers, strict=True))

    def propose(
        key: PRNGKeyArray, size: Array, problem: Problem, state: State
    ) -> tuple[Draw, Array]:
        change = size * streams.normal(key, ())
        free = coordinates_of(problem.call.trace(state.draw))
        jacobian = change * sum(power * free[name].size for name, power in powers.items())
        return stretched(state.draw, powers, change), jacobian

    return _adaptive("trade of sizes", step, propose)


def _adaptive(name: str, step: Step, propose: Propose) -> Move:
    label = label_of(name, step.sites)

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
        (propose_key, accept_key), (log_size, count) = streams.split(key), state.tuning[label]
        proposal, correction = propose(propose_key, jnp.exp(log_size), problem, state)
        gain = log_ratio(problem, state, proposal, step.terms)
        state, rate = state.accepting(accept_key, proposal, gain + correction)
        log_size += state.adapting * 2 * (rate - _TARGET_ACCEPTANCE) / jnp.sqrt(count + 4)
        tuning = state.tuning | {label: (log_size, count + state.adapting)}
        return state._replace(tuning=tuning), rate

    def tuning(problem: Problem, state: State) -> tuple[Array, Array]:
        return jnp.full((), -1, float), jnp.zeros(())

    return Move(name, step.sites, update, tuning=tuning)
