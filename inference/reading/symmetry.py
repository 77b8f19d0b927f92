"""Whether the parts can be renumbered, moved or reflected, leaving the density as it is."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading.outline import LIKELIHOOD, Outline
from sharedparts.inference.reading.provenance import Dependence
from sharedparts.inference.symmetries import mirrored, reordered, shifted, stretched
from sharedparts.model.call import (
    Draw,
    ModelCall,
    feature_sites,
    log_density,
    mixture_in,
    prior_sites,
)
from sharedparts.model.probing import alike, probe, probing, run_once
from sharedparts.model.structure import Mirror, Origin, Site, Structure

_PROBED_FEATURES, _MOST_TRIALS = 200, 2000
_SCALABLE = constraints.real, constraints.positive, constraints.positive_definite


def has_exchangeable_priors(call: ModelCall, structure: Structure) -> bool:
    """For a conjugate model: every part has the same prior, and none is held."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(call)):
        return False
    with jax.core.eval_context():
        problem = read_problem(call, structure)
        priors = jax.device_get(problem.priors)
    held = [role for role, name in structure.roles.items() if name in problem.held]
    tables = jax.tree.leaves((priors.alpha.base, priors.beta.base, priors.parts))
    same = all((table == table[..., :1]).all() for table in tables)
    return same and all(role.startswith("reference") for role in held)


def with_part_axes(outline: Outline, structure: Structure) -> Structure:
    """Name the axes that must be reordered with the parts, if any choice of them is a symmetry."""
    count, total = structure.num_parts, structure.num_parts + sum(structure.clutter)
    undecided = [
        (name, axis, "part" if size == count else "component")
        for name in structure.latent
        for axis, size in enumerate(outline.values[name].shape)
        if size in (count, total) and structure.sites[name].dims[axis] == f"{name}_dim_{axis}"
    ]
    with probing(outline.call) as call:
        corpus, values, rng = call.corpus, probe(call, seed=0), np.random.default_rng(0)
        before = fingerprint(call, values)
        # A swap and a rotation generate every order. Categories with their own parts differ.
        orders = np.array(
            [np.roll(np.arange(count), 1), [*np.arange(count)[1::-1], *range(2, count)]]
        )
        if structure.unshared:
            owners = rng.permutation(corpus.num_categories) == 0
            orders = np.where(owners[:, None], orders[:, None], np.arange(count))

        def is_symmetry(trial: Structure, order: np.ndarray) -> bool:
            moved = reordered(values, order, trial.dims, structure.part_span)
            after = fingerprint(call, moved)
            joints = {name: x for name, x in before.items() if x.ndim == 2}
            dims = dict.fromkeys(joints, ("feature", "component"))
            if structure.unshared:
                order = order[corpus.category_index[corpus.image_index[_chosen(call)]]]
                dims = dict.fromkeys(joints, ("category", "component"))
            expected = before | reordered(joints, order, dims, structure.part_span)
            return all(alike(expected[name], after[name]) for name in before)

        for trial in itertools.islice(_namings(structure, undecided), _MOST_TRIALS):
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


def find_origin(
    outline: Outline, wiring: dict[str, Dependence], structure: Structure
) -> Origin | None:
    """The sites of an edited model that stand where μ, ζ and r do, if it is clear which."""
    num_axes, in_loc = outline.call.corpus.num_axes, wiring["loc"].sources

    def only(among: frozenset[str], *plates: str) -> str | None:
        found = [
            name
            for name in structure.latent
            if name in among
            and structure.sites[name].dims[:-1] == plates
            and outline.values[name].shape[-1] == num_axes
            and getattr(outline.trace[name]["fn"].support, "base_constraint", None)
            is constraints.real
        ]
        return found[0] if len(found) == 1 else None

    parts = only(in_loc, *("category", "part")[not structure.unshared :])
    categories, images = only(in_loc, "category"), None
    if categories is None and (images := only(in_loc, "image")):  # Otherwise r is not centred.
        categories = only(wiring[f"{images}.density"].sources, "category")
    if parts is None or not (categories or images):
        return None
    origin = Origin(parts, categories, images, free=False)
    with probing(outline.call) as call:
        values = probe(call, seed=0)
        shift = np.random.default_rng(0).normal(size=(1, num_axes))
        moved = shifted(values, origin, shift, call.corpus.category_index)
        before, after = fingerprint(call, values), fingerprint(call, moved)
    others = before.keys() - {parts, categories}
    return origin._replace(
        free=bool(categories) and all(alike(before[n], after[n]) for n in others)
    )


