"""Making XLA compile a loop of small steps into one fast native function.

This is the only module that uses XLA's experimental features. `FUSED` is false if JAX lacks them,
or if the environment sets SHAREDPARTS_FUSED=0. The samplers are then slower, but give the same
draws.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

Result = TypeVar("Result")
Tree = TypeVar("Tree")

_LARGEST_TILE = 2048  # XLA hands the reduction of 4,096 entries or more to library code.

try:
    _tag = importlib.import_module("jax.experimental.xla_metadata").set_xla_metadata
    FUSED = os.environ.get("SHAREDPARTS_FUSED") != "0"
except (ImportError, AttributeError):
    FUSED = False


def as_one_kernel(function: Callable[[], Result]) -> Result:
    """Call `function`, and ask XLA's CPU backend to compile all of it into one native function.

    Otherwise the runtime dispatches every operation of a loop body by itself, which costs
    several times the arithmetic. The request is only a hint, and results do not depend on it.
    The function must not scatter, sort, draw random numbers or reduce thousands of values at
    once: XLA hands those to library code, which it cannot call from there.
    """
    if not FUSED:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def body(inputs: list[Array]) -> Any:
        # XLA in JAX 0.10 aborts if an input is unused, so return one element of each.
        slivers = [leaf.ravel()[:1] for leaf in inputs]
        return jax.core.eval_jaxpr(traced.jaxpr, inputs), slivers

    # vmap would turn each slice update into a scatter, so the chains run one after another instead.
    @jax.custom_batching.sequential_vmap
    def call(inputs: list[Array]) -> Any:
        outputs, _ = jax.jit(body)(inputs)
        return _as_one_call(outputs)

    # XLA also aborts on some constant inputs, so a barrier hides the fact that they are constant.
    outputs = call(jax.lax.optimization_barrier(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def kernel_loop(
    lower: ArrayLike, upper: ArrayLike, body: Callable[[Array, Result], Result], state: Result
) -> Result:
    """`fori_loop` for use inside `as_one_kernel`, with the body as a single operation.

    Given several cores, XLA in JAX 0.12 ignores the request if a loop's body has many operations
    that could run side by side. Dispatching them is then about ten times slower.
    """
    if not FUSED or jax.__version_info__ < (0, 11):
        return jax.lax.fori_loop(lower, upper, body, state)

    def fused(index: Array, state: Result) -> Result:
        state = jax.jit(body)(index, state)
        return _as_one_call(state)

    return jax.lax.fori_loop(lower, upper, fused, state)


def tile_by_tile(function: Callable[[Any], Result], rows: Any, width: int) -> Result:
    """Apply a function that treats each row of its arrays separately.

    On a CPU it runs on a few rows at a time, so that its intermediate arrays stay in the fastest
    cache. Their rows have at most `width` entries, and `as_one_kernel`'s restrictions apply.
    """
    count = len(jax.tree.leaves(rows)[0])
    if not (size := min(32, count, _LARGEST_TILE // width)):
        return function(rows)

    def visit(index: Array, found: Result) -> Result:
        first = jnp.minimum(index * size, count - size)  # The last tile overlaps the one before.
        made = function(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), rows))
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, first, 0), found, made
        )

    def in_turn() -> Result:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rows))
        return as_one_kernel(lambda: kernel_loop(0, -(-count // size), visit, zeros))

    return jax.lax.platform_dependent(cpu=in_turn, default=lambda: function(rows))


def _as_one_call(outputs: Tree) -> Tree:
    return _tag(outputs, xla_cpu_small_call="true", inlineable="false")


def read(tree: Tree, index: ArrayLike) -> Tree:
    """`leaf[index]` of every leaf, without the cost of allowing for a negative index."""
    index = unsigned(index)
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, 0, False), tree)


def write(tree: Tree, index: ArrayLike, values: Tree) -> Tree:
    """`leaf.at[index].set(value)` of every leaf, as a slice update rather than a scatter."""
    index = unsigned(index)
    return jax.tree.map(
        lambda leaf, value: jax.lax.dynamic_update_index_in_dim(leaf, value, index, 0), tree, values
    )


def gather(values: Array, indices: Array) -> Array:
    """`values[indices]`, without the cost of checking the indices."""
    return values.at[unsigned(indices)].get(mode="promise_in_bounds")


def unsigned(index: ArrayLike) -> ArrayLike:
    """Cast an index to unsigned, which halves the instructions that XLA needs to clamp it."""
    return index if isinstance(index, int) else jnp.asarray(index).astype(jnp.uint32)


def increment(array: Array, index: ArrayLike, amount: ArrayLike) -> Array:
    """`array.at[index].add(amount)`, as a slice update rather than a scatter."""
    return write(array, index, read(array, index) + amount)
