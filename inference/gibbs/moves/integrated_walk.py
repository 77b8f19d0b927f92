"""A random walk of a few numbers, with a conjugate normal site integrated out.

Given the normal site, a spread that scales it can hardly move. So each proposal comes with a new
draw of that site from its conditional, which leaves only the marginal density in the test.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.gibbs.moves.conjugate_proposals import normal_conditional
from sharedparts.inference.gibbs.moves.target import log_ratio
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State, label_of
from sharedparts.model.call import coordinates_of, log_jacobian
from sharedparts.model.numerics import streams
from sharedparts.model.structure import Step

_TARGET_ACCEPTANCE = 0.4


def integrated_walk(step: Step) -> Move:
    walker, normal = step.sites
    name = f"random walk, with {normal} integrated out"
    label, of_normal = label_of(name, step.sites), step._replace(sites=(normal,))

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
        step_key, draw_key, accept_key = streams.split(key, 3)
        (log_size, num_adapted), sites = state.tuning[label], problem.call.trace(state.draw)
        old = coordinates_of(sites)[walker]
        new = old + jnp.exp(log_size) * streams.normal(step_key, old.shape)
        site = problem.call.trace(state.draw, {walker: new})[walker]

        def redrawn(value: Array) -> tuple[Array, Array, Array]:
            there = state._replace(draw=state.draw | {walker: value})
            conditional = normal_conditional(of_normal, problem, there)
            drawn, present = conditional.draw(draw_key), state.draw[normal].ravel()
            return drawn, conditional.log_density(drawn), conditional.log_density(present)

        # A loop, so that the conditional is compiled once for both directions.
        drawn, there, back = jax.lax.map(redrawn, jnp.stack([site["value"], state.draw[walker]]))
        proposal = {walker: site["value"], normal: drawn[0].reshape(state.draw[normal].shape)}
        jacobian = (log_jacobian(site, new) - log_jacobian(sites[walker], old)).sum()
        gain = log_ratio(problem, state, proposal, step.terms)
        state, rate = state.accepting(accept_key, proposal, gain + jacobian + back[1] - there[0])
        log_size += state.adapting * 2 * (rate - _TARGET_ACCEPTANCE) / jnp.sqrt(num_adapted + 4)
        tuning = log_size, num_adapted + state.adapting
        return state._replace(tuning=state.tuning | {label: tuning}), rate

    return Move(
        name, step.sites, update, tuning=lambda *_: (jnp.full((), -1, float), jnp.zeros(()))
    )
