"""The vocabulary of visual words, which turns photos into a corpus."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharedparts.features import extraction, quantisation
from sharedparts.features.arrays import Descriptors, Pixels, Points, check_settings
from sharedparts.features.descriptors import kinds
from sharedparts.features.listing import PhotoData, PhotoList, photo_list
from sharedparts.model import Corpus


class Vocabulary:
    """Visual words learned by k-means from the descriptors of training photos.

    `data` is a folder with one subfolder a category, a CSV of paths and labels, or, without
    labels, a flat folder or a list of paths. Fitted vocabularies are equal if their centres and
    feature settings are.

    Args:
        num_words: The number F of words.
        features: "dense-sift", "keypoint-sift", "affine-sift", "dinov2", or a `FeatureType`.
        random_state: The seed. None takes a fresh one.
        strict: Whether an unusable photo is an error, rather than skipped with a warning.
        progress: Whether to show progress bars on standard error.

    Attributes:
        centres_: The descriptor at the centre of each word, words × descriptor length.
        features_: The feature type that the centres belong to.
    """

    def __init__(
        self,
        num_words: int = 600,
        features: str | kinds.FeatureType = "dense-sift",
        *,
        random_state: int | None = 0,
        strict: bool = False,
        progress: bool = True,
    ) -> None:
        self.num_words = num_words
        self.features = features
        self.random_state = random_state
        self.strict = strict
        self.progress = progress

    def fit(self, data: PhotoData) -> Vocabulary:
        """Learn the words from a random sample of the photos' descriptors."""
        self._fit(data)
        return self

    def transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """The photos as a corpus. With `mirror`, each is followed by its left-right reflection."""
        task = partial(_photo_words, self._fitted_features(), self.centres_, mirror)
        photos = photo_list(data, strict=self.strict)
        images = [
            (index, size, *view)
            for index, (size, views) in self._for_each(task, photos, "Describing photos")
            for view in views
        ]
        indices, sizes, words, positions = zip(*images, strict=True)
        kept = _chosen(photos, indices)
        corpus = Corpus.from_arrays(
            words,
            positions,
            kept.labels,
            len(self.centres_),
            names=kept.paths,
            image_sizes=sizes,
            vocabulary=copy.copy(self),  # Refitting this one must not change the corpus.
        )
        relative = not all(map(os.path.isabs, kept.paths))
        return dataclasses.replace(corpus, folder=os.getcwd() if relative else "")

    def fit_transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """`fit` and then `transform`, with one warning about skipped photos instead of two."""
        return self.transform(self._fit(data), mirror=mirror)

    def resize_factor(self, width: float, height: float) -> float:
        """The factor by which the sides of such a photo are scaled before it is described."""
        return extraction.resize_factor(self._fitted_features(), width, height)

    def words_in(self, image: Pixels) -> tuple[NDArray[np.int32], Points]:
        """The words of an RGB or grey array, not resized, and their points (x, y) in its pixels."""
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
            raise ValueError(
                f"Expected a uint8 RGB or grey image, not {image.dtype} {image.shape}."
            )
        if image.size == 0:
            return np.empty(0, np.int32), np.empty((0, 2))
        return quantisation.words_by_tile(image, self._fitted_features(), self.centres_)

    def settings(self) -> dict[str, Any]:
        """All that `restore` needs besides `centres_`, in JSON's types."""
        return {
            "features": kinds.to_settings(self._fitted_features()),
            "random_state": None if self.random_state is None else int(self.random_state),
        }

    @classmethod
    def restore(
        cls,
        settings: dict[str, Any],
        centres: ArrayLike,
        features: str | kinds.FeatureType | None = None,
    ) -> Vocabulary:
        """A fitted vocabulary again. A user's own `features` are needed only to describe photos."""
        centres = np.asarray(centres)
        restored = kinds.from_settings(settings["features"], features)
        vocabulary = cls(len(centres), restored, random_state=settings["random_state"])
        vocabulary._set_words(restored, centres)
        return vocabulary

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Vocabulary) and self._is_fitted and other._is_fitted):
            return self is other
        same_features = kinds.identity(self.features_) == kinds.identity(other.features_)
        return same_features and np.array_equal(self.centres_, other.centres_)

    def __hash__(self) -> int:
        # JAX hashes a corpus's vocabulary at every call, and one centre tells them apart.
        return hash(tuple(self.centres_[0].tolist())) if self._is_fitted else id(self)

    def __repr__(self) -> str:
        return f"Vocabulary(num_words={self.num_words}, features={self.features!r})"

    @property
    def _is_fitted(self) -> bool:
        return hasattr(self, "centres_")

    def _fitted_features(self) -> kinds.Describer:
        if not self._is_fitted:
            raise ValueError("This vocabulary has no words yet. Call fit on training photos first.")
        return self.features_

    def _set_words(self, features: kinds.Describer, centres: ArrayLike) -> None:
        self.features_ = features
        self.centres_ = np.array(centres, np.float32, order="C")
        self.centres_.flags.writeable = False  # Corpora share this array.

    def _fit(self, data: PhotoData) -> PhotoList:
        """Learn the words, and return the photos that could be used."""
        check_settings(1, whole=True, num_words=self.num_words)
        if self.random_state is not None:
            check_settings(0, whole=True, random_state=self.random_state)
        seed = int(np.random.default_rng(self.random_state).integers(2**32))
        features = kinds.feature_type(self.features)
        photos = photo_list(data, strict=self.strict)
        usable = []

        def batches() -> Iterator[Descriptors]:
            task = partial(extraction.describe_photo, features=features)
            for index, (_, [(_, descriptors)]) in self._for_each(task, photos, "Learning words"):
                usable.append(index)
                yield descriptors

        sample = quantisation.sample_descriptors(batches(), max(60_000, 30 * self.num_words), seed)
        self._set_words(features, quantisation.learn_centres(sample, self.num_words, seed))
        return _chosen(photos, usable)

    def _for_each(
        self, task: Callable[[str], extraction.Result], photos: PhotoList, title: str
    ) -> Iterator[tuple[int, extraction.Result]]:
        progress = title if self.progress else None
        return extraction.for_each_photo(task, photos, strict=self.strict, progress=progress)


def _photo_words(
    features: kinds.Describer, centres: Descriptors, mirror: bool, path: str
) -> tuple[tuple[int, int], list[tuple[NDArray[np.int32], Points]]]:
    size, views = extraction.describe_photo(path, features, mirror)
    return size, [(quantisation.nearest_words(found, centres), places) for places, found in views]


def _chosen(photos: PhotoList, indices: Sequence[int]) -> PhotoList:
    labels = None if photos.labels is None else [photos.labels[index] for index in indices]
    return PhotoList([photos.paths[index] for index in indices], labels)
