"""Reducing descriptors to the short vectors that `descriptor_parts` and `scene_parts` observe.

`scene_parts` uses principal components. `descriptor_parts` uses a projection that separates the
variation between photos from the variation within them.

Photos differ from each other mostly in which object they show, and the patches of one photo differ
in which part of the object they show. The first half of a vector is therefore a patch's difference
from its photo's mean, with the main directions of variation between photos removed. The second half
is the patch's projection on the directions of variation between photos.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sharedparts.features.arrays import Descriptors
from sharedparts.features.quantisation import check_length

_HALF_LENGTH, _MOST_REMOVED = 48, 24
_SECOND_HALF = 0.4  # The norm of the second half. With a larger one, categories stop sharing parts.


def learn_projection(photos: Iterable[Descriptors]) -> NDArray[np.float64]:
    """Return a matrix whose rows are the mean descriptor and then the axes of the two halves."""
    centres, within, count = [], np.zeros(()), 0
    for descriptors in photos:
        centres.append(descriptors.mean(axis=0, dtype=float))
        gaps = descriptors - centres[-1]
        within, count = within + gaps.T @ gaps, count + len(gaps)
    mean, within = np.mean(centres, axis=0), within / count
    between = (centres - mean).T @ (centres - mean) / len(centres)

    num_removed = min(_MOST_REMOVED, len(centres) // 2, len(mean) // 2)
    length = min(_HALF_LENGTH, len(mean) - num_removed)
    # A few photos span only a few directions, so within-photo directions supply the rest.
    of_photos = _principal_axes(between + 1e-3 * within)[:length]
    removed = _principal_axes(between)[:num_removed]
    rest = np.eye(len(mean)) - removed.T @ removed
    of_parts = _principal_axes(rest @ within @ rest)[:length]
    variances = np.einsum("ki,ij,kj->k", of_photos, between + within, of_photos)
    scales = np.sqrt(np.maximum(variances, 1e-6 * variances.max() + 1e-30))
    return np.vstack([mean, of_parts, of_photos / scales[:, None]])


def projected(descriptors: Descriptors, projection: Descriptors) -> Descriptors:
    """Project the descriptors of one photo."""
    check_length(descriptors, projection)
    if len(descriptors) == 0:
        return np.empty((0, len(projection) - 1), np.float32)
    of_parts, of_photos = np.split(projection[1:], 2)
    first = _unit((descriptors - descriptors.mean(axis=0)) @ of_parts.T)
    return np.hstack([first, _SECOND_HALF * _unit((descriptors - projection[0]) @ of_photos.T)])


def learn_components(photos: Iterable[Descriptors]) -> NDArray[np.float64]:
    """Return a matrix whose rows are the mean descriptor and then the leading principal axes."""
    total, squares, count = np.zeros(()), np.zeros(()), 0
    for descriptors in (each.astype(float) for each in photos):
        total, count = total + descriptors.sum(axis=0), count + len(descriptors)
        squares = squares + descriptors.T @ descriptors
    cov = squares / count - np.outer(total, total) / count**2
    return np.vstack([total / count, _principal_axes(cov)[: 2 * _HALF_LENGTH]])


def components(descriptors: Descriptors, axes: Descriptors) -> Descriptors:
    """Return principal components scaled to unit length, independently for each descriptor."""
    check_length(descriptors, axes)
    return _unit((descriptors.reshape(-1, axes.shape[1]) - axes[0]) @ axes[1:].T)


def _principal_axes(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the axes as rows, by decreasing variance, with signs that are stable to rounding."""
    axes = np.linalg.eigh(covariance).eigenvectors.T[::-1]
    return axes * np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]


def _unit(rows: Descriptors) -> Descriptors:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-20)
