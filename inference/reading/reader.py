"""`read_structure`, and the refusals that rest on it."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from sharedparts.inference.reading import released, symmetry
from sharedparts.inference.reading.conjugacy import EditError, conjugate_structure
from sharedparts.inference.reading.outline import Outline
from sharedparts.inference.reading.scorability import with_scoring
from sharedparts.model.call import ModelCall, feature_sites, plates_of, scope_of
from sharedparts.model.mixture import spans
from sharedparts.model.observation import Descriptors, Positions, Words
from sharedparts.model.probing import probing, run_once
from sharedparts.model.structure import Origin, Site, Structure


class UnsupportedModelError(ValueError):
    """The chosen algorithm cannot sample this model exactly. The message says what can."""

    @classmethod
    def at(cls, site: str, cause: str) -> UnsupportedModelError:
        return cls(
            f"The Gibbs kernels cannot sample this model: site {site!r} {cause}. "
            "NUTS and SVI can run it."
        )


def read_structure(call: ModelCall) -> Structure:
    """Read a model once, for every other module to work from."""
    if call.corpus.positions is None:
        raise ValueError("This corpus has no observations, so there is nothing to fit.")
    outline = Outline.of(call)
    if not outline.observes:
        return _with_symmetries(outline, released.structure_by_names(outline))
    structure, wiring = _plain_structure(outline), outline.wiring()
    moving = [x for x in structure.image_sites if structure.sites[x].kind == "continuous"]
    images_move = bool(wiring["loc"].sources & {*moving})
    structure = dataclasses.replace(structure, images_move=images_move)
    if fault := _altered_observations(outline):
        reason = f"{fault}, so eq. (2) is not its likelihood."
        structure = dataclasses.replace(structure, has_mixture=False, edit=fault)
        structure = dataclasses.replace(structure, scoring="none", obstacle=reason)
        return _with_named_axes(outline, _with_symmetries(outline, structure))
    try:
        for name, site in feature_sites(outline.trace).items():
            if site["scale"] is not None:
                structure = dataclasses.replace(structure, tempered=True)
                raise EditError(f"site {name!r} is tempered")
        structure = conjugate_structure(outline, wiring, structure)
        if structure.samples("part_mean") and structure.samples("reference"):
            roles, free = structure.roles, structure.samples("reference_mean")
            means = roles["reference_mean"] if free else None
            stock = Origin(roles["part_mean"], means, roles["reference"], free)
            structure = dataclasses.replace(structure, origin=stock)
    except EditError as edit:
        origin = symmetry.find_origin(outline, wiring, structure)
        mirror = symmetry.find_mirror(outline, wiring, structure)
        structure = dataclasses.replace(structure, edit=str(edit), origin=origin, mirror=mirror)
    structure = _with_symmetries(outline, with_scoring(outline, wiring, structure))
    return _with_named_axes(outline, structure)


def _plain_structure(outline: Outline) -> Structure:
    """What the plates and `observe`'s arguments say outright."""
    mixture, sites, plates = outline.mixture, outline.sites(), plates_of(outline.trace)
    sizes = {
        outline.trace[name]["fn"].batch_shape[axis]
        for name in plates
        for axis, plate in plates[name].items()
        if plate == "part"
    }
    if len(sizes) > 1:
        raise ValueError(f"The plates named 'part' have different sizes: {sorted(sizes)}.")
    total, pieces = (
        mixture.num_parts,
        [x for _, x in (*spans(mixture.places), *spans(mixture.looks))],
    )
    count = min(*sizes, total) if sizes else total
    first = next((span.start for span in pieces if span.stop - span.start == count), 0)
    of_parts = [site.dims for site in sites.values() if "part" in site.dims]
    return Structure(
        sites,
        num_parts=count,
        clutter=(first, total - first - count),
        has_positions=bool(mixture.places),
        appearance=mixture.appearance.site,
        scope=scope_of(outline.trace),
        unshared=mixture.appearance.owner != "all" and all("category" in dims for dims in of_parts),
    )


def _altered_observations(outline: Outline) -> str | None:
    """Drawing each feature's part is only right if the features count once, and as they are."""
    features = feature_sites(outline.trace)
    for number, (name, site) in enumerate(features.items()):
        if not isinstance(site["fn"], Words | Descriptors | Positions):
            return f"site {name!r} is masked or repeated"
        if not site["is_observed"]:
            return f"site {name!r} has no observations"
        if number and isinstance(site["fn"], Words | Descriptors):
            return f"site {name!r} comes from a second call of observe"
    if outline.call.built_in:
        return None
    with probing(outline.call) as call:
        for name, same in _is_the_corpus(call).items():
            if not same:
                return f"site {name!r} observes other data than the model's corpus"
    return None


@run_once
def _is_the_corpus(call: ModelCall) -> dict[str, jax.Array]:
    corpus, found = call.corpus, {}
    for name, site in feature_sites(call.trace()).items():
        pairs = [(site["value"], corpus.positions)]
        if isinstance(first := site["fn"], Words | Descriptors):
            seen, _, images = first.mixture.features(corpus)
            pairs = [(site["value"], seen), (first.images, images)]
            pairs += [(first.mixture.categories, corpus.category_index)]
        found[name] = jax.numpy.array([jax.numpy.array_equal(*pair) for pair in pairs]).all()
    return found


def _with_symmetries(outline: Outline, structure: Structure) -> Structure:
    if structure.conjugate:
        relabels = symmetry.has_exchangeable_priors(outline.call, structure)
        return dataclasses.replace(structure, relabels=relabels)
    return symmetry.with_part_axes(outline, structure) if structure.has_parameters else structure


def _with_named_axes(outline: Outline, structure: Structure) -> Structure:
    """Name the remaining axes by their sizes. Such a name serves summaries, and nothing else."""
    corpus, sites = outline.call.corpus, dict(structure.sites)
    for name, (kind, dims) in structure.sites.items():
        sizes = {"other_axis": corpus.num_axes, "axis": corpus.num_axes, "word": corpus.num_words}
        sizes |= {"entry": corpus.num_entries}
        if kind == "deterministic" or not structure.relabels:  # These are never reordered.
            sizes |= {"part": structure.num_parts}
            sizes |= {"component": structure.num_parts + sum(structure.clutter)}
        if kind == "deterministic":
            sizes |= {"category": corpus.num_categories, "image": corpus.num_images}
        shape, named = np.shape(outline.trace[name]["value"]), list(dims)
        if shape[-2:] != (corpus.num_axes,) * 2 or dims[-2] != f"{name}_dim_{len(dims) - 2}":
            del sizes["other_axis"]
        for axis in reversed(range(len(dims))):
            fits = [dim for dim, size in sizes.items() if size == shape[axis] and dim not in named]
            if fits and dims[axis] == f"{name}_dim_{axis}":
                named[axis] = fits[0]
        sites[name] = Site(kind, tuple(named))
    return dataclasses.replace(structure, sites=sites)