def find_mirror(
    outline: Outline, wiring: dict[str, Dependence], structure: Structure
) -> Mirror | None:
    """An image's flip, if toggling it in every image is undone by reflecting the parts."""
    size, sources = outline.call.corpus.num_axes, wiring["loc"].sources | wiring["cov"].sources
    placing = [name for name in structure.latent if name in sources]

    def of_parts(*event_shape: int) -> tuple[str, ...]:
        shaped = (name for name in placing if outline.trace[name]["fn"].event_shape == event_shape)
        return tuple(name for name in shaped if "part" in structure.dims[name])

    for name in placing:
        if structure.sites[name] == Site("discrete", ("image",)):
            mirror = Mirror(name, of_parts(size), of_parts(size, size))
            with probing(outline.call) as call:
                values = probe(call, seed=0)
                before = fingerprint(call, values)
                after = fingerprint(call, mirrored(values, mirror, np.array(True)))
            if all(alike(before[term], after[term]) for term in before):
                return mirror
    return None


def find_sizes(outline: Outline, structure: Structure, among: list[str]) -> list[dict[str, int]]:
    """The powers with which sites can be `stretched` without the likelihood changing.

    A scale for each image may trade off against the parts, and a lone number against a site `among`
    these, as a spread does against a site that is not centred.
    """
    wiring, shapes, count = outline.wiring(), outline.values, len(outline.call.corpus)
    feeding = frozenset().union(*(wiring[wire].sources for wire in LIKELIHOOD))
    supports = {x: outline.trace[x]["fn"].support for x in structure.latent if x in feeding}
    sites = [x for x, s in supports.items() if getattr(s, "base_constraint", s) in _SCALABLE]
    of_parts = [x for x in sites if "part" in structure.dims[x]][:4]

    def trials(scale: str) -> Iterator[dict[str, int]]:
        if shapes[scale].size == 1:
            partners = [{x: -1} for x in sites if x in among and shapes[x].size > 1]
        elif scale in structure.image_sites and shapes[scale].size == count:
            choices = itertools.product((0, -1, -2), repeat=len(of_parts))
            partners = [{x: k for x, k in zip(of_parts, ks, strict=True) if k} for ks in choices]
        else:
            return
        yield from ({scale: own} | each for own in (1, 0) for each in partners if each)

    with probing(outline.call) as call:
        values = probe(call, seed=0)
        before = fingerprint(call, values)["<places>"]

        def is_symmetry(powers: dict[str, int]) -> bool:
            after = fingerprint(call, values | stretched(values, powers, 0.3))
            return alike(before, after["<places>"])

        found = (next(filter(is_symmetry, trials(scale)), None) for scale in sites)
        return [powers for powers in found if powers]


def fingerprint(call: ModelCall, values: Draw) -> Draw:
    """Each site's log density, and for `observe`'s, the log joints of a few features."""
    return jax.device_get(_fingerprint(call, values, _chosen(call)))


def _chosen(call: ModelCall) -> np.ndarray:
    return np.linspace(0, call.corpus.num_features - 1, _PROBED_FEATURES).astype(int)


@run_once
def _fingerprint(call: ModelCall, values: Draw, chosen: jax.Array) -> Draw:
    corpus, sites = call.corpus, call.trace(values)
    found = {name: log_density(site).sum() for name, site in prior_sites(sites).items()}
    if features := feature_sites(sites):
        mixture = mixture_in(sites)
        seen, positions, images = (x[chosen] for x in mixture.features(corpus))
        found["<words>"] = jax.vmap(mixture.appearance_log_joints())(seen, images)
        found["<places>"] = jax.vmap(mixture.log_joints())(seen, positions, images)
        found["<scale>"] = jnp.sum(
            jnp.array(
                [jnp.sum(1.0 if s["scale"] is None else s["scale"]) for s in features.values()]
            )
        )
    return found


def signature(call: ModelCall) -> dict[str, float]:
    """A few numbers that change with the model's density, and that a file can hold."""
    if call.built_in:
        return {}
    with probing(call) as call:
        found = fingerprint(call, probe(call, seed=0))
    return {name: float(np.sum(terms[np.isfinite(terms)])) for name, terms in found.items()}


def same_signature(first: dict[str, float], second: dict[str, float]) -> bool:
    return first.keys() == second.keys() and all(
        np.isclose(first[n], second[n], 1e-6) for n in first
    )
