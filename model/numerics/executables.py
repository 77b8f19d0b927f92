"""Storing whole executables in JAX's disk cache, so that a new process can skip tracing.

JAX looks up its own cache entries by the lowered code, but tracing and lowering a sweep takes
seconds. The functions stored here belong to this package, and receive a user's model only through
their arguments. Their compiled code is therefore determined by the software, JAX's settings and the
structure of the arguments, and those make up the cache key.
"""

import hashlib
import importlib.metadata
import os
import pickle
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
from jax._src import config
from jax._src import lru_cache as disk
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from sharedparts.model.numerics.graphs import Graph

_KNOWN_PACKAGES = "sharedparts", "numpyro", "jax", "builtins"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A static argument, as a pytree with no leaves."""

    value: Any


@lru_cache(maxsize=12)
def stored(
    function: Callable[..., Any],
    tree: PyTreeDef,
    types: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    settings: str,
) -> Callable[..., Any] | None:
    """Load an executable from the disk cache, or compile it and store it there.

    Args:
        function: A function of this package.
        tree: The structure of its arguments, including any static ones.
        types: Each leaf's shape and dtype, and whether that dtype is weak.
        options: The compiler's options.
        settings: The current `jax_settings`.

    Returns:
        The executable, as a function of the arguments' leaves. The result is None if the arguments
        hold a user's own class or function, whose code may have changed.
    """
    try:
        description = _described((function, tree)), types, options, settings, software(), _globals()
    except LookupError:
        return None
    key = f"sharedparts{function.__name__}-{hashlib.sha256(repr(description).encode()).hexdigest()}"
    folder = disk.LRUCache(
        config.compilation_cache_dir.value, max_size=config.compilation_cache_max_size.value
    )
    _link_lapack()
    with suppress(EOFError, pickle.UnpicklingError, jax.errors.JaxRuntimeError, OSError):
        return serialize_executable.deserialize_and_load(*pickle.loads(folder.get(key) or b""))

    def of_leaves(*leaves: Any) -> Any:
        return function(*(x.value if isinstance(x, Static) else x for x in tree.unflatten(leaves)))

    likes = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
    # JAX must not keep a copy of its own: an executable that it has loaded cannot be stored again.
    with config.persistent_cache_min_compile_time_secs(float("inf")):
        executable = jax.jit(of_leaves, compiler_options=dict(options)).lower(*likes).compile()
    with suppress(OSError):  # A cache that cannot be written only costs time.
        folder.put(key, pickle.dumps(serialize_executable.serialize(executable)))
    return executable


@cache
def _link_lapack() -> None:
    """Make JAX load LAPACK, without which a stored executable that calls it would crash.

    JAX normally does this when it first lowers such a call.
    """
    jax.jit(jax.lax.linalg.cholesky).lower(jax.ShapeDtypeStruct((1, 1), "float32"))


def jax_settings() -> str:
    """Describe JAX's settings, except those for caching and logging, which do not affect code."""
    settings = jax.config.values.items()
    flags = {name: x for name, x in settings if "cache" not in name and "_log" not in name}
    return repr((flags, os.environ.get("XLA_FLAGS"), jax.default_backend()))


@cache
def software() -> str:
    """A hash of this package's source, of the libraries' versions and of the kind of machine."""
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpyro", "numpy")]
    sources = [file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py"))]
    return hashlib.sha256(repr((versions, sources, platform.uname())).encode()).hexdigest()


def _globals() -> list[tuple[str, str, Any]]:
    """List this package's current constants and functions, in case one has been patched."""
    ours = "sharedparts.model.", "sharedparts.inference."
    owners: list[Any] = [
        module for name, module in sys.modules.copy().items() if name.startswith(ours)
    ]
    owners += [x for module in owners for x in vars(module).values() if isinstance(x, type)]
    return sorted(
        (owner.__name__, name, repr(getattr(x, "__qualname__", x)))
        for owner in owners
        for name, x in vars(owner).items()
        if isinstance(x, int | float | FunctionType)
    )


def _described(value: Any) -> Any:
    """Convert a value to a form whose `repr` is the same in every process.

    A `LookupError` is raised for code from outside the known packages.
    """
    if isinstance(value, PyTreeDef):
        return _described(value.node_data()), _described(value.children())
    if isinstance(value, MethodType) or (isinstance(value, Graph) and value.calls_back):
        raise LookupError(value)
    if isinstance(value, Graph):
        return value.digest, _described(value.trees)
    if isinstance(value, dict | tuple | list):
        return [*map(_described, value.items() if isinstance(value, dict) else value)]
    is_code = isinstance(value, type | FunctionType)
    owner = value if is_code else type(value)
    if owner.__module__.split(".")[0] not in _KNOWN_PACKAGES or "<locals>" in owner.__qualname__:
        raise LookupError(value)
    if is_code or hasattr(value, "__dict__"):
        return owner.__module__, owner.__qualname__, is_code or _described(vars(value))
    return value
