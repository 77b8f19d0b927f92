"""Random variates in the forms that the sweeps need, where `jax.random` is too slow."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model.loops import read


def pick(weights: Float[Array, " part"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """An index with probability proportional to `weights`, from one uniform number in [0, 1).

    A prefix sum over all parts is a long chain of dependent additions. So the weights are laid
    in a grid, whose columns add up as vectors: first a column is chosen, and then a row in it.
    """
    size = len(weights)
    width = min(size, 8 if size <= 64 else 16)
    weights = jnp.pad(weights, (0, -size % width))
    grid = weights.reshape(-1, width)
    totals = list(itertools.accumulate(sum(grid[1:], grid[0])))
    level = (1 - uniform) * totals[-1]
    column, passed = jnp.int32(0), jnp.zeros_like(level)
    for total in totals[:-1]:
        column, passed = column + (total < level), jnp.where(total < level, total, passed)

    entries = (read(weights, column + row * width) for row in range(len(grid)))
    totals = list(itertools.accumulate(entries))
    # Rounding must not carry the level past the last part that has any weight.
    level = jnp.minimum(level - passed, totals[-1])
    return column + width * sum((total < level).astype(jnp.int32) for total in totals[:-1])


def relative_weights(log_weights: Float[Array, " part"], current: Float[Array, ""]) -> Array:
    """Weights relative to that of a feature's current part, which saves finding their maximum.

    The cap prevents overflow. It only binds in states whose probability is below e^−60.
    """
    gaps = log_weights - current
    return jnp.exp(jnp.where(gaps < 60, gaps, 60))


def log_gammas(key: PRNGKeyArray, shapes: Any) -> Any:
    """Logs of gamma variates for a pytree of shapes, by Marsaglia and Tsang's rejection method.

    `jax.random.loggamma` loops over the elements on a CPU. This proposes for all at once.
    """
    flat, unravel = ravel_pytree(shapes)
    # Gamma(a) = Gamma(a + 1) U^(1/a), which in logs does not underflow however small a is.
    d = flat + 2 / 3

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, values = state
        key, subkey = jax.random.split(key)
        uniforms = jax.random.uniform(subkey, (2, len(d)), minval=jnp.finfo(d.dtype).eps)
        normal = jnp.sqrt(2) * jax.lax.erf_inv(2 * uniforms[0] - 1)
        step = normal * jax.lax.rsqrt(9 * d)
        log_cube = 3 * jnp.log1p(step)
        excess = log_cube - step * (3 + step * (3 + step))
        # Asked this way round, a NaN shape gives NaN instead of an endless loop.
        rejected = (step <= -1) | (jnp.log(uniforms[1]) >= normal**2 / 2 + d * excess)
        return key, jnp.where(jnp.isinf(values) & ~rejected, log_cube, values)

    key, boost_key = jax.random.split(key)
    pending = jnp.full_like(d, jnp.inf)
    _, log_cubes = jax.lax.while_loop(lambda s: jnp.isinf(s[1]).any(), propose, (key, pending))
    boost = jnp.log1p(-jax.random.uniform(boost_key, d.shape)) / flat
    return unravel(jnp.log(d) + log_cubes + boost)
