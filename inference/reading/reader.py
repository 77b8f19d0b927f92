"""`read_structure`: everything that the samplers and summaries need to know about a model."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading import symmetry
from sharedparts.inference.reading.axes import sites_of, with_distinct_axes, with_named_axes
from sharedparts.inference.reading.conjugacy import EditError, conjugate_structure
from sharedparts.inference.reading.outline import Outline
from sharedparts.inference.reading.planning import Planner
from sharedparts.model.appearances import WordTable
from sharedparts.model.call import ModelCall
from sharedparts.model.fingerprints import WEIGHTS, WEIGHTS_TOTAL, is_likelihood
from sharedparts.model.program import CATEGORY, OTHER_DATA, Program
from sharedparts.model.scoring.scorer import scoring_of
from sharedparts.model.structure import Structure
from sharedparts.model.tracing import UnsupportedModelError

_LARGEST_TABLE = 10_000_000


def read_structure(call: ModelCall) -> Structure:
    """Analyse a model and return its `Structure`. The result is cached on the call."""
    if call.corpus.positions is None:
        raise ValueError(
            "This corpus has no observations, so there is nothing to fit. A corpus from "
            "without_observations() is only for Predictive, so fit the original corpus instead."
        )
    if "structure" not in call.cache:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(call.arguments)):
            raise TypeError(
                "The sampler analyses the model before it starts, and needs the actual values of "
                "the model's arguments, but these are JAX tracers. Call mcmc.run outside jax.jit "
                "and jax.vmap."
            )
        # Chains may be initialised under pmap or vmap, so leave their trace while reading the
        # model.
        with jax.core.eval_context(), call.reading():
            call.cache["structure"] = _read(call)
    return call.cache["structure"]


def refuse_params(call: ModelCall) -> None:
    with jax.core.eval_context(), call.reading():
        params = call.program.recording.params
    if params:
        raise UnsupportedModelError(
            f"No algorithm here learns a numpyro.param, so {params[0]!r} would keep its first "
            "value. Give it a prior, or fix it with handlers.substitute."
        )


def _read(call: ModelCall) -> Structure:
    program = call.program
    if program.recording.mixture is None:
        return Structure(
            sites_of(program),
            num_parts=0,
            has_positions=False,
            observes=False,
            has_mixture=False,
            edit="it does not call observe",
            scoring="none",
            obstacle="it does not call observe. Write it with sharedparts.model.observe.",
        )
    _check_size_of_word_tables(program)
    program.check_lookups()
    outline = Outline(Problem(program, structure := plain_structure(program)))
    structure = _with_form(call, _with_clutter(outline, structure))
    origin = symmetry.find_origin(outline, structure)
    mirror = symmetry.find_mirror(outline, structure)
    structure = dataclasses.replace(structure, origin=origin, mirror=mirror)
    structure = symmetry.with_part_axes(outline, with_distinct_axes(program, structure))
    structure = with_distinct_axes(program, with_named_axes(program, structure))
    if not structure.has_estimates:
        return structure
    return dataclasses.replace(
        structure, steps=(*Planner(Problem(program, structure), outline).steps(),)
    )


def _check_size_of_word_tables(program: Program) -> None:
    """Refuse a very large table of word probabilities per image.

    Every sweep would compute the whole table, although the features use little of it.
    """
    table = program.mixture.appearance
    if (
        isinstance(table, WordTable)
        and table.owner == "image"
        and table.probs.values.size > _LARGEST_TABLE
    ):
        sites = " and ".join(map(repr, sorted(program.sources(table) & program.sites.keys())))
        raise UnsupportedModelError(
            f"The word probabilities from {sites} differ by image, which makes a table of shape "
            f"{table.probs.values.shape}. At most {_LARGEST_TABLE:,} entries are supported. If "
            "they differ only by category, give them to observe with per_category."
        )


def plain_structure(program: Program) -> Structure:
    """Build the part of the structure that follows directly from the plates and from `observe`."""
    mixture, sites = program.mixture, sites_of(program)
    sizes = {
        site.log_prob.shape[site.facts.plates.index("part")]
        for site in program.priors.values()
        if "part" in site.facts.plates
    }
    if len(sizes) > 1:
        raise ValueError(
            f"The plates named 'part' have different sizes: {sorted(sizes)}. Give them all the "
            "same size, or rename those that do not run over the parts."
        )
    of_parts = [
        site.dims for site in sites.values() if site.kind != "deterministic" and "part" in site.dims
    ]
    of_parts = of_parts or [
        sites[x].dims for x in program.sources(mixture.appearance) & sites.keys()
    ]
    moving = program.image_sites.keys() & program.of_kind("continuous")
    return Structure(
        sites,
        num_parts=min([*sizes, mixture.num_parts]),
        has_positions=bool(mixture.position_families),
        appearance=mixture.appearance.site,
        marks=tuple(mark.name for mark in mixture.marks),
        scope=program.recording.scope,
        unshared=mixture.appearance.owner != "all" and all("category" in dims for dims in of_parts),
        images_move=bool(
            program.sources([family.loc for family in mixture.position_families]) & moving
        ),
    )


def _with_clutter(outline: Outline, structure: Structure) -> Structure:
    """Find how many clutter components come before and after the parts.

    The first part is the component that depends only on the first row of the plate "part".
    """
    spare = outline.program.mixture.num_parts - structure.num_parts
    if not spare:
        return structure

    def components(rows: np.ndarray) -> np.ndarray:
        changed = outline.changed_by_rows(outline.plate_axes("part"), rows)
        masks = [
            x
            for name, x in changed.items()
            if is_likelihood(name) and name not in (WEIGHTS, WEIGHTS_TOTAL)
        ]
        return np.flatnonzero(np.any(masks, axis=(0, 1))) if masks else np.zeros(0, int)

    is_first = np.arange(structure.num_parts) == 0
    candidates = np.setdiff1d(components(is_first), components(~is_first))
    first = next((int(each) for each in candidates if each <= spare), 0)
    return dataclasses.replace(structure, clutter=(first, spare - first))


def _with_form(call: ModelCall, structure: Structure) -> Structure:
    """Record whether the model has the paper's conjugate form, and how it scores a new image."""
    program = call.program
    if fault := _altered_observations(program):
        reason = (
            f"{fault}, so eq. (2) is not its likelihood. That equation is the paper's mixture over "
            "parts. To keep it, call observe once, on the model's own corpus, and outside any "
            "plate or mask."
        )
        return dataclasses.replace(
            structure, has_mixture=False, edit=fault, scoring="none", obstacle=reason
        )
    try:
        for name, site in program.of_kind("feature").items():
            if site.scale is not None:
                structure = dataclasses.replace(structure, tempered=True)
                raise EditError(f"site {name!r} is tempered by handlers.scale")
        structure = conjugate_structure(program, structure)
    except EditError as edit:
        structure = dataclasses.replace(structure, edit=str(edit))

    own = [program.sites[name] for name in program.image_sites]
    parameters = [x for name, x in vars(program.mixture).items() if name != "categories"]
    sources = program.sources([parameters, [x.log_prob for x in own]])
    uses_category = "category" in program.mixture.owners() or CATEGORY in sources
    roles = {*structure.roles.values()}
    others = [site for name, site in program.priors.items() if name not in roles]
    if (
        structure.conjugate
        and OTHER_DATA not in sources
        and not program.sources(others) & {CATEGORY, OTHER_DATA}
    ):
        if not structure.weights_by_image:
            return structure
        if not (structure.has_positions or uses_category):
            return dataclasses.replace(structure, scoring="lda")
    scoring, obstacle = scoring_of(call)
    if scoring == "stock" and any(structure.clutter):  # `Parameters` leave clutter out.
        scoring = "model"
    return dataclasses.replace(
        structure, uses_category=uses_category, scoring=scoring, obstacle=obstacle
    )


def _altered_observations(program: Program) -> str | None:
    """Describe how the sites of `observe` have been altered, or return None if they have not.

    Sampling each feature's part is valid only if every feature is observed once and unchanged.
    """
    for number, (name, site) in enumerate(program.of_kind("feature", "altered").items()):
        checks = program.recording.observes_corpus[name]
        if site.facts.kind == "altered":
            return f"site {name!r} is masked, repeated or without observations"
        if number > bool(program.mixture.position_families) + len(program.mixture.marks):
            return f"site {name!r} comes from a second call of observe"
        if program.sources(checks) & program.latent.keys() or not all(program.at()(checks)):
            return f"site {name!r} observes other data than the model's corpus"
    return None
