"""Choosing between float32 and float64, and logarithms that are safe and fast in float32."""

import math
from contextlib import AbstractContextManager
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from sharedparts.model.numerics.trees import Tree

# The polynomial that matches log(1 + x) / x at Chebyshev's points of [√½ − 1, √2 − 1].
_NODES = np.interp(np.polynomial.chebyshev.chebpts1(9), [-1, 1], [0.5**0.5 - 1, 2**0.5 - 1])
_LOG_RATIO = np.polyfit(_NODES, np.log1p(_NODES) / _NODES, 8).tolist()


def needs_float64(positions: ArrayLike, spread: ArrayLike) -> bool:
    """Whether float32 is too coarse for positions with this spread.

    It is if the positions are far from the origin, as map coordinates are, or if the spread is so
    small or large that determinants could underflow or overflow.
    """
    furthest, width = np.abs(np.asarray(positions)).max(initial=0), np.asarray(spread)
    return bool(furthest > 100 * width or not 1e-3 < width < 1e4)


def float64_is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def precision(float64: bool) -> AbstractContextManager[None]:
    """Return a context in which this thread uses float64 or float32."""
    return jax.enable_x64(bool(float64))


def in_current_precision(tree: Tree) -> Tree:
    """Convert a pytree to JAX arrays in the current floating-point precision."""
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), tree)
    real = jax.dtypes.canonicalize_dtype(float)
    return jax.device_put(
        jax.tree.map(lambda x: x.astype(real) if x.dtype.kind == "f" else x, arrays)
    )


def safe_log(probabilities: jax.Array) -> jax.Array:
    """Return the logarithm, keeping it and its gradient finite if a probability underflowed."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))


@jax.custom_jvp
def log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) to float32's precision. XLA may not vectorise its own, which is then very slow."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    # Split 1 + x into a power of two and a factor between √½ and √2, by the bits of its exponent.
    bits = jax.lax.bitcast_convert_type(1 + x, jnp.int32)
    power = (bits - np.float32(0.5**0.5).view(np.int32)) >> 23
    factor = jax.lax.bitcast_convert_type(bits - (power << 23), jnp.float32)
    excess = jnp.where(power == 0, x, factor - 1)
    ratio = reduce(lambda total, term: total * excess + term, _LOG_RATIO)
    beyond = jnp.where(x == -1, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > -1) & (x < jnp.inf), excess * ratio + power * math.log(2), beyond)


log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))
