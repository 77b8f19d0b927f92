"""Naming the axes of a model's sites."""

import dataclasses
from typing import Any

from sharedparts.model.program import CATEGORY, OTHER_DATA, Program
from sharedparts.model.structure import Site, Structure


def sites_of(program: Program) -> dict[str, Site]:
    """Describe each unobserved site, naming its axes by its plates or `infer={"dims": ...}`.

    Any other axis is numbered.
    """
    found = {}
    for name, site in program.of_kind("continuous", "discrete", "deterministic").items():
        kind: Any = site.facts.kind
        rank, declared = site.value.ndim, site.facts.declared
        named = dict(enumerate(site.facts.plates))
        named |= zip(range(rank)[::-1], declared[::-1], strict=False)
        found[name] = Site(
            kind, tuple(named.get(axis) or f"{name}_dim_{axis}" for axis in range(rank))
        )
    return found


def with_named_axes(program: Program, structure: Structure) -> Structure:
    """Name each remaining axis whose size and use allow only one name. Only summaries use these.

    A latent site may take the axes of the parameters that depend on it. A deterministic site may
    take the axes of the sites that it is computed from.
    """
    corpus, mixture, sites = program.corpus, program.mixture, dict(structure.sites)
    sizes = {"axis": corpus.num_axes, "word": corpus.num_words, "entry": corpus.num_entries}
    sizes |= {"part": structure.num_parts, "component": mixture.num_parts * any(structure.clutter)}
    sizes |= {"category": corpus.num_categories, "image": corpus.num_images}
    uses: dict[str, Any] = {
        "axis": mixture.position_families,
        "entry" if mixture.descriptor_families else "word": mixture.appearance,
    }
    if not structure.relabels:  # Otherwise every latent axis that runs over the parts is named.
        uses |= {"part": mixture, "component": mixture}
    for site in program.latent.values():
        sizes |= dict(zip(site.facts.declared[::-1], site.value.shape[::-1], strict=False))
    users = {dim: _ancestors(program, nodes) for dim, nodes in uses.items()}

    for name, (kind, dims) in structure.sites.items():
        shape, named = program.sites[name].value.shape, list(dims)
        sources = program.sources(program.sites[name].value)
        parents = [sites[x].dims for x in sources if x in sites and kind == "deterministic"]
        allowed = {dim for dim in users if name in users[dim]}.union(*parents)
        allowed |= {"image"} if sources & {CATEGORY, OTHER_DATA} else set()
        allowed |= {"component"} if "part" in allowed else set()
        unnamed = [axis for axis, dim in enumerate(dims) if dim == f"{name}_dim_{axis}"]
        is_square = shape[-2:] == (corpus.num_axes,) * 2 and len(dims) - 2 in unnamed[-2:-1]
        if is_square and "axis" in allowed and "category" not in allowed:
            named[-2:], unnamed = ["axis", "other_axis"], unnamed[:-2]
        for axis in reversed(unnamed):
            fits = {dim for dim in allowed - {*named} if sizes.get(dim) == shape[axis]}
            # To break a tie, a deterministic site takes the name that a parent has in the same
            # position. A latent site prefers the names of event axes.
            if len(fits) > 1:
                alike = {x[axis] for x in parents if len(x) == len(dims)}
                fits &= alike if parents else {"axis", "word", "entry"}
            if len(fits) == 1:
                (named[axis],) = fits
        sites[name] = Site(kind, tuple(named))
    return dataclasses.replace(structure, sites=sites)


def _ancestors(program: Program, nodes: Any) -> set[str]:
    """The latent sites that the nodes depend on, directly or through the priors of others."""
    found = program.sources(nodes)
    for name, site in reversed(program.latent.items()):
        if name in found:
            found |= program.sources(site.log_prob)
    return found & program.latent.keys()


def with_distinct_axes(program: Program, structure: Structure) -> Structure:
    """Number any axis whose name is taken by ArviZ, by the same site, or for another size."""
    sizes, sites = {"chain": -1, "draw": -1, "part": structure.num_parts or None}, {}
    for name, (kind, dims) in structure.sites.items():
        named: list[str] = []
        for axis, (dim, size) in enumerate(zip(dims, program.sites[name].value.shape, strict=True)):
            sizes[dim] = sizes.get(dim) or size
            named.append(dim if sizes[dim] == size and dim not in named else f"{name}_dim_{axis}")
        sites[name] = Site(kind, tuple(named))
    return dataclasses.replace(structure, sites=sites)
