"""A model together with its arguments, as one value that can pass through `jit`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import MaskedDistribution, biject_to
from numpyro.primitives import Messenger

from sharedparts.model.corpus import Corpus
from sharedparts.model.descriptor_model import descriptor_parts
from sharedparts.model.mixture import Mixture
from sharedparts.model.models import MODELS
from sharedparts.model.observation import Descriptors, Positions, Words
from sharedparts.model.places import unexpanded
from sharedparts.model.priors import check_static

Model = Callable[..., object]
Message = dict[str, Any]  # NumPyro's record of one site.
Trace = dict[str, Message]
Draw = dict[str, Any]  # NumPy's or JAX's arrays, by the name of their site.

NAMED_MODELS: dict[str, Model] = {**MODELS, "descriptor_parts": descriptor_parts}


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class ModelCall:
    """Whole numbers and flags are static. The rest is traced, so new priors reuse compiled code."""

    model: Model
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def corpus(self) -> Corpus:
        for argument in (*self.args, *self.kwargs.values()):
            if isinstance(argument, Corpus):
                return argument
        raise TypeError("Pass the Corpus to the model as an argument: mcmc.run(key, corpus, ...).")

    @property
    def built_in(self) -> bool:
        return any(self.model is model for model in NAMED_MODELS.values())

    def with_corpus(self, corpus: Corpus) -> ModelCall:
        def swapped(argument: object) -> object:
            return corpus if isinstance(argument, Corpus) else argument

        kwargs = {name: swapped(argument) for name, argument in self.kwargs.items()}
        return ModelCall(self.model, tuple(map(swapped, self.args)), kwargs)

    def pinned(self) -> ModelCall:
        """This call, made distinct from earlier ones if a global that the model reads has changed.

        JAX keeps compiled code by the function's identity, which such an edit leaves as it is.
        """
        for argument in (*self.args, *self.kwargs.values()):
            check_static(argument)
        if self.built_in or isinstance(self.model, _Pinned):
            return self

        def log_densities(call: ModelCall) -> list[jax.Array]:
            return [log_density(site) for site in call.trace().values() if site["type"] == "sample"]

        traced = jax.make_jaxpr(log_densities)(self)
        digest = hashlib.sha256(str(traced.jaxpr).encode())
        for constant in traced.consts:
            if not isinstance(constant, jax.core.Tracer):
                digest.update(np.asarray(constant).tobytes())
        return ModelCall(_Pinned(self.model, digest.hexdigest()), self.args, self.kwargs)

    def trace(self, values: Mapping[str, Any] | None = None, free: Draw | None = None) -> Trace:
        """The model's sites, at `values`, or else at the unconstrained values `free`.

        Others sit at the centre of their support. Call this under `jit`, where the likelihood costs
        nothing unless it is used.
        """
        given, coordinates = values or {}, free or {}

        def value_of(site: Message) -> jax.Array | None:
            name = site["name"]
            if site["type"] != "sample" or (site["is_observed"] and name not in given):
                return None
            if name in given and name not in coordinates:
                return given[name]
            support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
            if support.is_discrete:
                return jnp.asarray(support.feasible_like(jnp.zeros(shape)), int)
            transform = biject_to(support)
            return transform(coordinates.get(name, jnp.zeros(transform.inverse_shape(shape))))

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=value_of)
        sites = handlers.trace(_AsJaxArrays(model)).get_trace(*self.args, **self.kwargs)
        return {name: site for name, site in sites.items() if site["type"] != "plate"}

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten((self.args, self.kwargs))
        # JAX remembers an array's float32 copy by identity, even once float64 is turned on.
        leaves = [leaf.view() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        traced = [
            not (isinstance(leaf, Integral | np.bool_ | str) or callable(leaf)) for leaf in leaves
        ]
        static = tuple((place, leaf) for place, leaf in enumerate(leaves) if not traced[place])
        dynamic = [leaf if traced[place] else None for place, leaf in enumerate(leaves)]
        return dynamic, (self.model, structure, static)

    @classmethod
    def tree_unflatten(cls, layout: Any, dynamic: list[Any]) -> ModelCall:
        model, structure, static = layout
        leaves = (dict(enumerate(dynamic)) | dict(static)).values()
        return cls(model, *jax.tree.unflatten(structure, leaves))


@dataclass(frozen=True)
class _Pinned:
    model: Model
    digest: str

    def __call__(self, *args: object, **kwargs: object) -> object:
        return _AsJaxArrays(self.model)(*args, **kwargs)


class _AsJaxArrays(Messenger):
    """A NumPy array given to `condition` could not be indexed by the traced corpus."""

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            msg["value"] = jnp.asarray(msg["value"])


@jax.jit
def latent_values(call: ModelCall) -> Draw:
    """A feasible value for each latent site. `latent_values.eval_shape` gives just the shapes."""
    return {name: site["value"] for name, site in latent_sites(call.trace()).items()}


def latent_sites(sites: Trace) -> Trace:
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def feature_sites(sites: Trace) -> Trace:
    """The sites that `observe` recorded."""
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and isinstance(_unmasked(site), Words | Descriptors | Positions)
    }


def prior_sites(sites: Trace) -> Trace:
    """Every other site that has a density."""
    features = feature_sites(sites)
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and name not in features
    }


def scope_of(sites: Trace) -> str:
    """What `handlers.scope` puts before the names of `observe`'s sites."""
    return re.sub("(word|descriptor)$", "", next(iter(feature_sites(sites)), ""))


def plates_of(sites: Trace) -> dict[str, dict[int, str]]:
    """For each sample site, the plate at each axis, by its name outside any `handlers.scope`."""
    scope = scope_of(sites)
    return {
        name: {
            len(site["fn"].batch_shape) + frame.dim: re.split(
                r"[/.:]", frame.name.replace(scope, "")
            )[-1]
            for frame in site["cond_indep_stack"]
        }
        for name, site in sites.items()
        if site["type"] == "sample"
    }


def deterministic_values(call: ModelCall, draw: Draw) -> Draw:
    sites = {} if call.built_in else call.trace(draw)
    return {name: site["value"] for name, site in sites.items() if site["type"] == "deterministic"}


def coordinates_of(sites: Trace) -> Draw:
    """The unconstrained value of each continuous latent site."""
    return {
        name: biject_to(site["fn"].support).inv(site["value"])
        for name, site in latent_sites(sites).items()
        if not site["fn"].support.is_discrete
    }


def log_jacobian(site: Message, free: jax.Array) -> jax.Array:
    """What the site's log density gains in unconstrained coordinates."""
    terms = biject_to(site["fn"].support).log_abs_det_jacobian(free, site["value"])
    return terms.reshape(*site["fn"].batch_shape, -1).sum(axis=-1)


def mixture_in(sites: Trace) -> Mixture:
    """What the model told `observe`."""
    return _unmasked(next(iter(feature_sites(sites).values()))).mixture


@jax.jit
def mixture_at(call: ModelCall, draw: Draw) -> Mixture:
    return mixture_in(call.trace(draw))


def log_density(site: Message) -> jax.Array:
    return unscaled(site) if site["scale"] is None else unscaled(site) * site["scale"]


def unscaled(site: Message) -> jax.Array:
    """The site's log density, whatever weight `handlers.scale` gives it in the fit."""
    return site["fn"].log_prob(site["value"])


def _unmasked(site: Message) -> Any:
    distribution = unexpanded(site["fn"])
    while isinstance(distribution, MaskedDistribution):
        distribution = unexpanded(distribution.base_dist)
    return distribution
