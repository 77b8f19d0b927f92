"""Fast random numbers from `jax.random`'s Threefry generator, with its rounds unrolled.

On a CPU, JAX compiles each use of its own implementation as a loop over whole arrays. Those loops
would take half of a sweep's compile time, and they run several times slower than unrolled code.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt32

from sharedparts.model.numerics.loops import as_one_kernel

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def split(key: PRNGKeyArray, count: int = 2) -> PRNGKeyArray:
    """A faster equivalent of `jax.random.split`."""
    if not _is_threefry(key):
        return jax.random.split(key, count)
    data, zero = jax.random.key_data(key), np.uint32(0)
    words = as_one_kernel(lambda: jnp.stack(_threefry(data, count, zero, zero), axis=-1))
    return (
        words if key.dtype == jnp.uint32 else jax.random.wrap_key_data(words, impl="threefry2x32")
    )


def uniform(
    key: PRNGKeyArray, shape: tuple[int, ...], stream: ArrayLike = 0, first: ArrayLike = 0
) -> Array:
    """Draw uniform numbers strictly between 0 and 1, so that their logs and quantiles are finite.

    One key has many independent streams, and choosing a `stream` compiles faster than splitting the
    key. The numbers start at position `first` of the stream, so that each device can generate its
    own section.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    data = jax.random.key_data(key) if _is_threefry(key) else jax.random.bits(key, (2,), "uint32")

    def generate() -> Array:
        high, low = _threefry(data, math.prod(shape), jnp.uint32(stream), jnp.uint32(first))
        if dtype == jnp.float32:
            steps = ((high ^ low) >> 9).astype(jnp.int32)
        else:
            steps = high.astype(jnp.int64) << 20 | (low >> 12).astype(jnp.int64)
        return (steps.astype(dtype) + 0.5) * jnp.finfo(dtype).eps

    # Without `as_one_kernel`, XLA would copy the generator into every operation that uses its
    # result.
    return as_one_kernel(generate).reshape(shape)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], stream: int = 0) -> Array:
    return normal_quantile(uniform(key, shape, stream))


def normal_quantile(level: Array) -> Array:
    return math.sqrt(2) * jax.lax.erf_inv(2 * level - 1)


def _is_threefry(key: PRNGKeyArray) -> bool:
    return jax.random.key_impl(key) == "threefry2x32"


@jax.jit(static_argnums=1)
def _threefry(
    key: UInt32[Array, "2"], count: int, stream: ArrayLike, first: ArrayLike
) -> tuple[Array, Array]:
    """Threefry-2x32-20 (Salmon et al., 2011) of the counters (stream, first) and onwards."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    high, low = schedule[0] + stream, schedule[1] + first + jnp.arange(count, dtype=jnp.uint32)
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high = high + low
            low = (low << rotation | low >> 32 - rotation) ^ high
        high, low = high + schedule[block % 3], low + schedule[(block + 1) % 3] + block
    return high, low
