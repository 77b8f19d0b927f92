"""Running a user's model on a single new image, and checking that doing so is valid."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.corpus import Corpus
from sharedparts.model.fingerprints import fingerprints
from sharedparts.model.numerics.identities import Expression, identical
from sharedparts.model.program import CATEGORY, OTHER_DATA, Program

_MOST_COMBINATIONS = 1024


def one_image_program(call: ModelCall) -> Program:
    """Trace the model on a corpus of one image.

    That image has a single placeholder feature, because the real features are scored separately.
    """
    if "one image" not in call.cache:
        corpus = call.corpus
        single = dataclasses.replace(
            corpus,
            words=np.zeros(1, np.int32),
            descriptors=np.zeros((1, corpus.num_entries)),
            positions=np.zeros((1, corpus.num_axes)),
            image_index=np.zeros(1, np.int32),
            offsets=np.array([0, 1], np.int32),
            category_index=np.zeros(1, np.int32),
            mark_values={name: np.full(1, np.nan) for name in corpus.mark_values},
            covariates={name: np.asarray(rows)[:1] for name, rows in corpus.covariates.items()},
        )
        call.cache["one image"] = call.with_corpus(single)
    return call.cache["one image"].program


def for_image(single: Program, category: ArrayLike, length: ArrayLike, covariates: Draw) -> Program:
    """The program of one image, set to this category, number of features and covariates."""
    corpus = dataclasses.replace(
        single.corpus,
        offsets=jnp.array([0, length]),
        category_index=jnp.array([category]),
        covariates={name: jnp.asarray(row)[None] for name, row in covariates.items()},
    )
    return dataclasses.replace(single, corpus=corpus)


def check_new_images(call: ModelCall, corpus: Corpus) -> None:
    """Raise a ValueError if the new images' data do not have the form of the training corpus's."""
    train = call.corpus
    sizes = [(x.num_words, x.num_entries, x.num_axes) for x in (corpus, train)]
    if sizes[0] != sizes[1]:
        text = "{} words, descriptors of length {} and {} axes".format
        raise ValueError(
            f"The corpus has {text(*sizes[0])}, but the model has {text(*sizes[1])}. Make the new "
            "corpus in the same way as the training corpus, with the same vocabulary."
        )
    for name, rows in train.covariates.items():
        if np.shape(corpus.covariates.get(name, ())) != (len(corpus), *rows.shape[1:]):
            raise ValueError(
                f"The new images need the covariate {name!r}, shaped as in training. "
                "Add it with Corpus.with_covariates."
            )
        # The model was traced for one type, and a cast would silently drop fractions.
        if (
            not np.array_equal(new := corpus.covariates[name], new.astype(rows.dtype))
            and rows.dtype.kind != "f"
        ):
            raise ValueError(
                f"The covariate {name!r} had the type {rows.dtype} in training, which cannot hold "
                "the new images' values. Convert the training covariate to floating-point "
                "numbers, and fit the model again."
            )
    single = one_image_program(call)
    for image in range(len(corpus)) if single.lookups() else ():
        covariates = {name: corpus.covariates[name][image] for name in train.covariates}
        for_image(single, 0, corpus.lengths[image], covariates).check_lookups()


def obstacle(call: ModelCall) -> str | None:
    """Return the reason why the model cannot score new images, or None if it can.

    Scoring requires that an image alone gets the same density as it does within the corpus.
    """
    with call.reading():
        program = call.program
        own = program.image_sites
        for name, site in program.priors.items():
            if (
                name not in own
                and program.sources(site.log_prob) & own.keys() & program.latent.keys()
            ):
                return (
                    f"site {name!r} depends on an image's sites, but is outside the plate 'image'. "
                    "If it has one entry per image, put it in that plate."
                )
            is_about_images = program.sources(site.log_prob) & {CATEGORY, OTHER_DATA}
            if name not in own and site.facts.kind == "observed" and is_about_images:
                return (
                    f"site {name!r} observes something about the images, but is outside the plate "
                    "'image'. Put it in a plate of that name, so that each entry is known to "
                    "belong to one image."
                )
        count = 1.0
        for name, site in program.of_kind("discrete").items():
            if name in own:
                size = site.value.size // len(program.corpus)
                count *= np.inf if site.options is None else site.options.size ** min(size, 64)
                if count > _MOST_COMBINATIONS:
                    return (
                        f"an image's discrete sites have more than {_MOST_COMBINATIONS} "
                        f"combinations of values to sum over, once site {name!r} is included. Use "
                        "fewer such sites or fewer values, or sum some out in the model."
                    )
        try:
            difference = _difference_when_alone(program, one_image_program(call))
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            difference = str(error).splitlines()[0]
    return difference and (
        f"it treats an image differently when that is alone ({difference}). Put each image's "
        "sites in the plate 'image', and its data in corpus.covariates rather than in an array "
        "of your own. Standardise covariates before the model, not in it."
    )


def _difference_when_alone(program: Program, single: Program) -> str | None:
    """Describe the first difference between an image's density alone and in the corpus, if any."""
    corpus, own = program.corpus, program.image_sites
    for name, site in program.priors.items():
        shape = [1 if axis == own.get(name) else n for axis, n in enumerate(site.log_prob.shape)]
        if name not in single.priors or list(single.priors[name].log_prob.shape) != shape:
            return f"the shape of site {name!r} changes"

    def densities(program: Program, values: Draw) -> Draw:
        values_of = program.at(values)
        found = {
            f"in the density of site {name!r}": jnp.moveaxis(
                values_of(program.priors[name].log_prob), axis, 0
            )
            for name, axis in own.items()
        }
        return found | {
            "in the density of site 'word' or 'position'": fingerprints(values_of(program.mixture))
        }

    def by_itself(shared: Draw, rows: Draw, image: tuple[Array, Array, Draw]) -> Draw:
        rows = {name: jnp.expand_dims(row, own[name]) for name, row in rows.items()}
        found = densities(for_image(single, *image), shared | rows)
        return jax.tree.map(lambda x: x[0], found)

    def both(values: Draw) -> tuple[Draw, Draw]:
        rows = {name: jnp.moveaxis(values[name], own[name], 0) for name in own.keys() & values}
        images = corpus.category_index, corpus.lengths, corpus.covariates
        return densities(program, values), jax.vmap(partial(by_itself, values))(rows, images)

    within, alone = Expression(both, {name: x.value for name, x in program.latent.items()})()
    return next((name for name in within if not identical(within[name], alone[name])), None)


