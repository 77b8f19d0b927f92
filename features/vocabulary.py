"""The vocabulary of visual words, which turns photos into a corpus."""

from __future__ import annotations

import copy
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
from sharedparts.features.arrays import Described, Descriptors, Pixels, Points
from sharedparts.features.descriptors import kinds
from sharedparts.features.descriptors.dinov2 import Dinov2
from sharedparts.features.listing import PhotoData, PhotoList, photo_list
from sharedparts.model import Corpus
from sharedparts.model.corpus import with_provenance
from sharedparts.model.validation import check_settings

_MOST_KEPT_BYTES = 2**29  # Of descriptors. With more, `fit_transform` describes the photos twice.

Size = tuple[int, int]
# The photo's size, and the words (or descriptors) and positions of it and of any reflection.
Coded = tuple[Size, list[tuple[NDArray[Any], Points]]]


class Vocabulary:
    """A vocabulary of visual words, which turns photos into a corpus.

    The words are the centres of k-means clusters of the training photos' descriptors. Each feature
    of a photo is then represented by its nearest word.

    The methods take `data` as a folder with one subfolder per category, a table of paths and
    labels, or annotations. Unlabelled data may be a flat folder, or a list of paths, arrays and
    Pillow images. Two fitted vocabularies are equal if their centres and feature settings are
    equal.

    Args:
        num_words: The number F of words.
        features: "dense-sift", "keypoint-sift", "affine-sift", "colour", "dinov2", or a
            `FeatureType`. None takes dense SIFT for words, and DINOv2 for descriptors.
        random_state: The random seed. None takes a fresh one.
        strict: Whether an unusable photo raises an error, rather than being skipped with a warning.
        progress: Whether to show progress bars on standard error.
        descriptors: Whether a corpus holds short continuous descriptors instead of words, as
            `descriptor_parts` needs. "dinov2" then uses the patch tokens without the class token.
            The value "pca" gives plain principal components, which `scene_parts` uses.

    Attributes:
        centres_: The descriptor at the centre of each word, word × descriptor length. With
            `descriptors`, the rows are the mean descriptor followed by the projection axes.
        features_: The feature type from which the centres were learned.

    Example::

        vocabulary = Vocabulary(num_words=600)
        train = vocabulary.fit_transform("photos/train")
        test = vocabulary.transform("photos/test")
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
        """Learn the words from a random sample of the photos' descriptors.

        Args:
            data: The training photos.

        Returns:
            This vocabulary, fitted.
        """
        self._fit(data, mirror=False, room=0)
        return self

    def transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """Extract the features of photos, and express them in this vocabulary.

        Args:
            data: The photos, with or without labels.
            mirror: Whether each photo is followed by its left-right reflection.

        Returns:
            A corpus of the photos that could be used.
        """
        task = partial(_coded_photo, self._fitted_features(), self._coder(), mirror)
        photos = self._listed(data)
        return self._corpus_of(photos, self._for_each(task, photos, "Describing photos"))

    def fit_transform(self, data: PhotoData, *, mirror: bool = False) -> Corpus:
        """Learn the words and return the photos as a corpus.

        This equals `fit` followed by `transform`, but reads the photos only once if their
        descriptors take at most 512 MiB.

        Args:
            data: The training photos.
            mirror: Whether each photo is followed by its left-right reflection.

        Returns:
            A corpus of the photos that could be used.
        """
        photos, kept = self._fit(data, mirror, _MOST_KEPT_BYTES)
        if len(kept) < len(photos):
            return self.transform(photos, mirror=mirror)
        with threadpool_limits(1, "blas"):  # As in `transform`, so that the words are the same.
            coded = joblib.Parallel(-1, require="sharedmem")(
                joblib.delayed(_coded)(self._coder(), *each) for each in kept
            )
        return self._corpus_of(photos, enumerate(coded))

    def resize_factor(self, width: float, height: float) -> float:
        """Find how much a photo is resized before its features are extracted.

        Args:
            width: The photo's width in pixels.
            height: The photo's height in pixels.

        Returns:
            The factor by which each side is multiplied.
        """
        return extraction.resize_factor(self._fitted_features(), width, height)

    def words_in(self, image: Pixels) -> tuple[NDArray[np.int32], Points]:
        """Extract the visual words of one image, without resizing it.

        Args:
            image: A uint8 RGB or grey array of any size.

        Returns:
            The word of each feature, and the features' positions (n × 2, x and y in pixels).
        """
        image = np.asarray(image)
        if self.descriptors:
            raise ValueError(
                "This vocabulary gives descriptors, and has no words. Call transform to get the "
                "descriptors, or fit a Vocabulary with descriptors=False."
            )
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
            raise ValueError(
                f"Expected a uint8 RGB or grey image, not {image.dtype} {image.shape}."
            )
        if image.size == 0:
            return np.empty(0, np.int32), np.empty((0, 2))
        return quantisation.words_by_tile(image, self._fitted_features(), self.centres_)

    def settings(self) -> dict[str, Any]:
        """Describe the fitted vocabulary's settings, for saving.

        Returns:
            A dict of JSON types, with everything that `restore` needs apart from `centres_`.
        """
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
        """Rebuild a fitted vocabulary from its saved settings and centres.

        Args:
            settings: The result of `settings`.
            centres: The vocabulary's `centres_`.
            features: Your own feature function, if the vocabulary was made with one. It is needed
                only to extract features from further photos.

        Returns:
            The fitted vocabulary.
        """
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
        """Learn the words. Return the usable photos, and their descriptors if they fit in `room`
        bytes.
        """
        check_settings(1, whole=True, num_words=self.num_words)
        if self.random_state is not None:
            check_settings(0, whole=True, random_state=self.random_state)
        seed = int(np.random.default_rng(self.random_state).integers(2**32))
        features = kinds.feature_type("dense-sift" if self.features is None else self.features)
        if self.descriptors and self.features in (None, "dinov2"):
            features = Dinov2(context=0)
        photos = self._listed(data).for_use(training=True)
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
        """Return the function that maps one photo's descriptors to words or to projected
        descriptors.
        """
        if self.descriptors == "pca":
            return partial(projection.components, axes=self.centres_)
        if self.descriptors:
            return partial(projection.projected, projection=self.centres_)
        return partial(quantisation.nearest_words, centres=self.centres_)

    def _corpus_of(self, photos: PhotoList, coded: Iterable[tuple[int, Coded]]) -> Corpus:
        images = [(index, size, *view) for index, (size, views) in coded for view in views]
        indices, sizes, appearances, positions = zip(*images, strict=True)
        kept = _chosen(photos, indices)
        corpus = Corpus.from_arrays(
            None if self.descriptors else appearances,
            positions,
            kept.labels,
            len(self.centres_),
            names=kept.paths,
            image_sizes=sizes,
            vocabulary=copy.copy(self),  # Refitting this one must not change the corpus.
            descriptors=appearances if self.descriptors else None,
        )
        relative = not all(map(os.path.isabs, kept.paths))
        return with_provenance(corpus, folder=os.getcwd() if relative else "")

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
    return size, [(code(found), positions) for positions, found in views]


def _chosen(photos: PhotoList, indices: Sequence[int]) -> PhotoList:
    labels = None if photos.labels is None else [photos.labels[index] for index in indices]
    return PhotoList([photos.paths[index] for index in indices], labels)
