"""Summaries of the training data that set default priors and standardise covariates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray

# A part's prior scatter is at most the first of these shares of an axis's variance, unless the
# positions are rounded, and at least the second, below which float32 would lose it.
BROADEST, _NARROWEST = 0.02, 1e-7
_NEIGHBOURS, _MOST_PROBES, _TIGHTEST_SHARE = 20, 1000, 0.02
_FEWEST_LATTICE_LINES = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summary:
    """The kind of values that a numeric mark or a covariate has, and their location and scale.

    Attributes:
        kind: "binary" if every value is 0 or 1, "positive" if all are positive, or else "real".
        mean: The mean. For a positive mark it is the mean of the logarithms.
        sd: The matching standard deviation, or 1 if the values are all the same.
    """

    kind: Literal["binary", "positive", "real"] = field(metadata={"static": True})
    mean: Any
    sd: Any

    @classmethod
    def of_covariate(cls, rows: NDArray[Any]) -> Summary:
        """Summarise each column of a covariate."""
        rows = np.asarray(rows, float) if len(rows) else np.zeros((1, *rows.shape[1:]))
        return cls("real", rows.mean(axis=0), np.where(np.ptp(rows, 0) > 0, rows.std(axis=0), 1))

    @classmethod
    def of_mark(cls, values: NDArray[np.float64]) -> Summary:
        """Summarise the values that are not missing."""
        values = values[~np.isnan(values)]
        kind: Any = "positive" if (values > 0).all() else "real"
        kind = "binary" if np.isin(values, (0, 1)).all() else kind
        moments = cls.of_covariate(np.log(values) if kind == "positive" else values)
        return cls(kind, moments.mean, moments.sd)


def spread_of(positions: NDArray[np.float64]) -> np.float64:
    """Return the root of the axes' mean variance, or 1 if the positions are all identical."""
    if len(positions) == 0 or (positions == positions[0]).all():
        return np.float64(1.0)
    return np.sqrt(positions.var(axis=0).mean())


def least_scatter(positions: NDArray[np.float64], spreads: NDArray[Any]) -> NDArray[np.float64]:
    """Choose, for each axis, the sum of squares that the prior adds to every part's own.

    It must be small beside the scatter of the tightest cluster, which it would otherwise widen.
    It must also be large enough that a part gains nothing by shrinking onto one rounded value.
    """
    tightest = np.clip(_tightest_scatter(positions / spreads) / 2, _NARROWEST, BROADEST)
    return np.maximum(tightest * spreads**2, [*map(_scatter_of_rounding, positions.T)])


def _tightest_scatter(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a low quantile of the scatter of small neighbourhoods, along each axis.

    Ties say nothing about how tight a cluster is, so they are left out.
    """
    from scipy.spatial import KDTree

    points = points[np.lexsort(points.T)]
    points = points[np.diff(points, axis=0, prepend=np.inf).any(axis=1)]
    if len(points) < 2 * _NEIGHBOURS:
        return np.full(points.shape[1], np.inf)
    probes = points[:: len(points) // _MOST_PROBES + 1]
    near = points[KDTree(points, balanced_tree=False).query(probes, _NEIGHBOURS)[1]]
    is_tied = np.mean(near == np.median(near, axis=1, keepdims=True), axis=1) >= 0.5
    scatters = np.sort(np.where(is_tied, np.inf, _NEIGHBOURS * near.var(axis=1)), axis=0)
    return scatters[int(_TIGHTEST_SHARE * len(probes))]


def _scatter_of_rounding(values: NDArray[np.float64]) -> float:
    """Return the scatter with which a part on the commonest value is no denser than its cell.

    The cell's width is the usual gap between the common values, which hold half of the points.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < _FEWEST_LATTICE_LINES or counts.max() == 1:
        return 0.0
    order = np.argsort(-counts, kind="stable")
    others = counts[order[1:]].cumsum()
    common = order[: max(2 + np.searchsorted(others, others[-1] / 2), _FEWEST_LATTICE_LINES)]
    width = np.median(np.diff(np.sort(distinct[common])))
    return float(counts.max() * width**2 / (2 * np.pi))
