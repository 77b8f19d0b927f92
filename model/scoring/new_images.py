"""Running a user's model on one new image, and checking that this means what it should."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from sharedparts.model.call import (
    Draw,
    Model,
    ModelCall,
    Trace,
    feature_sites,
    latent_sites,
    mixture_in,
    plates_of,
    prior_sites,
    unscaled,
)
from sharedparts.model.corpus import Corpus
from sharedparts.model.probing import alike, probe, probing, run_once

_PROBED_IMAGES = 8


def alone(call: ModelCall, category: ArrayLike, length: ArrayLike, covariates: Draw) -> ModelCall:
    """The call for a corpus of one image. Its features are scored apart, so one stands for all."""
    corpus = call.corpus
    return call.with_corpus(
        dataclasses.replace(
            corpus,
            words=jnp.zeros(1, jnp.int32),
            descriptors=jnp.zeros((1, corpus.num_entries)),
            positions=jnp.zeros((1, corpus.num_axes)),
            image_index=jnp.zeros(1, jnp.int32),
            offsets=jnp.array([0, length]),
            category_index=jnp.array([category]),
            image_sizes=None,
            names=("0",),
            covariates={name: jnp.asarray(row)[None] for name, row in covariates.items()},
        )
    )


def own_sites(sites: Trace) -> dict[str, int]:
    """The sites in the plate "image", each with that plate's axis."""
    plates, priors = plates_of(sites), prior_sites(sites)
    return {
        name: axis for name in priors for axis, plate in plates[name].items() if plate == "image"
    }


def check_scorable(call: ModelCall) -> None:
    if reason := obstacle(call):
        raise ValueError(f"This model cannot score new images: {reason}")


def obstacle(call: ModelCall) -> str | None:
    """Why an image by itself does not get the density that it has within the corpus, if so."""
    with probing(call) as call:
        values = probe(call, seed=0)
        count = len(call.corpus)
        images = np.unique(np.linspace(0, count - 1, _PROBED_IMAGES).astype(int))
        try:
            within, by_itself = _both_ways(call, values, images)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            within, by_itself = {str(error).splitlines()[0]: 0}, {}
    if unlike := [name for name in within if not alike(within[name], by_itself.get(name, np.nan))]:
        return (
            f"it treats an image differently when that is alone ({unlike[0]}). Put each image's "
            "sites in the plate 'image', and its data in corpus.covariates rather than in an array "
            "of your own. Standardise covariates before the model, not in it."
        )
    return None


@run_once
def _both_ways(call: ModelCall, values: Draw, images: Array) -> tuple[Draw, Draw]:
    corpus, sites = call.corpus, call.trace(values)
    own = own_sites(sites)

    def densities(sites: Trace, image: Array, feature: Array) -> Draw:
        found = {
            f"site {name!r}": jnp.take(unscaled(sites[name]), image, axis)
            for name, axis in own.items()
        }
        mixture = mixture_in(sites)
        seen, positions, _ = mixture.features(corpus)
        return found | {
            "its features": mixture.log_joints()(seen[feature], positions[feature], image)
        }

    def compared(image: Array) -> tuple[Draw, Draw]:
        rows = {
            name: jnp.take(values[name], image[None], own[name]) for name in own.keys() & values
        }
        covariates = {name: column[image] for name, column in corpus.covariates.items()}
        single = alone(call, corpus.category_index[image], corpus.lengths[image], covariates)
        feature, its_sites = corpus.offsets[image], single.trace(values | rows)
        for name, site in latent_sites(its_sites).items():
            if site["fn"].shape() != jnp.shape(site["value"]):
                raise ValueError(f"the shape of site {name!r} changes")
        return densities(sites, image, feature), densities(its_sites, jnp.int32(0), feature)

    return jax.lax.map(compared, images)


def call_for(
    model: Model, corpus: Corpus, sites: Mapping[str, np.ndarray], stated: Mapping[str, object]
) -> tuple[ModelCall, Draw]:
    """The call whose sites have these shapes, and those sites with a leading axis of states.

    Arguments that only set the shapes, and the categories of a corpus, need not be stated.
    """
    sizes = sorted({size for site in sites.values() for size in site.shape})
    accepted = inspect.signature(getattr(model, "fn", model)).parameters
    options = {
        "num_parts": sorted({*sizes, *(n - 1 for n in sizes)} - {0}),
        "reference": [True, False],
    }
    unstated = {
        name: values
        for name, values in options.items()
        if name in accepted and name not in stated and name not in getattr(model, "keywords", ())
    }
    problem = ""
    for count, *chosen in itertools.product(
        dict.fromkeys([corpus.num_categories or 1, *sizes]), *unstated.values()
    ):
        labelled = corpus
        if count != corpus.num_categories:
            labels = np.arange(len(corpus), dtype=np.int32) % count
            labelled = dataclasses.replace(
                corpus, category_index=labels, categories=(*range(count),)
            )
        arguments = dict(zip(unstated, chosen, strict=True)) | dict(stated)
        call = ModelCall(model, (labelled,), arguments)
        try:
            shapes = jax.eval_shape(_global_sites, call)
        except (TypeError, ValueError, AssertionError) as error:
            problem = problem or f" The model raised: {error}"
            continue
        if shapes is None:
            raise ValueError(
                "This model does not call observe, so its likelihood cannot be read. If that is "
                "the built-in one, pass only the built-in sites, and no model."
            )
        leading = {
            site.shape[: site.ndim - like.ndim]
            if site.shape[site.ndim - like.ndim :] == like.shape
            else None
            for name, like in shapes.items()
            for site in [np.asarray(sites.get(name, np.empty(0)))]
        }
        if shapes.keys() <= sites.keys() and len(leading) == 1 and None not in leading:
            states = {name: sites[name].reshape(-1, *like.shape) for name, like in shapes.items()}
            return call.pinned(), states
    raise ValueError(
        f"The sites {sorted(sites)} do not fit this model. Pass its arguments as in the fit, such "
        f"as num_parts=4.{problem}"
    )


def _global_sites(call: ModelCall) -> Draw | None:
    sites = call.trace()
    if not feature_sites(sites):
        return None
    own = own_sites(sites)
    return {name: site["value"] for name, site in latent_sites(sites).items() if name not in own}
