"""Random walks along ridges that moves of one site at a time cross too slowly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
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


def carrying_walk(step: Step) -> Move:
    """Where data say little about a site, it and its spread form a funnel.

    So the site is carried along, as if it were not centred: it keeps its distance from its prior's
    location in units of its prior's scale (Yu and Meng, 2011).
    """
    walker, carried = step.sites

    def propose(
        key: PRNGKeyArray, size: Array, problem: Problem, state: State
    ) -> tuple[Draw, Array]:
        before = problem.call.trace(state.draw)
        old = coordinates_of(before)
        new = {walker: old[walker] + size * streams.normal(key, old[walker].shape)}
        prior, moved = (
            location_scale_family(sites[carried]["fn"])
            for sites in (before, problem.call.trace(state.draw, new))
        )
        assert prior is not None
        assert moved is not None
        ratio = jnp.broadcast_to(moved.scale / prior.scale, old[carried].shape)
        new[carried] = moved.loc + ratio * (old[carried] - prior.loc)
        after = problem.call.trace(state.draw, new)
        jacobians = [log_jacobian(after[x], new[x]) - log_jacobian(before[x], old[x]) for x in new]
        correction = jnp.log(ratio).sum() + jacobians[0].sum() + jacobians[1].sum()
        return {name: after[name]["value"] for name in new}, correction

    return _adaptive(f"random walk, carrying {carried}", step, propose)


def location_scale_family(prior: dist.Distribution) -> dist.Distribution | None:
    """The distribution of one entry, if `loc` and `scale` place its unconstrained value."""
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    families = dist.Normal, dist.LogNormal, dist.Laplace, dist.StudentT, dist.Cauchy, dist.Logistic
    return prior if isinstance(prior, families) else None


def trade_of_sizes(step: Step) -> Move:
    """Enlarge a scale and shrink what it multiplies, which leaves the likelihood as it is."""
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
