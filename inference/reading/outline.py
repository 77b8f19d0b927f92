"""What one trace of a model shows, before any number is computed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import jax
import numpyro.distributions as dist

from sharedparts.inference.density import has_statistics
from sharedparts.inference.reading.provenance import Dependence, dependence
from sharedparts.model.call import (
    Draw,
    Message,
    ModelCall,
    Trace,
    feature_sites,
    mixture_in,
    plates_of,
    prior_sites,
    unscaled,
)
from sharedparts.model.mixture import Mixture
from sharedparts.model.places import is_normal, normal_parameters, unexpanded
from sharedparts.model.structure import Site

LIKELIHOOD = "weights", "appearance", "loc", "cov", "family"
# The corpus's fields, as sources of dependence. Its spread is a constant of the fit.
CATEGORY, OTHER_DATA = "<category>", "<data>"

Family = Literal["dirichlet", "normal", "inverse-wishart"]
_FAMILIES: dict[type, Family] = {
    dist.Dirichlet: "dirichlet",
    dist.InverseWishart: "inverse-wishart",
}


@dataclass(frozen=True)
class Outline:
    """The arrays in `trace` are abstract: only their shapes can be used.

    Attributes:
        values: Those of the sites that have a prior, whether they are sampled or conditioned on.
    """

    call: ModelCall
    trace: Trace
    values: Draw

    @classmethod
    def of(cls, call: ModelCall) -> Outline:
        found: Trace = {}

        def values(call: ModelCall) -> Draw:
            found.update(call.trace())
            return {name: site["value"] for name, site in prior_sites(found).items()}

        try:
            shapes = jax.eval_shape(values, call)
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError(
                "The model uses NumPy on the corpus or on a site, which are JAX's arrays here. Use "
                "jax.numpy, and turn an array of your own into one with jnp.asarray."
            ) from error
        return cls(call, found, {name: x for name, x in shapes.items() if x.size})

    @property
    def observes(self) -> bool:
        return bool(feature_sites(self.trace))

    @property
    def mixture(self) -> Mixture:
        return mixture_in(self.trace)

    @property
    def is_gaussian(self) -> bool:
        """Whether the places, if any, are one family of Gaussians in the plane."""
        places = self.mixture.places
        planar = self.call.corpus.num_axes == 2
        return planar and len(places) <= 1 and all(map(has_statistics, places))

    def sites(self) -> dict[str, Site]:
        """With axes named by their plates or by `infer={"dims": ...}`, and otherwise numbered."""
        plates, found = plates_of(self.trace), {}
        for name, site in self.trace.items():
            if site["type"] == "deterministic":
                rank = jax.numpy.ndim(site["value"])
                found[name] = Site("deterministic", tuple(f"{name}_dim_{i}" for i in range(rank)))
            elif site["type"] == "sample" and not site["is_observed"]:
                rank, declared = len(site["fn"].shape()), site["infer"].get("dims", ())
                named = plates[name] | dict(zip(range(rank)[::-1], declared[::-1], strict=False))
                dims = tuple(named.get(axis) or f"{name}_dim_{axis}" for axis in range(rank))
                found[name] = Site(
                    "discrete" if site["fn"].support.is_discrete else "continuous", dims
                )
        return found

    def wiring(self) -> dict[str, Dependence]:
        """What each entry of `wires` depends on: sites, `CATEGORY` and `OTHER_DATA`."""
        corpus = self.call.corpus
        fields = "words", "descriptors", "positions", "image_index", "offsets", "covariates"
        data = {CATEGORY: corpus.category_index, OTHER_DATA: [getattr(corpus, f) for f in fields]}

        def of(inputs: Draw, call: ModelCall) -> Draw:
            given = dict(zip(fields, inputs.pop(OTHER_DATA), strict=True))
            traced = dataclasses.replace(call.corpus, category_index=inputs.pop(CATEGORY), **given)
            return wires(call.with_corpus(traced).trace(inputs))

        return dependence(of, self.values | data, self.call)


def wires(sites: Trace) -> Draw:
    """The parameters of the `LIKELIHOOD`, and of the priors as "site.parameter"."""
    found: Draw = {}
    for name, site in prior_sites(sites).items():
        found |= {f"{name}.{key}": value for key, value in _prior_parameters(site).items()}
        found[f"{name}.density"] = unscaled(site)
    if not feature_sites(sites):
        return found
    mixture = mixture_in(sites)
    places = [place for place in mixture.places if hasattr(place, "dof")]
    return found | {
        "weights": mixture.weights,
        "appearance": getattr(mixture.appearance, "probs", mixture.appearance),
        "loc": [place.loc for place in mixture.places],
        "cov": [place.cov for place in places],
        "family": [getattr(place, "dof", place) for place in mixture.places],
    }


def family_of(site: Message) -> Family | None:
    """The site's prior, if it is one that can be conjugate."""
    if site["scale"] is not None:
        return None
    return "normal" if is_normal(site["fn"]) else _FAMILIES.get(type(unexpanded(site["fn"])))


def _prior_parameters(site: Message) -> Draw:
    family = unexpanded(site["fn"])
    if normal := normal_parameters(family):
        return {"loc": normal[0], "cov": normal[1]}
    return {"concentration": family.concentration} if family_of(site) == "dirichlet" else {}
