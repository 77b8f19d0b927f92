"""Compilation that optimises less for small data, and makes full use of JAX's disk cache."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import jax

# For arguments with fewer entries than this, optimising takes longer than the time that it saves.
SMALL = 60_000

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

try:  # JAX has no public way to change this setting for one thread and a limited time.
    _caching_threshold = importlib.import_module(
        "jax._src.config"
    ).persistent_cache_min_compile_time_secs
except (ImportError, AttributeError):
    _caching_threshold = contextlib.nullcontext


def compiled(
    function: Callable[..., Any],
    static: tuple[int, ...] = (),
    small: float = SMALL,
    is_rare: bool = False,
) -> Callable[..., Any]:
    """Wrap a function like `jax.jit`, but favour fast compilation when its arguments are small.

    Args:
        function: A function with positional arguments only.
        static: The positions of its static arguments.
        small: The code is not optimised if the arguments have fewer entries than this. A call that
            is one of many can pass `size=` to state the total work instead.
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
            return jitted(size >= small)(*args)

    return call


def run_rarely(function: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Like `compiled`, for a function that runs a few times per fit, not at every sweep."""
    return compiled(function, static, 20 * SMALL, is_rare=True)


def compiler_options(optimised: bool, is_rare: bool = False) -> dict[str, Any]:
    """Return XLA options for one call of `jax.jit`, so that no global setting has to change."""
    if jax.default_backend() != "cpu":
        return {}
    if optimised and not is_rare:
        return _known(xla_cpu_prefer_vector_width=512)  # A processor without them ignores it.
    # JAX 0.10 still has XLA's older code generator, which compiles twice as fast.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    level = {"xla_backend_optimization_level": 1} if optimised else _UNOPTIMISED
    return _known(**level, **older, xla_cpu_parallel_codegen_split_count=1)


def _known(**options: Any) -> dict[str, Any]:
    """Drop the options that this version of XLA would refuse. They affect only the speed."""
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


@cache
def _is_accepted(name: str, value: Any) -> bool:
    try:
        with jax.core.eval_context():
            jax.jit(lambda x: x).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


@contextlib.contextmanager
def caching_everything() -> Iterator[None]:
    """Make JAX's disk cache, if it has one, keep even functions that compile in under a second.

    A fit has many such functions. This also rereads `JAX_COMPILATION_CACHE_DIR`, because JAX reads
    it only on import, which in a notebook may be before the user sets it.
    """
    folder, config = os.environ.get("JAX_COMPILATION_CACHE_DIR"), jax.config.values
    if folder and not config["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", folder)
    threshold = config["jax_persistent_cache_min_compile_time_secs"]
    with _caching_threshold(0.0 if threshold == 1 else threshold):
        yield
