"""The Bayesian bootstrap over groups (Rubin, 1981), with an allowance for few groups."""

import warnings
from collections.abc import Hashable

import numpy as np
from jaxtyping import Float
from scipy import special

from sharedparts.model import Corpus
from sharedparts.model.frames import group_keys

_FEWEST_CLUSTERS, _LEAST_SHAPE = 4, 0.05


def bootstrap_weights(
    corpus: Corpus, cluster: Hashable | None, count: int, seed: int
) -> Float[np.ndarray, "draw image"]:
    """Draw weights that sum to 1 over each category's groups. A group without points gets none.

    The groups of a cluster share a gamma variate. The variates go to the clusters in the order of
    their names, so that the order of a table's rows does not matter.
    """
    clusters = np.unique(_cluster_names(corpus, cluster), return_inverse=True)[1]
    shapes, is_used = np.ones(clusters.max() + 1), corpus.lengths > 0
    members = [is_used & (corpus.category_index == x) for x in range(corpus.num_categories)]
    for label, own in zip(corpus.categories, members, strict=True):
        sizes = np.unique(clusters[own], return_counts=True)[1]
        if 0 < len(sizes) < _FEWEST_CLUSTERS:
            warnings.warn(
                f"The category {label!r} has only {len(sizes)} independent groups, so its "
                "intervals describe those groups and not their population. That takes at least "
                f"{_FEWEST_CLUSTERS}.",
                stacklevel=4,
            )
        if len(sizes):
            shape = _gamma_shape(sizes.sum() ** 2 / (sizes**2).sum())
            shapes[clusters[own]] = np.minimum(shapes[clusters[own]], shape)
    variates = np.random.default_rng(seed).gamma(shapes, size=(count, len(shapes)))
    weights = (variates[:, clusters] + 1e-300) * is_used
    for own in members:
        weights[:, own] /= weights[:, own].sum(axis=1, keepdims=True)
    return weights


def _gamma_shape(count: float) -> float:
    """Return the shape at which a 90% interval of a mean is about as wide as Student's.

    With Dirichlet(a, …, a) weights, the mean of n values with the sample variance s² has the
    variance s² (n − 1) / n / (n a + 1). Rubin's a = 1 is the limit for many values.
    """
    widening = special.stdtrit(max(count - 1, 1), 0.95) / special.ndtri(0.95)
    return max(((count - 1) / widening**2 - 1) / count, _LEAST_SHAPE)


def _cluster_names(corpus: Corpus, cluster: Hashable | None) -> list[str]:
    """Name each group's cluster. A photo and its reflection have one name, and so one cluster."""
    columns = corpus.columns
    group = columns.group if columns else ()
    others = [name for name in group if columns and name != columns.label]
    if cluster is not None and cluster not in others:
        raise ValueError(
            f"cluster must be one of the columns that name the groups, {others}, not "
            f"{cluster!r}. Name the groups by several columns, as in image=['subject', 'visit']."
        )
    if cluster is None and len(others) == 1:
        cluster = others[0]
    if cluster is None or columns is None:
        return list(corpus.names)
    return [key[group.index(cluster)] for key in group_keys(corpus.names, columns)]
