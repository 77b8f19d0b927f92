"""Draws as xarray datasets with named dimensions, parts relabelled and the origin fixed."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.posterior.alignment import match_parts, renumbered, with_frame_fixed
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading.summary import parameters_of, with_deterministic
from sharedparts.inference.start.optima import AGREEMENT, MINOR_SHARE
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import appearances_at, measurements
from sharedparts.model.mixture import Features
from sharedparts.model.parameters import Parameters, site_dims
from sharedparts.model.program import at_each_draw
from sharedparts.model.structure import Site, Structure

# A part recurs only if its chains' means are within this many posterior standard deviations.
_LARGEST_SHIFT = 2.0
# The fit is measured on a subsample. The first number is its budget of (feature, part) pairs, and
# the second is its minimum number of features.
_PROBED_ENTRIES, _FEWEST_PROBED = 1_200_000, 4000
_OF_DESCRIPTORS = "descriptor_mean", "descriptor_sd"

_ARVIZ_NAMES = {"num_steps": "n_steps", "accept_prob": "acceptance_rate"}
_ARVIZ_NAMES |= {"adapt_state.step_size": "step_size", "potential_energy": "lp"}


def algorithm_attrs(kernel: MCMCKernel) -> dict[str, str | int]:
    return {
        "algorithm": type(kernel).__name__,
        "approximate": int(getattr(kernel, "approximate", False)),
    }


def posterior_tree(
    call: ModelCall,
    structure: Structure,
    draws: Draw,
    fields: Draw,
    *,
    numbers: NDArray[np.integer] | None = None,
    relabel: bool = True,
    fix_origin: bool = True,
) -> xr.DataTree:
    """Align the draws, and build the groups `posterior`, `sample_stats`, `alignment` and `parts`.

    If the draws were thinned, `numbers` gives their original draw numbers.
    """
    corpus, groups = jax.device_get(call.corpus), {"sample_stats": sample_stats(fields)}
    kept = [name for name in structure.sites if name in draws]
    if dropped := [name for name in structure.latent if name not in draws]:
        draws, structure = _with_stand_ins(call, structure, draws, dropped)
    if fix_origin:
        draws = with_frame_fixed(draws, structure, corpus, pivot=-1)
    if relabel and structure.relabels:
        parameters = parameters_of(call, structure, draws)
        orders, agreement = match_parts(parameters, structure.unshared)
        draws = renumbered(draws, orders, structure)
    draws = draws if dropped else with_deterministic(call, structure, draws)
    shown = {name: x for name, x in draws.items() if name in kept}
    groups = {"posterior": named_dataset(shown, structure.dims, corpus, numbers)} | groups
    if structure.has_parameters:
        by_role = parameters_of(call, structure, draws).by_role(structure.unshared)
        if relabel and structure.relabels:
            groups["alignment"] = _alignment(orders, agreement, by_role, structure)
        if not dropped and (derived := _derived(by_role, draws, structure)):
            dims = {
                role: site_dims(role, structure.unshared, structure.weights_by_image)
                for role in derived
            }
            groups["parts"] = named_dataset(derived, dims, corpus, numbers)
    if structure.has_mixture and not dropped:
        fit = _training_fit(read_problem(call, structure), draws, corpus)
        indices = [groups["posterior"]["chain"], groups["posterior"]["draw"]]
        size = {"num_features": corpus.num_features}
        groups["sample_stats"]["feature_log_likelihood"] = xr.DataArray(fit, indices, attrs=size)
    tree = xr.DataTree.from_dict(groups)
    tree.attrs["structure"] = structure.to_json()
    return tree


def _with_stand_ins(
    call: ModelCall, structure: Structure, draws: Draw, dropped: list[str]
) -> tuple[Draw, Structure]:
    """Fill in neutral values for sites that the run dropped, so that the rest can be aligned.

    Deterministic sites cannot be recomputed without the dropped sites. If the run has any, its
    draws are therefore left unaligned.
    """
    centre, batch = call.program.values(), next(iter(draws.values())).shape[:2]
    draws = draws | {x: np.broadcast_to(centre[x], batch + centre[x].shape) for x in dropped}
    origin, as_sampled = structure.origin, bool(draws.keys() - {*structure.latent})
    if origin and origin.images in dropped:
        origin = origin._replace(images=None)
    if as_sampled or (origin and origin.categories in dropped and not origin.images):
        origin = None
    return draws, dataclasses.replace(
        structure, origin=origin, mirror=None, relabels=structure.relabels and not as_sampled
    )


def _derived(by_role: Draw, draws: Draw, structure: Structure) -> Draw:
    """Select the summaries of an edited model's parts that do not merely repeat a site."""
    of_parts = (
        {}
        if structure.roles
        else {role: x for role, x in by_role.items() if not role.startswith(("reference", "mark"))}
    )
    return {role: x for role, x in of_parts.items() if not np.array_equal(x, draws.get(role, ()))}


