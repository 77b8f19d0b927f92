"""Vector quantisation, which learns words by k-means and maps descriptors to the nearest one."""

import zlib
from collections.abc import Iterable
from itertools import product

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from sharedparts.features.arrays import Descriptors, Pixels, Points, Tiling
from sharedparts.features.descriptors.kinds import FeatureType

_Keyed = tuple[NDArray[np.float64], Descriptors]


def sample_descriptors(batches: Iterable[Descriptors], size: int, seed: int) -> Descriptors:
    """A uniform sample of at most `size` rows from a stream, holding at most about twice that.

    Each row gets a random key, and the smallest keys win. Keys are seeded by a batch's content,
    so the order and names of photos, and any that were skipped, do not change the sample.
    """

    def smallest(held: list[_Keyed]) -> _Keyed:
        keys, rows = (np.concatenate(column) for column in zip(*held, strict=True))
        winners = np.argsort(keys)[:size]
        return keys[winners], rows[winners]

    held, count, cutoff = [], 0, 1.0
    for batch in batches:
        keys = np.random.default_rng([seed, zlib.crc32(batch.tobytes())]).random(len(batch))
        held.append((keys[keys < cutoff], batch[keys < cutoff]))
        count += len(held[-1][0])
        if count > 1.25 * size:
            held, count = [smallest(held)], size
            cutoff = held[0][0][-1]
    return smallest(held)[1]


def learn_centres(sample: Descriptors, num_words: int, seed: int) -> Descriptors:
    from sklearn.cluster import MiniBatchKMeans  # Slow to import, and only fitting needs it.

    if len(sample) < num_words:
        raise ValueError(
            f"The photos have {len(sample)} features, too few to learn {num_words} words. "
            "Ask for fewer words, or add photos."
        )
    # For thousands of words, k-means++ and many passes would take minutes.
    effort = {"max_iter": 15} if num_words <= 2000 else {"max_iter": 3, "init": "random"}
    kmeans = MiniBatchKMeans(
        num_words, batch_size=4096, n_init=1, compute_labels=False, random_state=seed, **effort
    )
    with threadpool_limits(1):  # Sums split over threads would depend on the number of cores.
        return kmeans.fit(sample).cluster_centers_


def check_length(descriptors: Descriptors, centres: Descriptors) -> None:
    if len(descriptors) and descriptors.shape[1] != centres.shape[1]:
        raise ValueError(
            f"These features have descriptors of length {descriptors.shape[1]}, but the "
            f"vocabulary has {centres.shape[1]} entries per descriptor. Use the feature type that "
            "it was made with."
        )


def nearest_words(descriptors: Descriptors, centres: Descriptors) -> NDArray[np.int32]:
    words = np.empty(len(descriptors), np.int32)
    check_length(descriptors, centres)
    half_norms = 0.5 * (centres**2).sum(axis=1)
    for start in range(0, len(words), 1024):
        closeness = descriptors[start : start + 1024] @ centres.T
        closeness -= half_norms
        words[start : start + 1024] = closeness.argmax(axis=1)
    return words


def words_by_tile(
    image: Pixels, features: FeatureType, centres: Descriptors
) -> tuple[NDArray[np.int32], Points]:
    """The words and points of an image of any size, holding one tile's descriptors at a time."""
    core, margin = getattr(features, "tiling", Tiling())
    words, points = [], []
    for top, left in product(*(range(0, side, core) for side in image.shape[:2])):
        x, y = max(left - margin, 0), max(top - margin, 0)
        tile = image[y : top + core + margin, x : left + core + margin]
        found, descriptors = features(np.ascontiguousarray(tile))
        found = found + np.array([x, y])
        own = ((found + 0.5) // core == (left // core, top // core)).all(axis=1)
        words.append(nearest_words(descriptors[own], centres))
        points.append(found[own])
    return np.concatenate(words), np.concatenate(points)