def call_for(
    model: Model, corpus: Corpus, sites: Mapping[str, np.ndarray], stated: Mapping[str, object]
) -> tuple[ModelCall, Draw]:
    """Find the call of the model whose sites have the shapes of `sites`.

    The user need not state `num_parts`, `reference` or the number of categories, because this
    function searches for values that fit. It returns the call, and the sites with a leading axis of
    states.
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
            program = call.program
        except (TypeError, ValueError, AssertionError) as error:
            problem = problem or f" The model raised: {error}"
            continue
        if program.recording.mixture is None:
            raise ValueError(
                "This model does not call observe, so its likelihood cannot be read. Write the "
                "model with sharedparts.model.observe."
            )
        shapes = {n: x.value for n, x in program.latent.items() if n not in program.image_sites}
        leading = {
            site.shape[: site.ndim - like.ndim]
            if site.shape[site.ndim - like.ndim :] == like.shape
            else None
            for name, like in shapes.items()
            for site in [np.asarray(sites.get(name, np.empty(0)))]
        }
        if shapes.keys() <= sites.keys() and len(leading) == 1 and None not in leading:
            states = {name: sites[name].reshape(-1, *like.shape) for name, like in shapes.items()}
            return call, states
    raise ValueError(
        f"The sites {sorted(sites)} do not fit this model. Pass the model that was fitted as "
        f"model=, and its arguments as in the fit, such as num_parts=4.{problem}"
    )
