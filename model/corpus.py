"""Images as visual words or descriptors with positions, held in flat arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharedparts.model.numerics.precision import needs_float64
from sharedparts.model.validation import (
    checked_covariates,
    checked_descriptors,
    checked_images,
    distinct_labels,
    label_indices,
)

if TYPE_CHECKING:
    import pandas as pd

UNLABELLED = "(no label)"  # The one category of a fit to images without labels.


class NoDescriptorsError(ValueError):
    """The estimator learns from this which kind of corpus to make of photos."""


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """The features of many images, image after image, with no padding. A JAX pytree.

    Build one with `from_arrays` or `from_frame`.

    >>> corpus = Corpus.from_arrays(
    ...     words=[[0, 2], [1]], positions=[[(0, 0), (1, 0)], [(0, 1)]], labels=["cat", "bus"]
    ... )
    >>> corpus
    Corpus(2 images, 3 features, 2 categories, 3 words)
    >>> corpus[0].words
    array([0, 2], dtype=int32)

    Attributes:
        words: The word w of each feature. None if the corpus has only descriptors.
        positions: The position x of each feature, features × `num_axes`.
        image_index: The image of each feature.
        offsets: Image m owns the features `offsets[m]:offsets[m + 1]`.
        category_index: The category o of each image, or -1 in a corpus without labels.
        spread: The positions' standard deviation, which unstated prior scales follow.
        image_sizes: Each photo's width and height in pixels, if known.
        categories: The labels that `category_index` counts through.
        num_words: The size F of the vocabulary.
        names: A name for each image. A photo's name is its path.
        vocabulary: What turned photos into these words, if anything.
        covariates: Numbers about the images, by name. Each array has a row an image.
        folder: Where the names of photos start from, if they are relative.
        descriptors: A vector for each feature, features × `num_entries`, or None.
        descriptor_scale: Their entries' root mean square, which priors can follow.
    """

    words: Any
    positions: Any
    image_index: Any
    offsets: Any
    category_index: Any
    spread: Any
    image_sizes: Any
    categories: tuple[Any, ...] = _static()
    num_words: int = _static()
    names: tuple[str, ...] = _static(())
    vocabulary: Any = dataclasses.field(default=None, metadata={"static": True})
    covariates: dict[str, Any] = dataclasses.field(default_factory=dict)
    num_axes: int = _static(2)
    folder: str = _static("")
    descriptors: Any = None
    num_entries: int = _static(0)
    descriptor_scale: Any = None

    def __post_init__(self) -> None:
        # JAX rebuilds a corpus with placeholders and with batches, so only plain arrays are read.
        if isinstance(self.positions, np.ndarray) and self.positions.ndim == 2:
            object.__setattr__(self, "num_axes", self.positions.shape[1])

    @classmethod
    def from_arrays(
        cls,
        words: Iterable[ArrayLike] | None,
        positions: Iterable[ArrayLike],
        labels: Iterable[Hashable] | None = None,
        num_words: int | None = None,
        *,
        categories: Iterable[Hashable] | None = None,
        names: Iterable[Any] | None = None,
        image_sizes: ArrayLike | None = None,
        vocabulary: Hashable = None,
        covariates: Mapping[str, ArrayLike] | None = None,
        descriptors: Iterable[ArrayLike] | None = None,
    ) -> Corpus:
        """Make a corpus from one entry an image: its words, its positions (n × 2), its label.

        Positions may have any number of axes, though the tools for photos need two.
        `num_words` defaults to the largest word plus one, and `categories` to the sorted
        distinct labels. With `descriptors` (n × d for each image), `words` may be None.
        """
        positions, has_words = list(positions), words is not None
        if not has_words and descriptors is None:
            raise ValueError("A corpus needs words, descriptors or both.")
        words = [np.zeros(np.shape(x)[:1]) for x in positions] if words is None else list(words)
        labels = None if labels is None else list(labels)
        names = range(len(words)) if names is None else names
        names = [x if isinstance(x, str) and not isinstance(x, np.str_) else str(x) for x in names]
        for what, entries in {"positions": positions, "labels": labels, "names": names}.items():
            if entries is not None and len(entries) != len(words):
                raise ValueError(
                    f"There are words for {len(words)} images but {what} for {len(entries)}, so "
                    f"image {min(len(words), len(entries))} is incomplete. Give one entry an image."
                )
        if not words:
            raise ValueError("A corpus needs at least one image.")

        images = checked_images(names, words, positions, num_words if has_words else None)
        flat_words, flat_positions = (np.concatenate(part) for part in zip(*images, strict=True))
        if labels is None:
            known, category_index = (), np.full(len(names), -1, np.int32)
        else:
            known = distinct_labels(names, labels, categories)
            category_index = label_indices(names, labels, known)
        lengths = [len(image_words) for image_words, _ in images]
        if num_words is None:
            num_words = flat_words.max(initial=0) + 1
        return cls(
            words=flat_words if has_words else None,
            positions=flat_positions,
            **_layout(lengths),
            **_described(checked_descriptors(names, lengths, descriptors)),
            category_index=category_index,
            spread=_spread(flat_positions),
            image_sizes=None if image_sizes is None else np.reshape(image_sizes, (len(names), 2)),
            categories=known,
            num_words=int(num_words) * has_words,
            names=tuple(names),
            vocabulary=vocabulary,
            covariates=checked_covariates(names, covariates or {}),
        )

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        num_words: int | None = None,
        *,
        categories: Iterable[Hashable] | None = None,
    ) -> Corpus:
        """Make a corpus from one row a feature: columns image, word, x, y and optionally label."""
        if missing := [name for name in ("image", "word", "x", "y") if name not in frame]:
            raise ValueError(f"The frame lacks the columns {missing}. It has {list(frame)}.")
        if (unnamed := frame["image"].isna()).any():
            raise ValueError(f"Row {frame.index[unnamed][0]} of the frame names no image.")
        images = dict(list(frame.groupby("image", sort=False, observed=True)))
        labels = None
        if "label" in frame:
            for name, rows in images.items():
                if len(found := rows["label"].unique()) > 1:
                    raise ValueError(f"Image {name} has several labels: {list(found)}.")
            labels = [rows["label"].iloc[0] for rows in images.values()]
        return cls.from_arrays(
            [rows["word"].to_numpy() for rows in images.values()],
            [rows[["x", "y"]].to_numpy() for rows in images.values()],
            labels,
            num_words,
            categories=categories,
            names=images,
        )

    def to_frame(self) -> pd.DataFrame:
        """One row a feature, as `from_frame` takes it."""
        import pandas as pd

        if self.descriptors is not None:
            raise ValueError("A frame holds words, and would lose this corpus's descriptors.")
        if self.num_axes != 2:
            raise ValueError(f"A frame holds x and y, but positions have {self.num_axes} axes.")
        columns = {"image": np.asarray(self.names)[self.image_index], "word": self.words}
        columns |= {"x": self.positions[:, 0], "y": self.positions[:, 1]}
        if self.categories:
            columns["label"] = self.labels[self.image_index]
        return pd.DataFrame(columns)

    @property
    def num_images(self) -> int:
        return self.category_index.shape[0]

    @property
    def num_features(self) -> int:
        return self.image_index.shape[0]

    @property
    def num_categories(self) -> int:
        return len(self.categories)

    @property
    def descriptor_size(self) -> int:
        """`num_entries`, for a model that cannot do without descriptors."""
        if not self.num_entries:
            raise NoDescriptorsError(
                "This model observes descriptors, and the corpus has only words. Fit it to the "
                "photos, or make the corpus with `extract --descriptors`."
            )
        return self.num_entries

    @property
    def lengths(self) -> Any:
        """The number of features N_m in each image."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def labels(self) -> NDArray[Any]:
        """The label of each image."""
        if not self.categories:
            raise ValueError("This corpus has no labels.")
        return np.asarray(self.categories)[self.category_index]

    def __len__(self) -> int:
        return self.num_images

    def __repr__(self) -> str:
        if not hasattr(self.image_index, "shape"):  # JAX fills pytrees with placeholders.
            return "Corpus(...)"
        held = [f"{self.num_words} words"] * bool(self.num_words)
        held += [f"descriptors of length {self.num_entries}"] * bool(self.num_entries)
        return (
            f"Corpus({self.num_images} images, {self.num_features} features, "
            f"{self.num_categories} categories, {', '.join(held)})"
        )

    def __getitem__(self, index: int | slice | ArrayLike) -> Corpus:
        """The images chosen by a number, slice, list or mask, with the same categories."""
        images = np.atleast_1d(np.arange(self.num_images)[index])  # type: ignore[index]
        lengths = np.asarray(self.lengths)[images]
        moved_by = np.asarray(self.offsets)[images] - (np.cumsum(lengths) - lengths)
        return dataclasses.replace(
            self._with_features(np.arange(lengths.sum()) + np.repeat(moved_by, lengths), lengths),
            category_index=np.asarray(self.category_index)[images],
            image_sizes=None if self.image_sizes is None else self.image_sizes[images],
            names=tuple(self.names[image] for image in images),
            covariates={name: np.asarray(rows)[images] for name, rows in self.covariates.items()},
        )

    def split(self, test_size: float = 0.25, *, seed: int = 0) -> tuple[Corpus, Corpus]:
        """Training and test corpora, with the share `test_size` of each category held out.

        Every category keeps at least one training image. A photo and its reflection have one name,
        and stay together.
        """
        if not 0 < test_size < 1:
            raise ValueError(f"test_size is a share between 0 and 1, not {test_size}.")
        photos = list(zip(self.category_index.tolist(), self.names, strict=True))
        numbers = {photo: number for number, photo in enumerate(dict.fromkeys(photos))}
        _, group, sizes = np.unique(
            [o for o, _ in numbers], return_inverse=True, return_counts=True
        )
        held_out = np.minimum(np.maximum(np.round(sizes * test_size), 1), sizes - 1)
        is_test = (_random_ranks(group, seed) < held_out[group])[[numbers[x] for x in photos]]
        if not is_test.any():
            raise ValueError("No image can be held out: every category has only one.")
        return self[~is_test], self[is_test]

    def subsample(
        self,
        *,
        images_per_category: int | None = None,
        features_per_image: int | None = None,
        seed: int = 0,
    ) -> Corpus:
        """At most so many images of each category and features of each image, chosen at random."""
        if any(n is not None and n < 1 for n in (images_per_category, features_per_image)):
            raise ValueError("images_per_category and features_per_image must be at least 1.")
        corpus = self
        if images_per_category is not None:
            corpus = corpus[_random_ranks(corpus.category_index, seed) < images_per_category]
        if features_per_image is not None:
            kept = _random_ranks(corpus.image_index, seed) < features_per_image
            corpus = corpus._with_features(kept, np.minimum(corpus.lengths, features_per_image))
        return corpus

    def without_observations(self) -> Corpus:
        """The same images and categories with nothing observed, for `Predictive`."""
        return dataclasses.replace(self, words=None, positions=None, descriptors=None)

    def needs_float64(self, spread: ArrayLike | None = None) -> bool:
        """Whether float32 is too coarse for the covariates, or for positions of this spread."""
        is_large = any(np.abs(x).max(initial=0) > 10_000 for x in self.covariates.values())
        return is_large or needs_float64(self.positions, self.spread if spread is None else spread)

    def with_observations(
        self, words: ArrayLike | None, positions: ArrayLike, descriptors: ArrayLike | None = None
    ) -> Corpus:
        """The same images with other flat arrays of features, such as a draw of `Predictive`."""

        def by_image(flat: ArrayLike) -> list[NDArray[Any]]:
            return np.split(np.asarray(flat), self.offsets[1:-1])

        made = Corpus.from_arrays(
            None if words is None else by_image(words),
            by_image(positions),
            self.labels if self.categories else None,
            self.num_words,
            categories=self.categories,
            names=self.names,
            image_sizes=self.image_sizes,
            vocabulary=self.vocabulary,
            covariates=self.covariates,
            descriptors=None if descriptors is None else by_image(descriptors),
        )
        return dataclasses.replace(made, folder=self.folder)

    def with_covariates(self, **covariates: ArrayLike) -> Corpus:
        """The same images with these covariates too, each an array with a row an image."""
        added = checked_covariates(self.names, covariates)
        return dataclasses.replace(self, covariates=self.covariates | added)

    def with_categories(self, categories: Sequence[Hashable]) -> Corpus:
        """The same images, with their labels matched by name to `categories`."""
        labels = self.labels.tolist()
        known = distinct_labels(self.names, labels, categories)
        return dataclasses.replace(
            self, category_index=label_indices(self.names, labels, known), categories=known
        )

    def _with_features(self, chosen: NDArray[Any], lengths: ArrayLike) -> Corpus:
        if self.positions is None:
            return dataclasses.replace(self, **_layout(lengths))
        words, positions, descriptors = jax.tree.map(
            lambda flat: np.asarray(flat)[chosen], (self.words, self.positions, self.descriptors)
        )
        return dataclasses.replace(
            self,
            words=words,
            positions=positions,
            spread=_spread(positions),
            **_layout(lengths),
            **_described(descriptors),
        )