def structure_of_tree(tree: xr.DataTree) -> Structure:
    """Return the structure that `to_arviz` stored. Of any other tree, only the sites are known."""
    if "structure" in tree.attrs:
        return Structure.from_json(tree.attrs["structure"])
    posterior = tree["posterior"].to_dataset()
    sites = {str(n): Site("continuous", tuple(map(str, x.dims[2:]))) for n, x in posterior.items()}
    return Structure(sites, 0, observes=False, has_mixture=False, scoring="none")


def sites_in(tree: xr.DataTree, structure: Structure) -> Draw:
    """The posterior's arrays, under the model's own names."""
    posterior = tree["posterior"].to_dataset()
    keys = variable_names(structure.dims)
    return {name: posterior[key].values for name, key in keys.items() if key in posterior}


def draw_numbers(tree: xr.DataTree) -> NDArray[np.integer]:
    """Return the draw numbers of the posterior, which have gaps if it was thinned."""
    return tree["posterior"].to_dataset()["draw"].values


def parameters_in(tree: xr.DataTree, structure: Structure) -> Parameters:
    """Return the paper's parameters at each draw, except any that were held fixed."""
    sites = sites_in(tree, structure)
    by_role = {role: sites[name] for role, name in structure.roles.items() if name in sites}
    if structure.observes and not structure.roles:
        sites |= {str(role): x.values for role, x in tree.children.get("parts", {}).items()}
        roles = "part_weights", *("part_mean", "part_cov") * structure.has_positions
        roles += ("word_probs",) if structure.appearance == "word" else _OF_DESCRIPTORS
        by_role = {role: sites[role] for role in roles if role in sites}
    return Parameters.of(by_role, structure.unshared)


def sample_stats(fields: Draw) -> xr.Dataset:
    """Collect the sampler's fields that have one scalar per draw, under ArviZ's names."""
    stats = {
        _ARVIZ_NAMES.get(name, name): -values if name == "potential_energy" else values
        for name, values in fields.items()
        if isinstance(values, np.ndarray) and values.ndim == 2
    }
    return _numbered(
        xr.Dataset({name: (("chain", "draw"), values) for name, values in stats.items()})
    )


def disputed_parts(tree: xr.DataTree) -> xr.DataArray:
    """Return a mask of the parts that differ between chains, ignoring those of tiny weight."""
    if "alignment" not in tree.children:
        return xr.DataArray(False)
    alignment = tree["alignment"].to_dataset()
    return (alignment["agreement"] < AGREEMENT) & ~alignment["minor"]


def _alignment(
    orders: NDArray[np.intp], agreement: np.ndarray, by_role: Draw, structure: Structure
) -> xr.Dataset:
    part, weights = ("category", "part")[-agreement.ndim :], by_role["part_weights"]
    shares = weights.mean(axis=1 if agreement.ndim == 2 else (1, 2)).max(axis=0)
    if not structure.unshared:
        weights = weights.mean(axis=2) if structure.weights_by_image else weights.swapaxes(2, 3)
    places = (by_role[role] for role in ("part_mean", "part_cov") if role in by_role)
    shifts = [_shift_between_chains(x, agreement.shape) for x in (np.sqrt(weights), *places)]
    return xr.Dataset(
        {
            "sampled_part": (("chain", "draw", *part), orders.astype(np.int32)),
            "agreement": (part, agreement),
            "agreed": (part, (agreement >= AGREEMENT) & (np.max(shifts, 0) <= _LARGEST_SHIFT)),
            "minor": (part, shares < MINOR_SHARE / agreement.shape[-1]),
        }
    )


