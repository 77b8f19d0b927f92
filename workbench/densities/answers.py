"""The arrays that `SharedParts.share` and `SharedParts.density` return."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from sharedparts.densities.population import Region, population_of
from sharedparts.model import Corpus
from sharedparts.runs.results import Results

# Between these p-values for the gap, a share passes from the counted points to the fitted density.
_MISFIT_P_VALUES, _FEW_POINTS = (0.02, 0.2), 5


def share_of(
    results: Results, region: Region | Mapping[Any, Region], word: Any, cluster: Hashable | None
) -> xr.DataArray:
    regions = list(region.values()) if isinstance(region, Mapping) else [region]
    if not regions or not all(map(callable, regions)):
        raise ValueError(
            "region must be a function of the positions, such as lambda x: x[:, 0] > 50, or a "
            "dict of such functions."
        )
    population = population_of(results, word, cluster)
    fitted, counted = population.integrals(regions), population.counted(regions)
    shares = fitted + _misfit(results.task.corpus, fitted, counted) * (counted - fitted)
    if isinstance(region, Mapping):
        return population.labelled(shares, "share", region=list(region))
    return population.labelled(shares[..., 0], "share")


def _misfit(corpus: Corpus, fitted: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return how far each region's share should follow the counted points, from 0 to 1.

    A few parts can miss a sharp peak or an edge by several standard errors, and the interval would
    then miss the true share. The bootstrap of the counts has no such bias. One weight serves all
    categories, so that a contrast compares like with like.
    """
    sizes = np.bincount(corpus.category_index, corpus.lengths, corpus.num_categories)[:, None]
    gaps, mean = counted - fitted, np.clip(fitted.mean(axis=0), 0, 1)
    # The bootstrap sees no variation in a region that is empty by chance.
    rarest = np.minimum(mean * (1 - mean) * sizes, _FEW_POINTS) / np.maximum(sizes, 1) ** 2
    scores = np.abs(gaps.mean(axis=0)) / np.sqrt(gaps.var(axis=0) + rarest + 1e-12)
    p_values = 2 * len(sizes) * special.ndtr(-np.nanmax(scores, axis=0))
    return np.interp(p_values, _MISFIT_P_VALUES, [1, 0])


def density_at(
    results: Results, positions: Any, word: Any, cluster: Hashable | None
) -> xr.DataArray:
    corpus = results.task.corpus
    if isinstance(positions, pd.DataFrame):
        named = positions.rename(columns=str)
        if missing := [name for name in corpus.axis_names if str(name) not in named]:
            raise ValueError(f"The positions lack the column {missing[0]!r}.")
        positions = named[[*map(str, corpus.axis_names)]]
    points = np.asarray(positions, float)
    points = points.reshape(-1, 1) if points.ndim < 2 and corpus.num_axes == 1 else points
    points = np.atleast_2d(points)
    if points.shape[1:] != (corpus.num_axes,) or not len(points) or not np.isfinite(points).all():
        raise ValueError(
            f"positions must be finite numbers with one row per point, and the columns "
            f"{corpus.axis_names}. These have the shape {points.shape}."
        )
    population = population_of(results, word, cluster)
    found = population.densities(points)[:, :, 0]
    return population.labelled(found, "density", point=range(len(points)))
