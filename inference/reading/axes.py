"""Naming the axes of a model's sites."""

import dataclasses
from typing import Any

from sharedparts.model.program import Program
from sharedparts.model.structure import Site, Structure


def sites_of(program: Program) -> dict[str, Site]:
    """With axes named by their plates or by `infer={"dims": ...}`, and otherwise numbered."""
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
    """Name the remaining axes by their sizes. Such a name serves summaries, and nothing else."""
    corpus, sites = program.corpus, dict(structure.sites)
    for name, (kind, dims) in structure.sites.items():
        sizes = {"other_axis": corpus.num_axes, "axis": corpus.num_axes, "word": corpus.num_words}
        sizes |= {"entry": corpus.num_entries}
        if kind == "deterministic" or not structure.relabels:  # These are never reordered.
            sizes |= {"part": structure.num_parts}
            sizes |= {"component": structure.num_parts + sum(structure.clutter)}
        if kind == "deterministic":
            sizes |= {"category": corpus.num_categories, "image": corpus.num_images}
        shape, named = program.sites[name].value.shape, list(dims)
        if shape[-2:] != (corpus.num_axes,) * 2 or dims[-2] != f"{name}_dim_{len(dims) - 2}":
            del sizes["other_axis"]
        for axis in reversed(range(len(dims))):
            fits = [dim for dim, size in sizes.items() if size == shape[axis] and dim not in named]
            if fits and dims[axis] == f"{name}_dim_{axis}":
                named[axis] = fits[0]
        sites[name] = Site(kind, tuple(named))
    return dataclasses.replace(structure, sites=sites)
