"""Compilation that optimises less for small data, and can cache its results on disk."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import jax
from jax._src import config

from sharedparts.model.numerics.executables import Static, jax_settings, stored

# For arguments with fewer entries than this, optimising takes longer than the time that it saves.
SMALL = 60_000

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def compiled(
    function: Callable[..., Any],
    static: tuple[int, ...] = (),
    small: float = SMALL,
    is_long: bool = False,
    is_rare: bool = False,
) -> Callable[..., Any]:
    """Wrap a function like `jax.jit`, but favour fast compilation when its arguments are small.

    Args:
        function: A function with positional arguments only.
        static: The positions of its static arguments.
        small: The code is not optimised if the arguments have fewer entries than this. A call that
            is one of many can pass `size=` to state the total work instead.
        is_long: Whether tracing is so slow that a disk cache should store the whole executable.
        is_rare: Whether the function runs only a few times per fit, and so is worth optimising
            less.

    Returns:
        The wrapped function.
    """

    @cache
    def jitted(optimised: bool | None) -> Callable[..., Any]:
        options = None if optimised is None else compiler_options(optimised, is_rare)
        return jax.jit(function, static_argnums=static, compiler_options=options)

    @wraps(function)
    def call(*args: Any, size: float | None = None) -> Any:
        leaves = jax.tree.leaves([x for index, x in enumerate(args) if index not in static])
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            # Only the outermost function is compiled. XLA must not fold our arrays as constants.
            hidden = (
                x if n in static else jax.lax.optimization_barrier(x) for n, x in enumerate(args)
            )
            return jitted(None)(*hidden)
        size = sum(getattr(leaf, "size", 1) for leaf in leaves) if size is None else size
        with jax.core.eval_context(), caching_everything():
            if is_long and _has_disk_cache():
                held = [Static(x) if n in static else x for n, x in enumerate(args)]
                leaves, tree = jax.tree.flatten(tuple(held))
                # JAX's own types would not do: one from a loaded executable equals no other.
                types = tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))
                options = compiler_options(size >= small, is_rare)
                if executable := stored(function, tree, types, (*options.items(),), jax_settings()):
                    return executable(*leaves)
            return jitted(size >= small)(*args)

    return call


def run_rarely(
    function: Callable[..., Any], static: tuple[int, ...] = (), is_long: bool = False
) -> Callable[..., Any]:
    """Like `compiled`, for a function that runs a few times per fit, not at every sweep."""
    return compiled(function, static, 20 * SMALL, is_long, is_rare=True)


def compiler_options(optimised: bool, is_rare: bool = False) -> dict[str, Any]:
    """Return XLA options for one call of `jax.jit`, so that no global setting has to change."""
    if jax.default_backend() != "cpu":
        return {}
    if optimised and not is_rare:
        return {"xla_cpu_prefer_vector_width": 512}  # A processor without such vectors ignores it.
    # JAX 0.10 still has XLA's older code generator, which compiles twice as fast.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    level = {"xla_backend_optimization_level": 1} if optimised else _UNOPTIMISED
    return level | older | {"xla_cpu_parallel_codegen_split_count": 1}


def _has_disk_cache() -> bool:
    """Whether to store whole executables on disk.

    This is done only on a single CPU. JAX's own cache handles all other sets of devices.
    """
    is_on = config.compilation_cache_dir.value and config.enable_compilation_cache.value
    is_plain = jax.default_backend() == "cpu" and jax.device_count() == 1
    return bool(is_on) and is_plain and not config.disable_jit.value


@contextlib.contextmanager
def caching_everything() -> Iterator[None]:
    """Make JAX's disk cache, if it has one, keep even functions that compile in under a second.

    A fit has many such functions. This also rereads `JAX_COMPILATION_CACHE_DIR`, because JAX reads
    it only on import, which in a notebook may be before the user sets it.
    """
    if (
        folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")
    ) and not config.compilation_cache_dir.value:
        jax.config.update("jax_compilation_cache_dir", folder)
    threshold = config.persistent_cache_min_compile_time_secs
    with threshold(0.0 if threshold.value == 1 else threshold.value):
        yield
