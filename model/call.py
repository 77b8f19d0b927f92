"""A model together with its arguments, as one value that can pass through `jit`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from sharedparts.model import Corpus

Model = Callable[..., Any]
Site = dict[str, Any]
Draw = dict[str, Any]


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

    def with_corpus(self, corpus: Corpus) -> ModelCall:
        def swapped(argument: Any) -> Any:
            return corpus if isinstance(argument, Corpus) else argument

        kwargs = {name: swapped(argument) for name, argument in self.kwargs.items()}
        return ModelCall(self.model, tuple(map(swapped, self.args)), kwargs)

    def trace(self, values: Draw | None = None) -> dict[str, Site]:
        """The model's sites. Those not in `values` sit at the centre of their support.

        Call this under `jit`, where the likelihood costs nothing unless it is used.
        """

        def value_of(site: Site) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] in (values or {}):
                return values[site["name"]]  # type: ignore[index]
            if site["fn"].support.is_discrete:
                return None
            transform = biject_to(site["fn"].support)
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            return transform(jnp.zeros(transform.inverse_shape(shape)))

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=value_of)
        sites = handlers.trace(model).get_trace(*self.args, **self.kwargs)
        return {name: site for name, site in sites.items() if site["type"] != "plate"}

    def plates(self) -> dict[str, dict[int, str]]:
        """For each site, the name of the plate at each of its axes."""
        found = {}

        def record(call: ModelCall) -> None:
            for name, site in call.trace().items():
                axes = len(site["fn"].batch_shape) if site["type"] == "sample" else None
                frames = site["cond_indep_stack"] if axes else ()
                found[name] = {axes + frame.dim: frame.name for frame in frames}

        jax.eval_shape(record, self)
        return found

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


@jax.jit
def latent_values(call: ModelCall) -> Draw:
    """A feasible value for each latent site. `latent_values.eval_shape` gives just the shapes."""
    return {name: site["value"] for name, site in latent_sites(call.trace()).items()}


def latent_sites(sites: dict[str, Site]) -> dict[str, Site]:
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and not site["is_observed"]
    }
