"""R-hat and effective sample size of every variable, and of a few summaries of the whole model."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from sharedparts.inference.posterior.datatree import sites_in, variable_names
from sharedparts.inference.posterior.overview import category_summaries
from sharedparts.model.structure import Structure

_FITS = "log_joint", "lp", "feature_log_likelihood"
_PARTS, _PLATES = {"part", "component"}, {"part", "component", "clutter", "category", "image"}
# The number of a site's entries that each of three cheap screening statistics selects.
_MOST_EXAMINED = 40

Columns = Float[np.ndarray, "chain draw entry"]


class Mixing(NamedTuple):
    """The worst convergence statistics among the entries of one site or summary.

    Attributes:
        name: The name of the site or summary.
        of_parts: Whether it depends on how the parts are numbered.
        in_plate: Whether it has one entry per part, category or image.
        is_site: Whether it is a site of the model or a variable that the user added, rather than a
            summary.
        stuck: Whether it is not finite, or is constant in some chain although it should vary.
        r_hat: The largest R-hat.
        ess_bulk: The smallest bulk effective sample size.
        ess_tail: The smallest tail effective sample size.
    """

    name: str
    of_parts: bool
    in_plate: bool
    is_site: bool
    stuck: bool
    r_hat: float = np.nan
    ess_bulk: float = np.nan
    ess_tail: float = np.nan


def mixing_of(tree: xr.DataTree, structure: Structure) -> list[Mixing]:
    """Compute the convergence statistics of every site and summary.

    Parts that have too few features to be matched between chains are left out.
    """
    found = []
    for name, dims, values in _quantities(tree, structure):
        columns = _columns(values, dims, tree, structure, name)
        stuck = not np.isfinite(columns).all() and (name in structure.latent or name in _FITS)
        if _must_move(name, values, structure):
            stuck |= bool((np.ptp(values, axis=1) == 0).reshape(len(values), -1).all(axis=1).any())
        kinds = bool(_PARTS & {*dims}), bool(_PLATES & {*dims})
        is_site = name in structure.sites or name in tree["posterior"].data_vars
        found.append(Mixing(name, *kinds, is_site, stuck, *_figures(columns)))
    return found


def _quantities(
    tree: xr.DataTree, structure: Structure
) -> Iterator[tuple[str, tuple[str, ...], np.ndarray]]:
    stats = tree["sample_stats"].to_dataset().sel(draw=tree["posterior"]["draw"])
    yield from ((name, (), stats[name].values) for name in _FITS if name in stats)
    for name, values in sites_in(tree, structure).items():
        yield name, structure.dims[name], _clutter_sorted(values, structure.dims[name], structure)
    sites = variable_names(structure.dims).values()
    for key, added in tree["posterior"].data_vars.items():
        if key not in sites and {"chain", "draw"} <= {*added.dims} and added.dtype.kind in "biuf":
            added = added.transpose("chain", "draw", ...)
            yield str(key), tuple(map(str, added.dims[2:])), added.values.astype(float)
    for name, values in category_summaries(tree, structure).items():
        yield (
            f"each category's {name.replace('word_', '').replace('_', ' ')}",
            ("category",),
            values,
        )


def _clutter_sorted(values: np.ndarray, dims: tuple[str, ...], structure: Structure) -> np.ndarray:
    """Sort the entries of clutter components, which are not relabelled, to make them comparable."""
    values, span = values.copy() if any(structure.clutter) else values, structure.part_span
    for axis, dim in enumerate(dims, start=2):
        pieces = {
            "clutter": [slice(None)],
            "component": [slice(span.start), slice(span.stop, None)],
        }
        for piece in pieces.get(dim, ()):
            np.moveaxis(values, axis, -1)[..., piece].sort()
    return values


def _must_move(name: str, values: np.ndarray, structure: Structure) -> bool:
    """Whether a working sampler must change this site.

    Sites that fixing the origin can pin are exempt, and so is the weight of a single component.
    """
    continuous = name in structure.sites and structure.sites[name].kind == "continuous"
    lone_weight = values.shape[2:][-1:] == (1,) and np.all(values == 1)
    return continuous and not lone_weight and name not in (structure.origin or ())


def _columns(
    values: np.ndarray, dims: tuple[str, ...], tree: xr.DataTree, structure: Structure, name: str
) -> Columns:
    is_site = name in structure.sites
    array = xr.DataArray(values, dims=["chain", "draw", *dims])
    # Summarise each distribution over words by its sum of squares, because rare words would add
    # thousands of entries of no interest.
    if "word" in dims and is_site:
        array = (array * array).sum("word", skipna=False, dtype=float)
    # Each image's weights are a few counts and noise, and thousands of them would fail by chance.
    if "image" in dims and _PARTS & {*dims} and is_site:
        array = array.mean("image", skipna=False, dtype=float)
    kept = xr.DataArray(True)
    if "alignment" in tree.children and (axes := sorted(_PARTS & {*dims})):
        minor = tree["alignment"].to_dataset()["minor"].drop_vars(["part"], errors="ignore")
        if axes == ["component"]:
            minor = minor.pad(part=structure.clutter, constant_values=False).rename(part=axes[0])
        kept = ~minor if minor.sizes.items() <= array.sizes.items() else kept
    chosen = kept.broadcast_like(array[0, 0]).transpose(*array.dims[2:]).values.ravel()
    return array.values.reshape(*values.shape[:2], -1)[..., chosen].astype(float)


def _figures(columns: Columns) -> tuple[float, ...]:
    """Return the worst R-hat, bulk ESS and tail ESS, ignoring numerically constant entries."""
    from arviz_stats.base import array_stats  # Slow to import, and predictions do without it.

    columns = columns[..., np.isfinite(columns).all(axis=(0, 1))]
    columns = columns[..., np.ptp(columns, axis=(0, 1)) > 3e-7 * np.abs(columns).max(axis=(0, 1))]
    if not columns.size:
        return ()
    if len(columns) == 1:  # R-hat compares chains, so let the halves stand in for two.
        columns = columns[0, columns.shape[1] % 2 :].reshape(2, -1, columns.shape[-1])
    columns, axes = _most_suspect(columns), {"chain_axis": 0, "draw_axis": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A chain may have no variance.
        r_hat = np.nan_to_num(array_stats.rhat(columns, **axes), nan=1, posinf=np.inf)
        bulk = array_stats.ess(columns, method="bulk", **axes)
        tail = array_stats.ess(columns, method="tail", prob=(0.05, 0.95), **axes)
    return float(r_hat.max()), float(np.fmin.reduce(bulk)), float(np.fmin.reduce(tail))


def _most_suspect(columns: Columns) -> Columns:
    """Select the entries likeliest to mix badly, so that a large site is cheap to check.

    These are the entries whose half-chains differ most, and those that take the shortest steps.
    """
    if columns.shape[-1] <= 3 * _MOST_EXAMINED:
        return columns
    scaled = (columns - columns.mean(axis=(0, 1))) / columns.std(axis=(0, 1))
    halves = np.array_split(np.stack([scaled, np.abs(scaled)]), 2, axis=2)
    gaps = np.concatenate([half.mean(axis=2) for half in halves], axis=1).var(axis=1)
    steps = (np.diff(scaled, axis=1) ** 2).mean(axis=(0, 1))
    return columns[..., np.unique(np.argsort([*-gaps, steps])[:, :_MOST_EXAMINED])]
