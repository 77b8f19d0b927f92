"""What our kernels need in order to run under NumPyro's `MCMC`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from sharedparts.model.numerics.plane import take

KernelState = TypeVar("KernelState")


def for_each_chain(
    step: Callable[[KernelState], KernelState], state: KernelState, key: PRNGKeyArray
) -> KernelState:
    """Apply a function of one chain. `chain_method="vectorized"` brings a key for each of many."""
    batched = jax.random.key_data(key).ndim > 1
    return jax.lax.map(step, state) if batched else step(state)


def start_each_chain(
    start: Callable[..., KernelState], key: PRNGKeyArray, *arguments: Any
) -> KernelState:
    """Likewise, but outside `jit`, so that all algorithms share one compilation of the start."""
    if jax.random.key_data(key).ndim == 1:
        return start(key, *arguments)
    states = [start(*take((key, *arguments), chain)) for chain in range(len(key))]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
