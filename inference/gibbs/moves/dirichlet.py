"""Draw a Dirichlet or beta site from its conditional, by adding counts to its concentration."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.call import Draw
from sharedparts.model.numerics.variates import dirichlet
from sharedparts.model.structure import Step


def dirichlet_draw(step: Step) -> Move:
    (name,) = step.sites

    def concentration(problem: Problem, state: State) -> Array:
        prior = problem.at(state.draw)(problem.program.sites[name].form)
        return prior.concentration + site_counts(step, problem, state)

    def as_site(shares: Array) -> Draw:
        if step.kind == "beta":  # The value 1 is outside the support.
            return {name: jnp.minimum(shares[..., 0], 1 - jnp.finfo(shares.dtype).epsneg)}
        return {name: shares}

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        return state.with_values(as_site(dirichlet(key, concentration(problem, state)))), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        found = concentration(problem, state)
        return as_site(found / found.sum(axis=-1, keepdims=True))

    return Move(
        "beta draw" if step.kind == "beta" else "Dirichlet draw", step.sites, update, mode=mode
    )


def site_counts(step: Step, problem: Problem, state: State) -> Array:
    """How many observations fall on each entry θ of the site.

    The plan has shown that the terms besides the prior are Σ n log θ plus a constant. Their
    derivative at θ = 1 is therefore n, however the model indexes, joins or multiplies the site.
    """
    (name,) = step.sites
    others, ones = [term for term in step.terms if term != name], jnp.ones_like(state.draw[name])

    def log_likelihood(value: Array) -> Array:
        forms = problem.forms(state.draw | {name: value}, state.statistics, others)
        return sum((form.log_density().sum() for form in forms.values()), jnp.zeros(()))

    if step.kind == "dirichlet":
        return jax.grad(log_likelihood)(ones)
    # The derivative of a log x + b log(1 − x) is 2a − 2b at 1/2, and 4a − 4b/3 at 1/4.
    at_half, at_quarter = jax.vmap(jax.grad(log_likelihood))(jnp.stack([ones / 2, ones / 4]))
    failures = 3 / 8 * (at_quarter - 2 * at_half)
    return jnp.round(jnp.stack([failures + at_half / 2, failures], axis=-1))
