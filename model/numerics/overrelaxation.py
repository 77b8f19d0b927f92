"""Overrelaxed updates of standard variates, which land on the other side of their distribution.

Where parts overlap, a Gibbs sampler takes small random steps that often undo each other. If each
update instead reflects the old value, successive steps keep their direction for a while (Adler,
1981; Neal, 1998). Each function here leaves its distribution exactly invariant, provided that the
current value is a draw from it.
"""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model.numerics import streams
from sharedparts.model.numerics.variates import log_gammas

# The correlation of successive values. Nearer to −1, the tails would be explored too slowly.
_CORRELATION = -0.75
# The share of fresh draws among the updates, which ensures that every value can be reached.
_FRESH = 0.05
# A gamma distribution with a smaller shape is too skewed to reflect, and gets a fresh draw.
_LEAST_SHAPE = 3.0


def normals(current: Array, noise: Array) -> Array:
    """Update standard normal variates, given as many fresh ones."""
    return _CORRELATION * current + (1 - _CORRELATION**2) ** 0.5 * noise


def gammas(key: PRNGKeyArray, shapes: Array, current: Array, fresh: Array) -> Array:
    """Update the logs of gamma variates, given fresh ones.

    The cube root of a gamma variate is nearly normal. It is reflected as if it were, and a
    Metropolis test corrects for the difference.
    """
    noise, tests, kinds = streams.uniform(key, (3, *shapes.shape), stream=2**16)
    centre = jnp.maximum(shapes, _LEAST_SHAPE) - 1 / 3
    unit = jax.lax.rsqrt(9 * centre)

    def log_ratio(normal: Array) -> Array:
        """Return the log of the true density over the normal one, up to a constant."""
        step = normal * unit
        return normal**2 / 2 + centre * (3 * jnp.log1p(step) - step * (3 + step * (3 + step)))

    before = jnp.expm1((current - jnp.log(centre)) / 3) / unit
    after = normals(before, streams.normal_quantile(noise))
    accepts = jnp.log(tests) < log_ratio(after) - log_ratio(before)  # False for NaN.
    reflected = jnp.where(accepts, jnp.log(centre) + 3 * jnp.log1p(after * unit), current)
    return jnp.where((shapes < _LEAST_SHAPE) | (kinds < _FRESH), fresh, reflected)


def dirichlet(key: PRNGKeyArray, concentration: Array, current: Array) -> Array:
    """Update a Dirichlet variate, as independent gamma variates whose total is drawn afresh."""
    logs = log_gammas(
        key, jnp.concatenate([concentration, concentration.sum(-1, keepdims=True)], -1)
    )
    logs = gammas(key, concentration, jnp.log(current) + logs[..., -1:], logs[..., :-1])
    return jnp.maximum(jax.nn.softmax(logs), jnp.finfo(logs.dtype).tiny)


def choices(
    weights: Float[Array, "row part"], current: Int[Array, " row"], uniforms: Float[Array, " row"]
) -> Int[Array, " row"]:
    """Update categorical variates, by reflecting a random point of each one's share of [0, 1]."""
    columns = jnp.unstack(weights, axis=1)
    totals = list(itertools.accumulate(columns))
    within = (uniforms - _FRESH) / (1 - _FRESH)
    level = sum(jnp.clip(part - current + within, 0, 1) * x for part, x in enumerate(columns))
    level = jnp.where(within > 0, level, uniforms / _FRESH * totals[-1])
    level = jnp.minimum(level, totals[-1])  # Rounding must not carry it past every likely part.
    return sum(((total < level).astype(jnp.int32) for total in totals[:-1]), 0 * current)