def _shift_between_chains(values: np.ndarray, parts: tuple[int, ...]) -> np.ndarray:
    """Return each part's largest range of the chains' means, in standard deviations within a chain.

    Parts can overlap almost wholly, and yet be known so precisely that their intervals differ.
    """
    values = values.reshape(*values.shape[:2], *parts, -1).astype(float)
    within = values.std(axis=1).mean(axis=0) + 1e-6 * np.abs(values).max(axis=(0, 1)) + 1e-30
    return np.max(np.ptp(values.mean(axis=1), axis=0) / within, axis=-1)


def named_dataset(
    values: Draw,
    dims: Mapping[str, Sequence[str]],
    corpus: Corpus,
    numbers: NDArray[np.integer] | None = None,
) -> xr.Dataset:
    """Build a dataset with named dimensions from arrays whose first axes are chain and draw.

    The draws are numbered by `numbers`, or from 0 if that is None.
    """
    keys = variable_names(dims)
    dataset = xr.Dataset(
        {keys[name]: (["chain", "draw", *map(_text, dims[name])], x) for name, x in values.items()}
    )
    names: dict[str, Any] = {"category": corpus.categories, "word": corpus.word_names}
    names |= {"covariate": sorted(corpus.covariates)}
    names |= {f"mark_{name}": levels for name, levels in corpus.levels}
    names |= dict.fromkeys(["axis", "other_axis"], corpus.axis_names)
    names = {dim: [_text(x, "/") if isinstance(x, str) else x for x in names[dim]] for dim in names}
    names |= {"draw": numbers, "image": image_coordinate(corpus.names, bool(corpus.columns))}
    known = {
        dim: x for dim, x in names.items() if x is not None and dataset.sizes.get(dim) == len(x)
    }
    return _numbered(dataset.assign_coords(known))


def image_coordinate(names: Sequence[str], is_table: bool) -> list[Any]:
    """Name the images for ArviZ. A repeated name is numbered, and unnamed images count from 0."""
    if not is_table and list(names) == [str(number) for number in range(len(names))]:
        return list(range(len(names)))
    counts, found = Counter[str](), []
    for name in names:
        counts[name] += 1
        found.append(_text(name, "/") + f" ({counts[name]})" * (counts[name] > 1))
    return found


def variable_names(dims: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return each site's name in a DataTree, with underscores appended to avoid any clash."""
    taken = {"", ".", "chain", "draw", *(_text(x) for each in dims.values() for x in each)}
    keys: dict[str, str] = {}
    for name in sorted(dims):
        key = _text(name)
        while key in taken:
            key += "_"
        taken.add(keys.setdefault(name, key))
    return {name: keys[name] for name in dims}


def _text(name: str, slash: str = ".") -> str:
    """Make a name safe for NetCDF, and replace slashes, which a DataTree would read as a path."""
    return name.replace("/", slash).replace("\0", "\\0").encode(errors="backslashreplace").decode()


def _numbered(dataset: xr.Dataset) -> xr.Dataset:
    sizes = dataset.sizes.items()
    return dataset.assign_coords(
        {dim: np.arange(n) for dim, n in sizes if dim not in dataset.coords}
    )


def _training_fit(problem: Problem, draws: Draw, corpus: Corpus) -> np.ndarray:
    """Return each draw's mean log likelihood per feature, on a fixed subsample of the features.

    This measure of fit does not depend on how the parts are numbered.
    """
    count = max(_PROBED_ENTRIES // (problem.num_parts + corpus.num_entries), _FEWEST_PROBED)
    most = None if corpus.num_features <= count else count // len(corpus) + 1
    sample = corpus.subsample(features_per_image=most)
    appearances, marks = (
        appearances_at(sample, problem.structure.appearance),
        problem.structure.marks,
    )
    features = appearances, measurements(sample, marks), sample.image_index
    latent = {name: draws[name] for name in problem.structure.latent}
    return at_each_draw(
        _mean_log_likelihood,
        latent,
        2,
        problem,
        features,
        work=sample.num_features * problem.num_parts,
    )


def _mean_log_likelihood(problem: Problem, features: Features, draw: Draw) -> jax.Array:
    return jnp.mean(problem.mixture(draw).fast_log_likelihoods(features))
