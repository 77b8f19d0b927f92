"""Priors for the search that are fitted to the optimum of a pilot round.

The evidence charges each part for the vagueness of its priors, so vague ones merge small parts that
are really there. The pilot has a fixed key, and only these few numbers are kept from it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from sharedparts.inference.start import em
from sharedparts.inference.start.rounds import Sizes, capacity_for, next_candidate, unsearched
from sharedparts.inference.start.surrogate import Conjugate, Surrogate
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.families import dirichlet_log_evidence
from sharedparts.model.numerics.precision import precision

_FACTORS_OF_LIKENESS = np.geomspace(1, 64, 13)


def with_fitted_likeness(data: Surrogate, sizes: Sizes) -> Surrogate:
    """Raise the concentration of the images' weights, if they have one, to its likeliest value."""
    if data.likeness is None:
        return data
    with precision(True):
        factor = np.float64(_factor_of_likeness(data, _pilot(data, sizes)))
    return data._replace(likeness=factor * data.likeness)


def with_fitted_position_prior(data: Surrogate, sizes: Sizes) -> Surrogate:
    """Strengthen the prior of the parts' positions as far as makes the parts likeliest.

    It is never weakened, since it may be what keeps a part from shrinking onto tied points.
    """
    positions, *marks = data.gaussian
    with precision(True):
        prior = jax.device_get(_position_prior(data, _pilot(data, sizes)))
    return data._replace(gaussian=(positions._replace(prior=prior), *marks))


def _pilot(data: Surrogate, sizes: Sizes) -> em.Fit:
    data = jax.device_put(data)
    start = unsearched(data, capacity_for(sizes.limit))
    return next_candidate(jax.random.PRNGKey(0), 0, data, sizes, start).fit


@run_rarely
def _factor_of_likeness(data: Surrogate, fit: em.Fit) -> Array:
    uses, factors = em.sums_of(data, fit).uses, jnp.asarray(_FACTORS_OF_LIKENESS)
    alpha = em.weights_prior(data, uses, fit.active)
    evidences = jax.lax.map(lambda x: dirichlet_log_evidence(x * alpha, uses, axis=1), factors)
    return factors[evidences.argmax()]


@run_rarely
def _position_prior(data: Surrogate, fit: em.Fit) -> Conjugate:
    """Multiply the strength of the mean by one factor, and the scale matrix by another."""
    sums, dof = prior = data.gaussian[0].prior
    parts = em.Normals.given(prior, em.sums_of(data, fit).moments[0])

    def best_factor(term: Array, count: ArrayLike) -> Array:
        log_density = jnp.mean(parts.expected_log_density(term, 0), where=fit.active)
        return count * (len(sums) - 1) / jnp.abs(2 * log_density)

    of_mean = jnp.outer(sums[0], sums[0]) / sums[0, 0]
    # A lone part lies at the prior's centre, so the mean's prior is held to the weight of a point.
    for_mean = jnp.maximum(jnp.minimum(best_factor(of_mean, 1), 1 / sums[0, 0]), 1)
    for_scale = jnp.maximum(best_factor(sums - of_mean, dof), 1)
    return Conjugate(for_mean * of_mean + for_scale * (sums - of_mean), dof)
