"""Random variates in the forms that the sweeps need, where `jax.random` is too slow."""

import itertools
import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read
from sharedparts.model.numerics.plane import Tree

_MANY_GAMMAS, _GROUP = 50_000, 16

# The polynomial that matches 2^x at Chebyshev's points of [−½, ½], highest power first.
_NODES = np.polynomial.chebyshev.chebpts1(6) / 2
_POWER_OF_TWO = np.polyfit(_NODES, 2**_NODES, 5).tolist()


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


def pick_by_totals(weights: Float[Array, " part"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """As `pick`, but quick to compile under `vmap`, where a long grid would take minutes."""
    totals = weights.cumsum()
    return jnp.sum(totals[:-1] < (1 - uniform) * totals[-1], dtype=jnp.int32)


def relative_weights(log_weights: Float[Array, " part"], current: Float[Array, ""]) -> Array:
    """Weights relative to that of a feature's current part, which saves finding their maximum.

    The cap prevents overflow. It only binds in states whose probability is below e^−60.
    """
    gaps = log_weights - current
    gaps = jnp.where(gaps < 60, gaps, 60)
    return _exp(jnp.where(gaps > -70, gaps, -70)) if gaps.dtype == jnp.float32 else jnp.exp(gaps)


def _exp(x: Float32[Array, "*batch"]) -> Array:
    """exp(x) for |x| < 80, to 1 part in 100,000, in half the instructions of XLA's own."""
    bits = partial(jax.lax.bitcast_convert_type, new_dtype=jnp.int32)
    exponent = x * math.log2(math.e)
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves that number in the lowest bits.
    shift = jnp.float32(1.5 * 2**23)
    whole = bits(exponent + shift) - bits(shift)
    fraction = exponent - whole.astype(x.dtype)
    power = reduce(lambda total, term: total * fraction + term, _POWER_OF_TWO)
    return jax.lax.bitcast_convert_type(bits(power) + (whole << 23), jnp.float32)


def log_gammas(key: PRNGKeyArray, shapes: Tree) -> Tree:
    """Logs of gamma variates for a pytree of shapes, by Marsaglia and Tsang's rejection method.

    `jax.random.loggamma` loops over the elements on a CPU. This proposes for all at once.
    """
    flat, unravel = ravel_pytree(shapes)
    # Gamma(a) = Gamma(a + 1) U^(1/a), which in logs does not underflow however small a is.
    d = flat + 2 / 3
    key, boost_key = streams.split(key)
    if len(d) < _MANY_GAMMAS:
        log_cubes = _until_accepted(key, d[None], jnp.full((1, len(d)), jnp.inf))
    else:
        key, subkey = streams.split(key)
        grids = (jnp.pad(x, (0, -len(d) % _GROUP)) for x in (d, _propose(subkey, d)))
        log_cubes = _until_accepted(key, *(x.reshape(_GROUP, -1) for x in grids))
    boost = jnp.log(streams.uniform(boost_key, d.shape)) / flat
    return unravel(jnp.log(d) + log_cubes.ravel()[: len(d)] + boost)


def _propose(key: PRNGKeyArray, d: Array) -> Array:
    """The log of a gamma variate over its shape less a third, or ∞ if it is rejected."""
    uniforms = streams.uniform(key, (2, len(d)))

    def tested() -> Array:
        normal = jnp.sqrt(2) * jax.lax.erf_inv(2 * uniforms[0] - 1)
        step = normal * jax.lax.rsqrt(9 * d)
        log_cube = 3 * jnp.log1p(step)
        excess = log_cube - step * (3 + step * (3 + step))
        # Asked this way round, a NaN shape gives NaN instead of an endless loop.
        rejected = (step <= -1) | (jnp.log(uniforms[1]) >= normal**2 / 2 + d * excess)
        return jnp.where(rejected, jnp.inf, log_cube)

    return as_one_kernel(tested)


def _until_accepted(key: PRNGKeyArray, d: Float[Array, "row column"], values: Array) -> Array:
    """Few proposals are rejected, so each round proposes for only one entry of each column."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, values = state
        key, subkey = streams.split(key)
        last, shapes = jnp.full(d.shape[1], -1), d[0]
        for row, pending in enumerate(jnp.isinf(values)):
            last, shapes = jnp.where(pending, row, last), jnp.where(pending, d[row], shapes)
        proposals = _propose(subkey, shapes)
        return key, jnp.where(jnp.arange(len(d))[:, None] == last, proposals, values)

    return jax.lax.while_loop(lambda state: jnp.isinf(state[1]).any(), retry, (key, values))[1]


def dirichlet(key: PRNGKeyArray, concentration: Float[Array, "*batch entry"]) -> Array:
    """A tiny concentration underflows, so entries are held above zero, within the support."""
    logs = log_gammas(key, concentration)
    return jnp.maximum(jax.nn.softmax(logs), jnp.finfo(logs.dtype).tiny)
