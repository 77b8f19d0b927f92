"""Finding a model's symmetries: renumbering, shifting, reflecting or rescaling the parts."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.outline import Outline, likelihood_sources
from sharedparts.inference.symmetries import mirrored, reordered, rescaled, shifted
from sharedparts.model.call import Draw
from sharedparts.model.fingerprints import fingerprints, is_likelihood
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.identities import identical, random_residues, total
from sharedparts.model.program import Program
from sharedparts.model.structure import Mirror, Origin, Site, Structure

_MOST_TRIALS = 2000


def with_part_axes(outline: Outline, structure: Structure) -> Structure:
    """Test whether the parts can be renumbered, and name the axes that are permuted with them.

    An unnamed axis whose length is the number of parts may or may not run over the parts. Subsets
    of such axes are tried until permuting them leaves the density unchanged.
    """
    count, num_components = structure.num_parts, structure.num_parts + sum(structure.clutter)
    undecided = [
        (name, axis, "part" if size == count else "component")
        for name in structure.latent
        for axis, size in enumerate(outline.base[name].shape)
        if size in (count, num_components) and structure.dims[name][axis] == f"{name}_dim_{axis}"
        if "category" in structure.dims[name] or not structure.unshared
    ]
    corpus, before = outline.program.corpus, _totals(outline.terms())
    likelihood = {term: cells for term, cells in before.items() if is_likelihood(term)}
    # One transposition and one cyclic shift generate all permutations, so only those are tested.
    orders = np.array([np.roll(np.arange(count), 1), [*np.arange(count)[1::-1], *range(2, count)]])
    # It must be possible to renumber each category's parts independently of the others'.
    if structure.unshared:
        categories = np.arange(corpus.num_categories)
        halves = [
            categories >> bit & 1 == side
            for bit in range(len(categories).bit_length())
            for side in (0, 1)
        ]
        orders = np.array(
            [np.where(half[:, None], x, np.arange(count)) for half in halves for x in orders]
        )

    def is_symmetry(trial: Structure, order: np.ndarray) -> bool:
        after = _totals(outline.terms(reordered(outline.base, order, trial.dims, trial.copy_span)))
        order = order[corpus.category_index] if structure.unshared else order
        dims = dict.fromkeys(likelihood, ("category", "component"))
        return identical(before | reordered(likelihood, order, dims, trial.copy_span), after)

    for copies in range(1, 2 + structure.clutter[1] // count):
        trials = _namings(dataclasses.replace(structure, copies=copies), undecided)
        for trial in itertools.islice(trials, _MOST_TRIALS):
            if all(is_symmetry(trial, order) for order in orders):
                return dataclasses.replace(trial, relabels=True)
    return structure


def _namings(structure: Structure, undecided: list[tuple[str, int, str]]) -> Iterator[Structure]:
    for count in range(len(undecided) + 1):
        for chosen in itertools.combinations(undecided, count):
            sites = dict(structure.sites)
            for name, axis, dim in chosen:
                kind, dims = sites[name]
                sites[name] = Site(kind, (*dims[:axis], dim, *dims[axis + 1 :]))
            if all(len(set(site.dims)) == len(site.dims) for site in sites.values()):
                yield dataclasses.replace(structure, sites=sites)


def _totals(terms: Draw) -> Draw:
    """Sum each site's log density, because a symmetry may permute the site's entries."""
    return {name: x if is_likelihood(name) else total(x) for name, x in terms.items()}


def find_origin(outline: Outline, structure: Structure) -> Origin | None:
    """Identify the sites that act as μ, ζ and r, or return None if they are ambiguous."""
    program = outline.program
    corpus, in_loc = program.corpus, likelihood_sources(program)["loc"]

    def only(among: set[str], *plates: str) -> str | None:
        found = [
            name
            for name in structure.latent
            if name in among
            and structure.dims[name][:-1] == plates
            and outline.base[name].shape[-1] == corpus.num_axes
            and program.sites[name].facts.support == "real"
        ]
        return found[0] if len(found) == 1 else None

    parts = only(in_loc, *("category", "part")[not structure.unshared :])
    categories, images = only(in_loc, "category"), None
    # If a category's site enters the means directly, r is non-centred and is not itself a site.
    if categories is None and (images := only(in_loc, "image")):
        categories = only(program.sources(program.sites[images].log_prob), "category")
    if parts is None or not (categories or images):
        return None
    origin = Origin(parts, categories, images, free=False)
    shift = random_residues(
        (corpus.num_categories if structure.unshared else 1, corpus.num_axes), "shift"
    )
    changed = outline.changed(
        shifted(outline.base, origin, shift, np.asarray(corpus.category_index))
    )
    return origin._replace(free=bool(categories) and changed.keys() <= {parts, categories})


def find_mirror(outline: Outline, structure: Structure) -> Mirror | None:
    """Find a binary site of the images whose toggling is undone by reflecting the parts."""
    program, feeding = outline.program, likelihood_sources(outline.program)
    placing = {
        x: site for x, site in program.latent.items() if x in feeding["loc"] | feeding["cov"]
    }
    size = program.corpus.num_axes

    def of_parts(*event_shape: int) -> tuple[str, ...]:
        shaped = (
            x
            for x, site in placing.items()
            if site.value.shape[site.log_prob.ndim :] == event_shape
        )
        return tuple(name for name in shaped if "part" in structure.dims[name])

    for name, site in placing.items():
        if (
            structure.sites[name] == Site("discrete", ("image",))
            and site.options
            and site.options.size == 2
        ):
            mirror = Mirror(name, of_parts(size), of_parts(size, size))
            flips = outline.base[name] % 2
            # Test each image with both values of its flip.
            states = [outline.base | {name: x.astype(int)} for x in (flips, 1 - flips)]
            pairs = [(state, mirrored(state, mirror, np.array(True))) for state in states]
            if all(identical(*(_totals(outline.terms(x)) for x in pair)) for pair in pairs):
                return mirror
    return None


def find_rescalings(problem: Problem, among: list[str]) -> list[dict[str, int]]:
    """Find sets of sites that can be rescaled together without changing the likelihood.

    Two patterns are tried. A scale per image may trade off against the sites of the parts. A scalar
    may trade off against one of the sites in `among`, as a standard deviation does against a
    non-centred site. A numerical test at trial values is enough, because the resulting move is
    exact for any powers.

    Returns:
        One dict per set, with the power of the common factor for each site.
    """
    program, structure = problem.program, problem.structure
    feeding = set().union(*likelihood_sources(program).values())
    scalable = "real", "positive", "positive definite"
    sizes = {
        x: s.value.size
        for x, s in program.latent.items()
        if x in feeding and s.facts.support in scalable
    }
    of_parts = [x for x in sizes if "part" in structure.dims[x]][:4]

    def trials(scale: str) -> Iterator[dict[str, int]]:
        if sizes[scale] == 1:
            partners = [{x: -1} for x in sizes if x in among and sizes[x] > 1]
        elif scale in structure.image_sites and sizes[scale] == len(program.corpus):
            choices = itertools.product((0, -1, -2), repeat=len(of_parts))
            partners = [{x: k for x, k in zip(of_parts, ks, strict=True) if k} for ks in choices]
        else:
            return
        yield from ({scale: own} | each for own in (1, 0) for each in partners if each)

    def is_symmetry(powers: dict[str, int]) -> bool:
        values = jax.device_get(_near_the_centre(program))
        pair = values, values | rescaled(values, powers, 0.3)
        before, after = (jax.device_get(_fingerprints(program, x)) for x in pair)
        sizes = {term: np.abs(x[np.isfinite(x)]).max(initial=0) for term, x in before.items()}
        return all(np.allclose(before[x], after[x], 1e-4, 1e-5 * sizes[x]) for x in before)

    found = (next(filter(is_symmetry, trials(scale)), None) for scale in sizes)
    return [powers for powers in found if powers]


@run_rarely
def _fingerprints(program: Program, values: Draw) -> Draw:
    return fingerprints(program.at(values)(program.mixture))


@run_rarely
def _near_the_centre(program: Program) -> Draw:
    centre = program.coordinates({})
    return program.values(
        {}, {n: jnp.cos(jnp.arange(x.size)).reshape(x.shape) / 2 for n, x in centre.items()}
    )
