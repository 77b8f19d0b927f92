"""Categorical, gamma and Dirichlet variates for the sweeps, where `jax.random` is too slow."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, Int, PRNGKeyArray

from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read

_MANY_GAMMAS, _GROUP = 10_000, 16
_FEW_PARTS = 64

# The polynomial that matches 2^x at Chebyshev's points of [−½, ½], highest power first.
_NODES = np.polynomial.chebyshev.chebpts1(6) / 2
_POWER_OF_TWO = np.polyfit(_NODES, 2**_NODES, 5).tolist()


def pick(weights: Float[Array, " part"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Sample an index with probability proportional to `weights`, given a uniform in [0, 1).

    A cumulative sum over all parts is a long chain of dependent additions, which would slow down a
    sequential sampler. This function therefore chooses a group of parts first, and then a part
    within that group.
    """
    if len(weights) <= _FEW_PARTS:  # Groups are runs of four neighbours.
        weights = jnp.pad(weights, (0, -len(weights) % 4))
        sums = [_pairwise_sum(weights[first : first + 4]) for first in range(0, len(weights), 4)]
        group_step, member_step = 4, 1
    else:  # Groups are the columns of a grid, whose rows add up as vectors.
        weights = jnp.pad(weights, (0, -len(weights) % 16))
        sums = list(_pairwise_sum(weights.reshape(-1, 16)))
        group_step, member_step = 1, 16
    totals = list(itertools.accumulate(sums))
    level = (1 - uniform) * totals[-1]
    first, passed = _count_below(totals, level) * group_step, jnp.zeros_like(level)
    for total in totals[:-1]:
        passed = jnp.where(total < level, total, passed)

    members = range(len(weights) // len(sums))
    totals = list(itertools.accumulate(read(weights, first + n * member_step) for n in members))
    # Rounding must not carry the level past the last part that has any weight.
    return first + member_step * _count_below(totals, jnp.minimum(level - passed, totals[-1]))


def pick_each(weights: Float[Array, "row part"], uniforms: Float[Array, " row"]) -> Array:
    """Apply `pick` to each row. The rows are independent, so cumulative sums cause no delay."""
    if weights.shape[1] > _FEW_PARTS:
        return jax.vmap(pick)(weights, uniforms)
    totals = list(itertools.accumulate(jnp.unstack(weights, axis=1)))
    return _count_below(totals, (1 - uniforms) * totals[-1])


def pick_by_totals(weights: Float[Array, " part"], uniform: Float[Array, ""]) -> Int[Array, ""]:
    """Like `pick`, but fast to compile under `vmap`, where `pick` can take minutes for many parts.

    It uses a single cumulative sum.
    """
    totals = weights.cumsum()
    return jnp.sum(totals[:-1] < (1 - uniform) * totals[-1], dtype=jnp.int32)


def _count_below(totals: Sequence[Array], level: Array) -> Array:
    below = [(total < level).astype(jnp.int32) for total in totals[:-1]]
    return _pairwise_sum(below) if below else jnp.zeros(level.shape, jnp.int32)


def _pairwise_sum(terms: Sequence[Array] | Array) -> Array:
    """The sum along the first axis, as a balanced tree, so that few additions wait for others."""
    terms = list(terms)
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]


def relative_weights(log_weights: Float[Array, " part"], current: Float[Array, ""]) -> Array:
    """Weights relative to that of a feature's current part, which saves finding their maximum."""
    return capped_exp(log_ratios(log_weights, current))


def log_ratios(log_weights: Float[Array, " part"], current: Float[Array, ""]) -> Array:
    """Subtract the current part's log weight from every log weight.

    A chain may start where the density is 0. The floor then keeps −∞ minus −∞ from giving NaN.
    """
    return log_weights - jnp.maximum(current, -1e30)


def capped_exp(gaps: Array) -> Array:
    """Exponentiate `log_ratios`, with a cap that prevents overflow.

    The cap only binds in states whose probability is below e^−60.
    """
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


def log_gammas(key: PRNGKeyArray, shapes: Array) -> Array:
    """Sample the logs of gamma variates, by Marsaglia and Tsang's (2000) rejection method.

    `jax.random.loggamma` loops over the elements on a CPU. This proposes for all at once. It leaves
    the key's stream 0 to the caller.
    """
    flat = shapes.ravel()
    if len(flat) < _MANY_GAMMAS:
        grids = flat[None], jnp.full((1, len(flat)), jnp.inf)
    else:
        padded = jnp.pad(flat, (0, -len(flat) % _GROUP), constant_values=1)
        grids = padded.reshape(_GROUP, -1), _propose(key, 1, padded).reshape(_GROUP, -1)
    return _until_accepted(key, *grids).ravel()[: len(flat)].reshape(shapes.shape)


def _propose(key: PRNGKeyArray, stream: ArrayLike, shapes: Array) -> Array:
    """The log of a gamma variate, or ∞ if the proposal is rejected."""
    uniforms = streams.uniform(key, (3, len(shapes)), stream)

    def tested() -> Array:
        d, normal = shapes + 2 / 3, streams.normal_quantile(uniforms[0])
        step = normal * jax.lax.rsqrt(9 * d)
        log_cube = 3 * jnp.log1p(step)
        excess = log_cube - step * (3 + step * (3 + step))
        # Testing for rejection rather than acceptance makes a NaN shape give NaN, not an endless
        # loop.
        rejected = (step <= -1) | (jnp.log(uniforms[1]) >= normal**2 / 2 + d * excess)
        # Gamma(a) = Gamma(a + 1) U^(1/a), which in logs does not underflow however small a is.
        return jnp.where(rejected, jnp.inf, jnp.log(d) + log_cube + jnp.log(uniforms[2]) / shapes)

    return as_one_kernel(tested)


def _until_accepted(key: PRNGKeyArray, shapes: Float[Array, "row column"], values: Array) -> Array:
    """Replace the rejected proposals until all are accepted.

    Rejections are rare, so each round proposes for only one entry per column.
    """

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stream, values = state
        last, chosen = jnp.full(shapes.shape[1], -1), shapes[0]
        for row, pending in enumerate(values == jnp.inf):
            last, chosen = jnp.where(pending, row, last), jnp.where(pending, shapes[row], chosen)
        is_last = jnp.arange(len(shapes))[:, None] == last
        return stream + 1, jnp.where(is_last, _propose(key, stream, chosen), values)

    def unfinished(state: tuple[Array, Array]) -> Array:
        # The limit only binds for an infinite shape, whose variate is infinite too.
        return (state[1] == jnp.inf).any() & (state[0] < 1000)

    return jax.lax.while_loop(unfinished, retry, (jnp.uint32(2), values))[1]


def dirichlet(key: PRNGKeyArray, concentration: Float[Array, "*batch entry"]) -> Array:
    """Sample a Dirichlet variate whose entries are all positive.

    With a tiny concentration an entry can underflow to zero, which is outside the support.
    """
    logs = log_gammas(key, concentration)
    return jnp.maximum(jax.nn.softmax(logs), jnp.finfo(logs.dtype).tiny)
