"""Draw a site of an edited model from the conditional that it would have if it were conjugate.

The conditional's parameters are read off the derivatives of the model's own density, at a point
that does not depend on the site's value. The draw is then a Metropolis proposal under that density.
So it is always accepted where the site is conjugate, and is still exact where it only seemed so.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.density import WEIGHTS_TOTAL, total
from sharedparts.inference.gibbs.moves.target import Layout, Normal, log_ratio, terms_at
from sharedparts.inference.problem import Problem, concentration_of
from sharedparts.inference.sweep import Move, State
from sharedparts.model.call import Draw, plates_of
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.variates import dirichlet, log_gammas
from sharedparts.model.places import unexpanded
from sharedparts.model.structure import Step


class Conditional(NamedTuple):
    """A supposed conditional of one site.

    Attributes:
        centre: The site's point estimate.
        terms: The terms of the model's density that it stands for.
        log_ratio: By how much it supposes that they gain, from a second value to a first.
    """

    draw: Callable[[PRNGKeyArray], Array]
    centre: Array
    terms: tuple[str, ...]
    log_ratio: Callable[[Array, Array], Array]


def conjugate_proposal(step: Step) -> Move:
    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
        draw_key, accept_key = streams.split(key)
        return state.accepting(accept_key, *propose(step, draw_key, problem, state))

    def mode(problem: Problem, state: State) -> Draw:
        return {step.sites[0]: _FAMILIES[step.kind][1](step, problem, state).centre}

    return Move(f"{_FAMILIES[step.kind][0]} draw", step.sites, update, mode=mode)


def propose(step: Step, key: PRNGKeyArray, problem: Problem, state: State) -> tuple[Draw, Array]:
    """A new value of the site, and the log odds of accepting it, which are 0 if it is conjugate."""
    (name,), conditional = step.sites, _FAMILIES[step.kind][1](step, problem, state)
    value = conditional.draw(key)
    gain = log_ratio(problem, state, {name: value}, conditional.terms)
    return {name: value}, gain - conditional.log_ratio(value, state.draw[name])


def dirichlet_counts(step: Step, problem: Problem, state: State) -> Array:
    """The n for which the terms besides the prior are Σ n log θ."""
    (name,) = step.sites
    # The sum of the weights is constant on the simplex, but not in the directions off it.
    others = tuple(term for term in step.terms if term not in (name, WEIGHTS_TOTAL))
    centre = jnp.full_like(state.draw[name], 1 / state.draw[name].shape[-1])
    return jnp.maximum(centre * _gradient(problem, state, name, others)(centre), 0)


def _dirichlet(step: Step, problem: Problem, state: State) -> Conditional:
    (name,), counts = step.sites, dirichlet_counts(step, problem, state)
    concentration = concentration_of(problem.call.trace(state.draw)[name]) + counts
    return Conditional(
        lambda key: dirichlet(key, concentration),
        concentration / concentration.sum(axis=-1, keepdims=True),
        tuple(term for term in step.terms if term != name),
        lambda new, old: jnp.sum(counts * (safe_log(new) - safe_log(old))),
    )


def normal_conditional(step: Step, problem: Problem, state: State) -> Normal:
    """Over the site's entries, flattened."""
    (name,), sites = step.sites, problem.call.trace(state.draw)
    prior_mean = jnp.broadcast_to(sites[name]["fn"].mean, state.draw[name].shape).astype(float)
    layout = Layout.of({name: prior_mean}, plates_of(sites), None, join=step.plate is None)
    blocks = [np.arange(prior_mean.size)[:, None]] if step.entrywise else layout.blocks
    return Normal.at(
        lambda point: total(terms_at(problem, state, layout.unravel(point), step.terms)),
        prior_mean.ravel(),
        blocks,
    )


def _normal(step: Step, problem: Problem, state: State) -> Conditional:
    normal, shape = normal_conditional(step, problem, state), state.draw[step.sites[0]].shape
    return Conditional(
        lambda key: normal.draw(key).reshape(shape),
        normal.mean.reshape(shape),
        step.terms,
        lambda new, old: normal.log_density(new.ravel()) - normal.log_density(old.ravel()),
    )


def _inverse_wishart(step: Step, problem: Problem, state: State) -> Conditional:
    """The terms besides the prior are −(n log |Λ| + tr(S Λ⁻¹)) / 2. Two gradients give n and S."""
    (name,), shape = step.sites, state.draw[step.sites[0]].shape
    size, others = shape[-1], tuple(term for term in step.terms if term != name)
    prior = unexpanded(problem.call.trace(state.draw)[name]["fn"])
    prior_dof = jnp.broadcast_to(prior.concentration, shape[:-2])[..., None, None]
    typical = jnp.broadcast_to(prior.scale_matrix / prior_dof, shape)

    def sandwich(cov: Array) -> Array:
        """S − n Λ."""
        gradient = _gradient(problem, state, name, others)(cov)
        return cov @ (gradient + gradient.mT) @ cov

    first, second = jax.vmap(sandwich)(jnp.stack([typical, 2 * typical]))
    count = (_trace(first - second) / _trace(typical))[..., None, None]
    scatter = first + count * typical
    dof, scale = prior_dof + count, prior_dof * typical + (scatter + scatter.mT) / 2

    def draw(key: PRNGKeyArray) -> Array:
        """By Bartlett's decomposition of the Wishart precision."""
        gamma_key, normal_key = streams.split(key)
        squares = 2 * jnp.exp(log_gammas(gamma_key, (dof - jnp.arange(size)) / 2))
        bartlett = jnp.tril(streams.normal(normal_key, shape), -1) + jnp.sqrt(squares) * jnp.eye(
            size
        )
        root = jax.scipy.linalg.solve_triangular(
            bartlett, jnp.linalg.cholesky(scale).mT, lower=True
        )
        cov = root.mT @ root
        return (cov + cov.mT) / 2

    def supposed(new: Array, old: Array) -> Array:
        volumes = count[..., 0, 0] * jnp.linalg.slogdet(jnp.linalg.solve(old, new))[1]
        return (
            -jnp.sum(
                volumes + _trace(jnp.linalg.solve(new, scatter) - jnp.linalg.solve(old, scatter))
            )
            / 2
        )

    # In the plane, and with the mean's prior counted, this is the paper's n + ν + 3.
    return Conditional(draw, scale / (dof + size), others, supposed)


def _gradient(
    problem: Problem, state: State, name: str, terms: tuple[str, ...]
) -> Callable[[Array], Array]:
    return jax.grad(lambda value: total(terms_at(problem, state, {name: value}, terms)))


def _trace(matrices: Array) -> Array:
    return jnp.trace(matrices, axis1=-2, axis2=-1)


_FAMILIES = {
    "dirichlet": ("Dirichlet", _dirichlet),
    "normal": ("normal", _normal),
    "inverse-wishart": ("inverse-Wishart", _inverse_wishart),
}
