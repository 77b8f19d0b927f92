"""The uncertainty of a difference in held-out log likelihood between two estimators.

It has two sources, which are the sample of test images and the variation between runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

Folds = Sequence[Float[np.ndarray, "run image"]]


class Gap(NamedTuple):
    """A difference in nats per feature, with its standard error and 95% interval.

    The interval is NaN if either estimator has a single run, or if there is only one image.
    """

    difference: float
    difference_se: float
    difference_low: float
    difference_high: float


def gap_between(first: Folds, second: Folds, lengths: Int[np.ndarray, " image"], rows: int) -> Gap:
    """Return the difference with a 95% t interval, using Satterthwaite's degrees of freedom.

    `second` was selected as the best of `rows` estimators, so the level has a Bonferroni correction
    for all pairs of them.
    """
    totals = np.concatenate([a.mean(0) - b.mean(0) for a, b in zip(first, second, strict=True)])
    mean, error = per_feature(totals, lengths)
    sources = [(error**2, len(totals) - 1)]
    for runs in (*first, *second):
        count, means = len(runs), runs.sum(axis=1) / lengths.sum()
        sources.append((means.var(ddof=1) / count if count > 1 else np.nan, count - 1))
    variances, dofs = np.transpose(sources)
    if not (variance := variances.sum()) > 0:
        return Gap(mean, variance, mean - variance, mean + variance)
    dof = variance**2 / np.sum(variances**2 / dofs)
    reach = stats.t(dof).isf(0.05 / (rows * (rows - 1))) * np.sqrt(variance)
    return Gap(mean, np.sqrt(variance), mean - reach, mean + reach)


def per_feature(totals: np.ndarray, lengths: np.ndarray) -> tuple[float, float]:
    """The mean per feature, and its standard error with images as the independent units."""
    mean, count = totals.sum() / lengths.sum(), len(totals)
    squares = ((totals - mean * lengths) ** 2).sum()
    error = np.sqrt(squares * count / (count - 1)) / lengths.sum() if count > 1 else np.nan
    return float(mean), float(error)
