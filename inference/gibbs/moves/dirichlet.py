"""The conjugate update of a Dirichlet or beta site, which adds counts to its concentration."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.call import Draw
from sharedparts.model.numerics import overrelaxation
from sharedparts.model.numerics.variates import dirichlet
from sharedparts.model.structure import Step


def dirichlet_draw(step: Step) -> Move:
    """Make the move that draws a Dirichlet or beta site from its full conditional.

    The move's `mode` is the normalised concentration, which is the mode in unconstrained
    coordinates.
    """
    (name,) = step.sites

    def concentration(problem: Problem, state: State) -> Array:
        prior = problem.at(state.draw)(problem.program.sites[name].form)
        return prior.concentration + site_counts(step, problem, state)

    def as_site(shares: Array) -> Draw:
        if step.kind == "beta":  # The value 1 is outside the support.
            return {name: jnp.minimum(shares[..., 0], 1 - jnp.finfo(shares.dtype).epsneg)}
        return {name: shares}

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        found = concentration(problem, state)
        if step.overrelaxed:
            reflected = overrelaxation.dirichlet(key, found, state.draw[name])
            return state.with_values({name: reflected}), 1.0
        return state.with_values(as_site(dirichlet(key, found))), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        found = concentration(problem, state)
        return as_site(found / found.sum(axis=-1, keepdims=True))

    kind = "beta draw" if step.kind == "beta" else "Dirichlet draw"
    return Move("overrelaxed " * step.overrelaxed + kind, step.sites, update, mode=mode)


def site_counts(step: Step, problem: Problem, state: State) -> Array:
    """Count the observations that fall on each entry θ of a Dirichlet or beta site.

    Reading the model has established that the site's terms, apart from its prior, are Σ n log θ
    plus a constant. Their gradient at θ = 1 is therefore the counts n, however the model indexes,
    concatenates or multiplies the site. For a beta site, the result has a last axis that holds the
    successes and the failures.
    """
    (name,) = step.sites
    others, ones = [term for term in step.terms if term != name], jnp.ones_like(state.draw[name])

    def log_likelihood(value: Array) -> Array:
        forms = problem.forms(state.draw | {name: value}, state.statistics, others)
        return sum((form.log_density().sum() for form in forms.values()), jnp.zeros(()))

    if step.kind == "dirichlet":
        return jax.grad(log_likelihood)(ones)
    # The derivative of a log x + b log(1 − x) is 2a − 2b at x = 1/2, and 4a − 4b/3 at x = 1/4.
    # Solving these two equations gives the successes a and the failures b.
    at_half, at_quarter = jax.vmap(jax.grad(log_likelihood))(jnp.stack([ones / 2, ones / 4]))
    failures = 3 / 8 * (at_quarter - 2 * at_half)
    return jnp.round(jnp.stack([failures + at_half / 2, failures], axis=-1))