def seen_at(corpus: Corpus, site: str) -> Any:
    """The words or the descriptors, by the name of the site that observes them."""
    return corpus.descriptors if site == "descriptor" else corpus.words


def check_has_words(corpus: Corpus) -> None:
    if corpus.num_entries and not corpus.num_words:
        raise ValueError(
            "This model observes words, and the corpus has only descriptors. Choose the model "
            "descriptor_parts, or make a corpus of words."
        )


def as_one_category(corpus: Corpus, label: Hashable) -> Corpus:
    """The same images, all with this label."""
    zeros = np.zeros(corpus.num_images, np.int32)
    return dataclasses.replace(corpus, category_index=zeros, categories=(label,))


def _layout(lengths: Any) -> dict[str, Any]:
    return {
        "image_index": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths),
        "offsets": np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32),
    }


def _described(descriptors: NDArray[np.float32] | None) -> dict[str, Any]:
    if descriptors is None:
        return {}
    squares = np.einsum("ij,ij->i", descriptors, descriptors).sum(dtype=float)
    scale = np.sqrt(squares / descriptors.size) if squares else np.float64(1.0)
    size = descriptors.shape[1]
    return {"descriptors": descriptors, "num_entries": size, "descriptor_scale": scale}


def _spread(positions: NDArray[np.float64]) -> np.float64:
    """Root mean variance of the axes. Identical positions have no scale, so they get 1."""
    if len(positions) == 0 or (positions == positions[0]).all():
        return np.float64(1.0)
    return np.sqrt(positions.var(axis=0).mean())


def _random_ranks(groups: ArrayLike, seed: int) -> NDArray[np.intp]:
    """Each entry's place in a random ordering of its group."""
    groups = np.asarray(groups)
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), groups))
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
