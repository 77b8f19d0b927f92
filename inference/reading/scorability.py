"""How an edited model scores a new image."""

import dataclasses

import jax

from sharedparts.inference.reading.outline import (
    CATEGORY,
    LIKELIHOOD,
    OTHER_DATA,
    Outline,
)
from sharedparts.inference.reading.provenance import Dependence
from sharedparts.model.call import Draw, ModelCall, mixture_in
from sharedparts.model.places import is_normal
from sharedparts.model.probing import alike, probe, probing, run_once
from sharedparts.model.scoring.new_images import obstacle, own_sites
from sharedparts.model.structure import Structure


def with_scoring(
    outline: Outline, wiring: dict[str, Dependence], structure: Structure
) -> Structure:
    """By eq. (14), which is quickest, where that is the likelihood. Otherwise by the model."""
    call, own = outline.call, own_sites(outline.trace)
    wires = [*LIKELIHOOD, *(f"{name}.density" for name in own)]
    sources = frozenset().union(*(wiring[wire].sources for wire in wires))
    uses_category = "category" in outline.mixture.owners() or CATEGORY in sources
    structure = dataclasses.replace(structure, uses_category=uses_category)
    if structure.conjugate and OTHER_DATA not in sources:
        if not structure.weights_by_image:
            return dataclasses.replace(structure, uses_category=True)
        if not (structure.has_positions or uses_category):
            return dataclasses.replace(structure, scoring="lda", uses_category=True)
    outside = [
        name
        for name in outline.trace.keys() - own.keys()
        if wiring.get(f"{name}.density", Dependence()).sources & {*structure.image_sites}
    ]
    reason = obstacle(call)
    if outside:
        reason = (
            f"site {min(outside)!r} depends on an image's sites, but is outside the plate 'image'."
        )
    if observed := [name for name in own if name in outline.values and name not in structure.sites]:
        reason = reason and f"site {observed[0]!r} is observed for the training images alone."
    if reason:
        return dataclasses.replace(structure, scoring="none", obstacle=reason)
    stock = OTHER_DATA not in sources and _has_stock_likelihood(outline, wiring, structure)
    return dataclasses.replace(structure, scoring="stock" if stock else "model")


def _has_stock_likelihood(
    outline: Outline, wiring: dict[str, Dependence], structure: Structure
) -> bool:
    """Whether the only site of an image is a normal r, which is added to every part's mean."""
    corpus, own = outline.call.corpus, list(own_sites(outline.trace))
    if not outline.is_gaussian or outline.mixture.looks:
        return False
    if len(set(corpus.category_index.tolist())) < corpus.num_categories:
        return False
    if not own:
        return not any(structure.clutter)
    name = own[0]
    return (
        own == structure.image_sites == [name]
        and not any(structure.clutter)
        and is_normal(prior := outline.trace[name]["fn"])
        and prior.event_shape == (2,)
        and outline.values[name].shape == (len(corpus), 2)
        and [wire for wire in LIKELIHOOD if name in wiring[wire].sources] == ["loc"]
        and name not in wiring["loc"].kinked
        and _is_added(outline.call, name)
    )


def _is_added(call: ModelCall, name: str) -> bool:
    with probing(call) as call:
        values = probe(call, seed=0)
        at_zero, at_r = (_locations(call, values | {name: values[name] * k}) for k in (0, 1))
        return alike(at_zero + values[name][:, None], at_r)


@run_once
def _locations(call: ModelCall, values: Draw) -> jax.Array:
    return mixture_in(call.trace(values)).locations()
