"""The vocabulary of visual words, which turns photos into a corpus."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import joblib
import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import threadpool_limits

from sharedparts.features import extraction, projection, quantisation
from sharedparts.features.annotations.annotated import annotated_photos
from sharedparts.features.arrays import Described, Descriptors, Pixels, Points, check_settings
from sharedparts.features.descriptors import kinds
from sharedparts.features.descriptors.dinov2 import Dinov2
from sharedparts.features.listing import PhotoData, PhotoList, photo_list
from sharedparts.model import Corpus

_MOST_KEPT_BYTES = 2**29  # Of descriptors. With more, `fit_transform` describes the photos twice.

Size = tuple[int, int]
Coded = tuple[Size, list[tuple[NDArray[Any], Points]]]  # Each view's words or vectors, and places.


class Vocabulary:
    """Visual words learned by k-means from the descriptors of training photos.

    `data` is a folder with one subfolder a category, a table of paths and labels, annotations, or,
    without labels, a flat folder or a list of paths, arrays and Pillow images. Fitted vocabularies
    are equal if their centres and feature settings are.

    Args:
        num_words: The number F of words.
        features: "dense-sift", "keypoint-sift", "affine-sift", "colour", "dinov2", or a
            `FeatureType`. None takes dense SIFT for words, and DINOv2 for descriptors.
        random_state: The seed. None takes a fresh one.
        strict: Whether an unusable photo is an error, rather than skipped with a warning.
        progress: Whether to show progress bars on standard error.
        descriptors: Whether corpora get short continuous descriptors in place of words, as
            `descriptor_parts` needs. "dinov2" then means its patch tokens alone. "pca" gives
            plain principal components, as `scene_parts` takes.

    Attributes:
        centres_: The descriptor at the centre of each word, words × descriptor length. With
            `descriptors`, the mean descriptor and the axes that they are projected on.
        features_: The feature type that the centres belong to.
    """

    def __init__(
        self,
        num_words: int = 600,
        features: str | kinds.FeatureType | None = None,
        *,
        random_state: int | None = 0,
        strict: bool = False,
        progress: bool = True,
        descriptors: bool | Literal["pca"] = False,
    ) -> None:
        self.num_words = num_words
        self.features = features
        self.random_state = random_state
        self.strict = strict
        self.progress = progress
        self.descriptors = descriptors

    def fit(self, data: PhotoData) -> Vocabulary:
        """Learn the words from a random sample of the photos' descriptors."""
        self._fit(data, mirror=False, room=0)
        return self

    def transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """The photos as a corpus. With `mirror`, each is followed by its left-right reflection."""
        task = partial(_coded_photo, self._fitted_features(), self._coder(), mirror)
        photos = self._listed(data)
        return self._corpus_of(photos, self._for_each(task, photos, "Describing photos"))

    def fit_transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """`fit` and then `transform`, with one pass over the photos if their descriptors fit."""
        photos, kept = self._fit(data, mirror, _MOST_KEPT_BYTES)
        if len(kept) < len(photos):
            return self.transform(photos, mirror=mirror)
        with threadpool_limits(1, "blas"):  # As in `transform`, so that the words are the same.
            coded = joblib.Parallel(-1, require="sharedmem")(
                joblib.delayed(_coded)(self._coder(), *each) for each in kept
            )
        return self._corpus_of(photos, enumerate(coded))

    def resize_factor(self, width: float, height: float) -> float:
        """The factor by which the sides of such a photo are scaled before it is described."""
        return extraction.resize_factor(self._fitted_features(), width, height)

    def words_in(self, image: Pixels) -> tuple[NDArray[np.int32], Points]:
        """The words of an RGB or grey array, not resized, and their points (x, y) in its pixels."""
        image = np.asarray(image)
        if self.descriptors:
            raise ValueError("This vocabulary gives descriptors, and has no words.")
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
        } | ({"descriptors": self.descriptors} if self.descriptors else {})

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
        vocabulary.descriptors = settings.get("descriptors", False)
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
        kind = (
            f"descriptors={self.descriptors!r}"
            if self.descriptors
            else f"num_words={self.num_words}"
        )
        return f"Vocabulary({kind}, features={self.features!r})"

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

    def _fit(
        self, data: PhotoData, mirror: bool, room: int
    ) -> tuple[PhotoList, list[tuple[Size, list[Described]]]]:
        """The photos that could be used, and their descriptions if these take at most `room`."""
        check_settings(1, whole=True, num_words=self.num_words)
        if self.random_state is not None:
            check_settings(0, whole=True, random_state=self.random_state)
        seed = int(np.random.default_rng(self.random_state).integers(2**32))
        features = kinds.feature_type("dense-sift" if self.features is None else self.features)
        if self.descriptors and self.features in (None, "dinov2"):
            features = Dinov2(context=0)
        photos = self._listed(data)
        usable, kept = [], []

        def batches(room: int) -> Iterator[Descriptors]:
            task = partial(extraction.describe_photo, features=features, mirror=mirror)
            for index, (size, views) in self._for_each(task, photos, "Describing photos"):
                usable.append(index)
                kept.append((size, views))
                if (room := room - sum(found.nbytes for _, found in views)) < 0:
                    kept.clear()
                yield views[0][1]

        if self.descriptors == "pca":
            self._set_words(features, projection.learn_components(batches(room)))
        elif self.descriptors:
            self._set_words(features, projection.learn_projection(batches(room)))
        else:
            size = max(60_000, 30 * self.num_words)
            sample = quantisation.sample_descriptors(batches(room), size, seed)
            self._set_words(features, quantisation.learn_centres(sample, self.num_words, seed))
        return _chosen(photos, usable), kept

    def _listed(self, data: PhotoData) -> PhotoList:
        return annotated_photos(data, strict=self.strict) or photo_list(data, strict=self.strict)

    def _coder(self) -> Callable[[Descriptors], NDArray[Any]]:
        """From one photo's descriptors to what its corpus holds."""
        if self.descriptors == "pca":
            return partial(projection.components, axes=self.centres_)
        if self.descriptors:
            return partial(projection.projected, projection=self.centres_)
        return partial(quantisation.nearest_words, centres=self.centres_)

    def _corpus_of(self, photos: PhotoList, coded: Iterable[tuple[int, Coded]]) -> Corpus:
        images = [(index, size, *view) for index, (size, views) in coded for view in views]
        indices, sizes, seen, positions = zip(*images, strict=True)
        kept = _chosen(photos, indices)
        corpus = Corpus.from_arrays(
            None if self.descriptors else seen,
            positions,
            kept.labels,
            len(self.centres_),
            names=kept.paths,
            image_sizes=sizes,
            vocabulary=copy.copy(self),  # Refitting this one must not change the corpus.
            descriptors=seen if self.descriptors else None,
        )
        relative = not all(map(os.path.isabs, kept.paths))
        return dataclasses.replace(corpus, folder=os.getcwd() if relative else "")

    def _for_each(
        self, task: Callable[[str], extraction.Result], photos: PhotoList, title: str
    ) -> Iterator[tuple[int, extraction.Result]]:
        progress = title if self.progress else None
        return extraction.for_each_photo(task, photos, strict=self.strict, progress=progress)


def _coded_photo(
    features: kinds.Describer, code: Callable[[Descriptors], NDArray[Any]], mirror: bool, path: str
) -> Coded:
    return _coded(code, *extraction.describe_photo(path, features, mirror))


def _coded(
    code: Callable[[Descriptors], NDArray[Any]], size: Size, views: list[Described]
) -> Coded:
    return size, [(code(found), places) for places, found in views]


def _chosen(photos: PhotoList, indices: Sequence[int]) -> PhotoList:
    labels = None if photos.labels is None else [photos.labels[index] for index in indices]
    return PhotoList([photos.paths[index] for index in indices], labels)
