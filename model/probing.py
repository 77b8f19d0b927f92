"""Learning about a model by running it at random values of its sites."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from sharedparts.model.call import Draw, ModelCall, coordinates_of, latent_sites

# Optimising a function that runs a few times would take longer than running it.
run_once = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextmanager
def probing(call: ModelCall) -> Iterator[ModelCall]:
    """The call in float64, where a difference is not rounding error."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(call)):
        raise TypeError("The model is read at the start of a run, so do not jit or vmap the run.")
    # Chains may be starting under pmap or vmap, whose tracing this steps out of.
    with jax.core.eval_context(), jax.enable_x64():
        arrays = jax.tree.map(np.asarray, call)
        yield jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, arrays)


def probe(call: ModelCall, seed: int, spread: float = 0.7) -> Draw:
    """A value for each latent site, with normal noise in its unconstrained coordinates."""
    rng = np.random.default_rng(seed)
    noise = {
        name: rng.normal(0, spread, like.shape)
        for name, like in _noise_like.eval_shape(call).items()
    }
    return jax.device_get(_values_at(call, noise))


def alike(first: ArrayLike, second: ArrayLike) -> bool:
    """Equal but for rounding in float64."""
    first, second = np.asarray(first), np.asarray(second)
    size = np.abs(first[np.isfinite(first)]).max(initial=1e-3)
    return bool(np.allclose(first, second, rtol=0, atol=1e-10 * size))


@jax.jit
def _noise_like(call: ModelCall) -> Draw:
    sites = call.trace()
    return {name: site["value"] for name, site in latent_sites(sites).items()} | coordinates_of(
        sites
    )


@run_once
def _values_at(call: ModelCall, noise: Draw) -> Draw:
    def chosen(choices: Array, noise: Array) -> Array:
        return choices.ravel()[(1000 * jnp.abs(noise)).astype(int) % len(choices)]

    discrete = {
        name: chosen(site["fn"].enumerate_support(expand=False), noise[name])
        if site["fn"].has_enumerate_support
        else site["value"]
        for name, site in latent_sites(call.trace()).items()
        if site["fn"].support.is_discrete
    }
    free = {name: value for name, value in noise.items() if name not in discrete}
    return {name: site["value"] for name, site in latent_sites(call.trace(discrete, free)).items()}
