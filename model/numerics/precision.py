"""Living with float32: when it is too coarse for a corpus's positions, and when it underflows."""

from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from sharedparts.model.numerics.plane import Tree


def needs_float64(positions: ArrayLike, spread: ArrayLike) -> bool:
    """Whether the origin is far off (map coordinates), or determinants would leave the range."""
    furthest, width = np.abs(np.asarray(positions)).max(initial=0), np.asarray(spread)
    return bool(furthest > 100 * width or not 1e-3 < width < 1e4)


def float64_is_on() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


def precision(float64: bool) -> AbstractContextManager[None]:
    """Switch this thread to float64 or float32 for a while."""
    return jax.enable_x64(bool(float64))


def in_present_precision(tree: Tree) -> Tree:
    """As JAX's arrays, whatever precision they were made in."""
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), tree)
    real = jax.dtypes.canonicalize_dtype(float)
    return jax.device_put(
        jax.tree.map(lambda x: x.astype(real) if x.dtype.kind == "f" else x, arrays)
    )


def safe_log(probabilities: jax.Array) -> jax.Array:
    """A probability that underflowed must not make a density, or its gradient, undefined."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))
