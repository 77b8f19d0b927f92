"""The `Corpus`, which holds the data that every model observes.

A corpus is a set of images, and each image is a set of features. A feature has a position, and a
visual word or a descriptor. The same class holds any table of grouped points: an image is then a
group, a feature is a point, and a word is the point's type.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharedparts.model import frames
from sharedparts.model.frames import ColumnNames, Columns
from sharedparts.model.numerics.precision import needs_float64
from sharedparts.model.provenance import Provenance
from sharedparts.model.scales import Summary, least_scatter, spread_of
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
# The name of the mark that says which object of a scene a feature belongs to.
OBJECT = "object"
# The fields that summarise the training data, and that a fitted model keeps for any new images.
SCALES = (
    *("spread", "centre", "descriptor_scale", "axis_spreads", "least_scatter"),
    *("covariate_summaries", "mark_summaries"),
)


class NoDescriptorsError(ValueError):
    """A model needs descriptors, but the corpus has only words.

    The estimator catches this error to learn which kind of corpus it should make from photos.
    """


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """A data set of images, each of which is a set of features with words and positions.

    Build one with `from_arrays` or `from_frame`. Index it with a number, slice, list or mask to
    select images. The features of all images are stored in flat arrays, one image after another,
    with no padding. A corpus is a JAX pytree.

    >>> corpus = Corpus.from_arrays(
    ...     words=[[0, 2], [1]], positions=[[(0, 0), (1, 0)], [(0, 1)]], labels=["cat", "bus"]
    ... )
    >>> corpus
    Corpus(2 images, 3 features, 2 categories, 3 words)
    >>> corpus[0].words
    array([0, 2], dtype=int32)

    Attributes:
        words: The word w of each feature, or None if the corpus has only descriptors.
        positions: The position x of each feature, with shape (features, `num_axes`).
        image_index: The index of the image that each feature belongs to.
        offsets: Where each image starts. Image m has the features `offsets[m]:offsets[m + 1]`.
        category_index: The category o of each image, or -1 in a corpus without labels.
        spread: The standard deviation of the positions, which sets the default prior scales.
        centre: The mean of the positions, on which the default prior of the parts is centred.
        categories: The distinct labels, in the order that `category_index` refers to.
        num_words: The size F of the vocabulary.
        provenance: The record of where the arrays came from, which `names` and others read.
        covariates: Numeric covariates of the images, by name. Each array has one row per image.
        num_axes: The number of coordinates in a position.
        descriptors: One vector per feature, with shape (features, `num_entries`), or None.
        num_entries: The length of a descriptor, or 0 if the corpus has no descriptors.
        descriptor_scale: The root mean square of the descriptors' entries, for scaling priors.
        mark_values: The `marks` as numbers. A text value is replaced by the index of its level.
        levels: The contents of `mark_levels`, as (name, levels) pairs.
        axis_spreads: For a table of points, the standard deviation along each axis.
        least_scatter: For a table of points, the default `part_cov_scale` along each axis. It is
            small enough not to widen the tightest cluster, and allows for rounded positions.
        covariate_summaries: The `mean` and the `sd` of each covariate, for standardising it.
        mark_summaries: The same for each numeric mark, with its `kind`: "binary", "positive" or
            "real". Those of a positive mark describe its logarithm.
    """

    words: Any
    positions: Any
    image_index: Any
    offsets: Any
    category_index: Any
    spread: Any
    centre: Any
    categories: tuple[Any, ...] = _static()
    num_words: int = _static()
    provenance: Provenance = dataclasses.field(
        default_factory=Provenance, metadata={"static": True}
    )
    covariates: dict[str, Any] = dataclasses.field(default_factory=dict)
    num_axes: int = _static(2)
    descriptors: Any = None
    num_entries: int = _static(0)
    descriptor_scale: Any = None
    mark_values: dict[str, Any] = dataclasses.field(default_factory=dict)
    levels: tuple[tuple[str, tuple[Any, ...]], ...] = _static(())
    axis_spreads: Any = None
    least_scatter: Any = None
    covariate_summaries: dict[str, Summary] = dataclasses.field(default_factory=dict)
    mark_summaries: dict[str, Summary] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # JAX also rebuilds a corpus from placeholders or from batched arrays, whose shapes would
        # mislead, so only a plain matrix of positions sets the number of axes.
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
        marks: Mapping[str, Iterable[Any]] | None = None,
    ) -> Corpus:
        """Make a corpus from sequences that have one entry per image.

        Args:
            words: For each image, the integer words of its n features. This may be None if you give
                `descriptors`.
            positions: For each image, an array of shape (n, 2). Any other number of axes is allowed
                too, but the functions that work on photos need two.
            labels: The label of each image, or None for a corpus without labels.
            num_words: The size of the vocabulary. The default is the largest word plus one.
            categories: The distinct labels in order. By default they are sorted.
            names: A name for each image. By default the images are numbered from 0.
            image_sizes: The width and height of each photo, in pixels.
            vocabulary: The vocabulary that produced the words.
            covariates: Numeric covariates by name, each with one row per image.
            descriptors: For each image, an array of shape (n, d) with one descriptor per feature.
            marks: Further observations by name. Each has one entry per image, and that entry has
                one value per feature.

        Returns:
            A corpus with the images in the order given.

        Example:
            Two images, with two features and one feature::

                corpus = Corpus.from_arrays(
                    words=[[0, 2], [1]],
                    positions=[[(0, 0), (1, 0)], [(0, 1)]],
                    labels=["cat", "bus"],
                )
        """
        positions, has_words = list(positions), words is not None
        if not has_words and descriptors is None:
            raise ValueError("A corpus needs words, descriptors or both.")
        words = [np.zeros(np.shape(x)[:1]) for x in positions] if words is None else list(words)
        categories = frames.ordered_levels(labels) if categories is None else categories
        labels = None if labels is None else list(labels)
        names = range(len(words)) if names is None else names
        names = [x if isinstance(x, str) and not isinstance(x, np.str_) else str(x) for x in names]
        for what, entries in {"positions": positions, "labels": labels, "names": names}.items():
            if entries is not None and len(entries) != len(words):
                raise ValueError(
                    f"There are words for {len(words)} images but {what} for {len(entries)}, so "
                    f"image {min(len(words), len(entries))} is incomplete. Give one entry per "
                    "image."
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
        vectors = checked_descriptors(names, lengths, descriptors)
        corpus = cls(
            words=flat_words if has_words else None,
            positions=flat_positions,
            **_layout(lengths),
            descriptors=vectors,
            num_entries=0 if vectors is None else vectors.shape[1],
            category_index=category_index,
            spread=None,
            centre=None,
            categories=known,
            num_words=int(num_words) * has_words,
            provenance=Provenance(tuple(names), "", vocabulary, _sizes(image_sizes, len(names))),
            covariates=_covariates(names, covariates or {}, False),
        )
        listed = {name: [*map(list, values)] for name, values in (marks or {}).items()}
        for name, values in listed.items():
            if [*map(len, values)] != lengths:
                raise ValueError(
                    f"The mark {name!r} must have one value per feature of each image. Give one "
                    "sequence per image, as long as that image's positions, with NaN for a "
                    "missing value."
                )
        flat = {name: [x for entry in values for x in entry] for name, values in listed.items()}
        return with_marks(corpus, flat)

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        num_words: int | None = None,
        *,
        categories: Iterable[Hashable] | None = None,
        image: ColumnNames | None = None,
        word: Hashable | EllipsisType | None = ...,
        position: ColumnNames | None = None,
        label: Hashable | None = None,
        covariates: ColumnNames | None = None,
        marks: ColumnNames | None = None,
    ) -> Corpus:
        """Make a corpus from a tidy table, which has one row per point.

        >>> import pandas as pd
        >>> trees = pd.DataFrame({"plot": ["b", "a", "b"], "species": ["oak", "ash", "ash"]})
        >>> trees[["east", "north"]] = [(0, 1), (2, 2), (1, 0)]
        >>> columns = {"image": "plot", "word": "species", "position": ["east", "north"]}
        >>> corpus = Corpus.from_frame(trees, **columns)
        >>> corpus.names, corpus.word_names
        (('b', 'a'), ('ash', 'oak'))

        The corpus is a *table of points*, and gets default priors and plots that suit such data
        rather than photos. A warning lists any columns that are not used.

        Args:
            frame: The table, as a pandas, polars or pyarrow frame, or a dict of columns.
            num_words: The size of the vocabulary. If you give it, integer types are read as codes
                from 0 to `num_words - 1` rather than as names.
            categories: The distinct labels in order. By default they are sorted, unless the labels
                are an ordered Categorical.
            image: The column that names each point's group. The default is "image". Several
                columns name a group together, as a subject and a condition do.
            word: The column of the points' types, as text or numbers, or None for points without
                types. The default is "word", if there is one.
            position: The columns of the position, one per axis. The default is "x" and "y".
            label: The column of the groups' categories. The default is "label", if there is one.
            covariates: Columns of numbers that are constant within each group.
            marks: Columns of further observations per point. They may have missing values.

        Returns:
            A corpus with one image per group, in order of first appearance. The points within a
            group keep their order.
        """
        frame = frames.with_headings(frames.as_pandas(frame), ["label", *["word"] * (word is ...)])
        if word is ...:
            word = "word" if "word" in frame else None
        keywords = image, word, position, label, covariates, marks
        columns = Columns.of(dict(zip(Columns._fields, keywords, strict=True)))
        if label is None and "label" in frame and "label" not in columns.used:
            columns = columns._replace(label="label")
        arrays, word_names, flat_marks = frames.read_frame(frame, columns, num_words)
        arrays |= {} if categories is None else {"categories": categories}
        corpus = cls.from_arrays(**arrays)
        return as_table(with_marks(corpus, flat_marks), word_names, columns)

    def to_frame(self) -> pd.DataFrame:
        """Convert the corpus to a tidy table, in the form that `from_frame` reads.

        Returns:
            A DataFrame with one row per feature. A table of points keeps its own column names.

        Raises:
            ValueError: If the corpus has descriptors, or if its positions do not have two axes and
                it is not a table of points.
        """
        import pandas as pd

        if self.descriptors is not None:
            raise ValueError(
                "to_frame cannot convert a corpus with descriptors, because the table has no "
                "columns for them. Read corpus.descriptors and corpus.positions directly."
            )
        if self.num_axes != 2 and not self.columns:
            raise ValueError(
                "to_frame writes positions as the columns x and y, but this corpus's positions "
                f"have {self.num_axes} axes. Read corpus.positions directly."
            )
        headings, images = self.columns or Columns(), self.image_index
        words = np.asarray(self.word_names)[self.words] if self.word_names else self.words
        keys = np.array(frames.group_keys(self.names, headings))[images]
        found = dict(zip(headings.group, keys.T, strict=True))
        found |= {} if headings.word is None else {headings.word: words}
        found |= dict(zip(headings.position, self.positions.T, strict=True))
        if self.categories:
            found["label" if headings.label is None else headings.label] = self.labels[images]
        found |= {str(name): self.covariates[str(name)][images] for name in headings.covariates}
        return pd.DataFrame(found | self.marks)

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each image. A photo's name is its path."""
        return self.provenance.names

    @property
    def folder(self) -> str:
        """The folder against which relative paths in `names` are resolved."""
        return self.provenance.folder

    @property
    def vocabulary(self) -> Any:
        """The vocabulary that turned photos into these words, or None."""
        return self.provenance.vocabulary

    @property
    def image_sizes(self) -> Any:
        """Each photo's width and height in pixels, or None if they are not known."""
        return self.provenance.sizes_as_array

    @property
    def columns(self) -> Columns | None:
        """The columns from which a table of points was read, or None for any other corpus."""
        return self.provenance.columns

    @property
    def word_names(self) -> tuple[Any, ...]:
        """The name of each word, if the words are the types of the points in a table."""
        return self.provenance.word_names

    @property
    def marks(self) -> dict[str, Any]:
        """A dict of the further observations by name, each with one value per feature.

        A missing number is NaN, and missing text is None. Inside a model, text values appear as
        the numeric codes of `mark_values`.
        """
        found = dict(self.mark_values)
        for name, levels in self.levels:
            if isinstance(codes := found[name], np.ndarray):
                found[name] = np.array([*levels, None])[np.nan_to_num(codes, nan=-1).astype(int)]
        return found

    @property
    def mark_levels(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each text mark, in the order of a Categorical's probabilities."""
        return dict(self.levels)

    @property
    def axis_names(self) -> list[Any]:
        """The names of the axes of a position.

        A table of points uses its column names. Otherwise the axes are called x, y and z, or are
        numbered if there are more than three.
        """
        if self.columns and len(self.columns.position) == self.num_axes:
            return list(map(str, self.columns.position))
        return list("xyz"[: self.num_axes]) if self.num_axes <= 3 else list(range(self.num_axes))

    @property
    def num_images(self) -> int:
        """The number of images, M."""
        return self.category_index.shape[0]

    @property
    def num_features(self) -> int:
        """The total number of features in all images."""
        return self.image_index.shape[0]

    @property
    def num_categories(self) -> int:
        """The number of categories, O. It is 0 for a corpus without labels."""
        return len(self.categories)

    @property
    def descriptor_size(self) -> int:
        """The length of a descriptor, for use in a model that requires descriptors.

        This equals `num_entries`, but raises a `ValueError` if the corpus has only words.
        """
        if not self.num_entries:
            raise NoDescriptorsError(
                "This model observes descriptors, but the corpus has only words. Fit the model to "
                "the photos themselves, or make a corpus of descriptors with `sharedparts extract "
                "--descriptors` or Corpus.from_arrays(..., descriptors=...)."
            )
        return self.num_entries

    @property
    def lengths(self) -> Any:
        """The number of features N_m in each image."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def labels(self) -> NDArray[Any]:
        """The label of each image. A corpus without labels raises a `ValueError`."""
        if not self.categories:
            raise ValueError("This corpus has no labels.")
        return np.asarray(self.categories)[self.category_index]

    def __len__(self) -> int:
        return self.num_images

    def __repr__(self) -> str:
        if not hasattr(self.image_index, "shape"):  # JAX fills pytrees with placeholders.
            return "Corpus(...)"
        nouns = nouns_of(self)
        held = [_counted(self.num_words, nouns.word)] * bool(self.num_words)
        held += [f"descriptors of length {self.num_entries}"] * bool(self.num_entries)
        counts = [
            _counted(self.num_images, nouns.image),
            _counted(self.num_features, nouns.feature),
            _counted(self.num_categories, "category", "categories"),
        ]
        return f"Corpus({', '.join(counts + held)})"

    def __getitem__(self, index: int | slice | ArrayLike) -> Corpus:
        """Select images by a number, slice, list or mask. The result keeps all the categories."""
        images = np.atleast_1d(np.arange(self.num_images)[index])  # type: ignore[index]
        lengths = np.asarray(self.lengths)[images]
        moved_by = np.asarray(self.offsets)[images] - (np.cumsum(lengths) - lengths)
        features = np.arange(lengths.sum()) + np.repeat(moved_by, lengths)
        chosen = dataclasses.replace(
            _with_layout(self, features, lengths),
            category_index=np.asarray(self.category_index)[images],
            covariates={name: np.asarray(rows)[images] for name, rows in self.covariates.items()},
        )
        sizes = None if self.image_sizes is None else _sizes(self.image_sizes[images], len(images))
        names = tuple(self.names[m] for m in images)
        return with_scales(with_provenance(chosen, names=names, image_sizes=sizes))

    def split(self, test_size: float = 0.25, *, seed: int = 0) -> tuple[Corpus, Corpus]:
        """Split the images at random into a training and a test corpus, stratified by category.

        Every category keeps at least one training image. A photo and its mirror image have the same
        name, so they stay on the same side of the split.

        Args:
            test_size: The fraction of each category's images to hold out.
            seed: The random seed.

        Returns:
            The training corpus and the test corpus.

        Example:
            Hold out a fifth of each category::

                train, test = corpus.split(0.2, seed=1)
        """
        if not 0 < test_size < 1:
            raise ValueError(f"test_size must be a share between 0 and 1, not {test_size}.")
        photos = list(zip(self.category_index.tolist(), self.names, strict=True))
        numbers = {photo: number for number, photo in enumerate(dict.fromkeys(photos))}
        _, group, sizes = np.unique(
            [o for o, _ in numbers], return_inverse=True, return_counts=True
        )
        held_out = np.minimum(np.maximum(np.round(sizes * test_size), 1), sizes - 1)
        is_test = (_random_ranks(group, seed) < held_out[group])[[numbers[x] for x in photos]]
        if not is_test.any():
            raise ValueError(
                "No image can be held out, because every category has only one photo and must "
                "keep it for training. Add more images."
            )
        return self[~is_test], self[is_test]

    def subsample(
        self,
        *,
        images_per_category: int | None = None,
        features_per_image: int | None = None,
        seed: int = 0,
    ) -> Corpus:
        """Make a smaller corpus by choosing images and features at random.

        Args:
            images_per_category: The most images to keep per category. None keeps all.
            features_per_image: The most features to keep per image. None keeps all.
            seed: The random seed.

        Returns:
            A corpus of the chosen images and features, in their original order.
        """
        if any(n is not None and n < 1 for n in (images_per_category, features_per_image)):
            raise ValueError(
                "images_per_category and features_per_image must be at least 1 or None, not "
                f"{images_per_category} and {features_per_image}."
            )
        corpus = self
        if images_per_category is not None:
            corpus = corpus[_random_ranks(corpus.category_index, seed) < images_per_category]
        if features_per_image is not None:
            kept = _random_ranks(corpus.image_index, seed) < features_per_image
            corpus = with_features(corpus, kept)
        return corpus

    def without_observations(self) -> Corpus:
        """Remove the observed values, so that NumPyro's `Predictive` samples them.

        Returns:
            A corpus with the same images, categories and numbers of features, whose words,
            positions, descriptors and mark values are None.
        """
        blank = dict.fromkeys(self.mark_values)
        return dataclasses.replace(
            self, words=None, positions=None, descriptors=None, mark_values=blank
        )

    def needs_float64(self, spread: ArrayLike | None = None) -> bool:
        """Check whether float32 is too coarse for the positions, covariates or marks.

        Args:
            spread: The scale on which positions must be resolved. The default is the corpus's
                `spread`, or for a table of points the smallest of its `axis_spreads`.

        Returns:
            True if the positions need float64 at that scale, or if any covariate or mark exceeds
            10,000 in absolute value.
        """
        others = *self.covariates.values(), *self.mark_values.values()
        if spread is None:
            spread = self.spread if self.axis_spreads is None else np.min(self.axis_spreads)
        is_large = any(x is not None and np.any(np.abs(x) > 10_000) for x in others)
        return is_large or needs_float64(self.positions, spread)

    def with_observations(
        self,
        words: ArrayLike | None,
        positions: ArrayLike,
        descriptors: ArrayLike | None = None,
        marks: Mapping[str, ArrayLike] | None = None,
    ) -> Corpus:
        """Replace the observed features, for example with one draw from `Predictive`.

        Args:
            words: A flat array with one word per feature, or None.
            positions: A flat array with one position per feature.
            descriptors: A flat array with one descriptor per feature, or None.
            marks: Flat arrays of the new features' marks, coded as in `mark_values`. A mark that is
                left out becomes missing.

        Returns:
            A new corpus with these features, and the same images, labels and covariates.
        """

        def by_image(flat: ArrayLike) -> list[NDArray[Any]]:
            return np.split(np.asarray(flat), self.offsets[1:-1])

        made = Corpus.from_arrays(
            None if words is None else by_image(words),
            by_image(positions),
            self.labels if self.categories else None,
            self.num_words,
            categories=self.categories,
            names=self.names,
            covariates=self.covariates,
            descriptors=None if descriptors is None else by_image(descriptors),
        )
        if unknown := [name for name in marks or () if name not in self.mark_values]:
            raise ValueError(
                f"There is no mark {unknown[0]!r}. The marks are {[*self.mark_values]}."
            )
        stated = dict.fromkeys(self.mark_values, np.nan) | dict(marks or {})
        values = {name: np.zeros(self.num_features) + np.asarray(x) for name, x in stated.items()}
        return with_scales(
            dataclasses.replace(
                made, provenance=self.provenance, mark_values=values, levels=self.levels
            )
        )

    def with_covariates(self, **covariates: ArrayLike) -> Corpus:
        """Add covariates of the images, which a model can read from `corpus.covariates`.

        Args:
            **covariates: Arrays by name, each with one row per image. A pandas Series or a dict is
                matched to the images' `names`.

        Returns:
            A new corpus with these covariates as well as the existing ones.

        Example:
            Give each of three images a year::

                corpus = corpus.with_covariates(year=[2001, 2004, 2004])
        """
        added = _covariates(self.names, covariates, self.columns is not None)
        return with_scales(dataclasses.replace(self, covariates=self.covariates | added))

    def with_categories(self, categories: Sequence[Hashable]) -> Corpus:
        """Renumber the categories, for example to make a test corpus match a training corpus.

        Args:
            categories: The distinct labels in the order wanted. They must include every image's
                label.

        Returns:
            A new corpus with the same labels, whose `category_index` refers to `categories`.
        """
        labels = self.labels.tolist()
        known = distinct_labels(self.names, labels, categories)
        return dataclasses.replace(
            self, category_index=label_indices(self.names, labels, known), categories=known
        )


def with_provenance(corpus: Corpus, **changes: Any) -> Corpus:
    """Return the same arrays, with other values for some fields of their `Provenance`."""
    return dataclasses.replace(corpus, provenance=dataclasses.replace(corpus.provenance, **changes))


def with_features(corpus: Corpus, is_kept: NDArray[np.bool_]) -> Corpus:
    """Return the same images with only the features for which `is_kept` is true."""
    lengths = np.bincount(corpus.image_index[is_kept], minlength=len(corpus))
    return with_scales(_with_layout(corpus, is_kept, lengths))


def _with_layout(corpus: Corpus, features: NDArray[Any], lengths: ArrayLike) -> Corpus:
    """Keep the chosen features, as images of these lengths."""
    return dataclasses.replace(with_observations_at(corpus, features), **_layout(lengths))


def with_scales(corpus: Corpus) -> Corpus:
    """Compute the `SCALES` from the corpus's own data. Without observations it keeps them."""
    if (positions := corpus.positions) is None:
        return corpus
    positions, found = np.asarray(positions), dict[str, Any]()
    found["spread"] = spread_of(positions)
    found["centre"] = positions.mean(axis=0) if len(positions) else np.zeros(corpus.num_axes)
    if corpus.columns:
        found["axis_spreads"] = spreads = np.array([spread_of(x[:, None]) for x in positions.T])
        found["least_scatter"] = least_scatter(positions, spreads)
    if (vectors := corpus.descriptors) is not None:
        squares = np.einsum("ij,ij->i", vectors, vectors).sum(dtype=float)
        found["descriptor_scale"] = np.sqrt(squares / vectors.size) if squares else np.float64(1)
    numeric = corpus.mark_values.keys() - corpus.mark_levels.keys()
    return dataclasses.replace(
        corpus,
        **found,
        covariate_summaries={
            name: Summary.of_covariate(x) for name, x in corpus.covariates.items()
        },
        mark_summaries={name: Summary.of_mark(corpus.mark_values[name]) for name in numeric},
    )


def with_scales_of(train: Corpus, corpus: Corpus) -> Corpus:
    """Give a corpus the training corpus's `SCALES`, so that a model treats it as in the fit."""
    return dataclasses.replace(corpus, **{name: getattr(train, name) for name in SCALES})


def with_observations_at(corpus: Corpus, indices: NDArray[Any]) -> Corpus:
    """Index each flat array of observations, without updating the other fields to match."""
    fields = "words", "positions", "descriptors", "mark_values"
    flat = {name: getattr(corpus, name) for name in fields}
    return dataclasses.replace(corpus, **jax.tree.map(lambda x: np.asarray(x)[indices], flat))


def sorted_features(corpus: Corpus) -> NDArray[np.intp]:
    """Order each image's features by their values, so that the order of rows cannot matter."""
    columns = [*np.transpose(corpus.positions), *corpus.mark_values.values()]
    columns += [] if corpus.words is None else [corpus.words]
    keys = [np.asarray(column, np.float32) for column in reversed(columns)]
    return np.lexsort([*keys, np.asarray(corpus.image_index)])


def with_marks(corpus: Corpus, marks: Mapping[str, Any]) -> Corpus:
    """Add marks to a corpus. Each is a flat sequence of numbers or text, with one per feature."""
    values, levels = dict(corpus.mark_values), corpus.mark_levels
    for name, flat in marks.items():
        values[name], levels[name] = frames.coded_mark(name, flat)  # type: ignore[assignment]
    pairs = tuple(sorted(pair for pair in levels.items() if pair[1] is not None))
    return with_scales(dataclasses.replace(corpus, mark_values=values, levels=pairs))


def as_table(corpus: Corpus, word_names: Sequence[Any], columns: Columns | None) -> Corpus:
    """Name the corpus's words, and make it a table of points if `columns` is given."""
    return with_scales(with_provenance(corpus, word_names=tuple(word_names), columns=columns))


def measurements(corpus: Corpus, marks: Sequence[str]) -> Any:
    """Return one row per feature, holding its position and then its values of these marks."""
    if not marks:
        return corpus.positions
    columns = [corpus.positions, *(corpus.mark_values[name][:, None] for name in marks)]
    is_plain = all(isinstance(column, np.ndarray) for column in columns)
    return (np.hstack if is_plain else jax.numpy.hstack)(columns)


def appearances_at(corpus: Corpus, site: str) -> Any:
    """Return the descriptors if `site` is "descriptor", and otherwise the words."""
    return corpus.descriptors if site == "descriptor" else corpus.words


def check_has_words(corpus: Corpus) -> None:
    """Raise a ValueError if the corpus has only descriptors."""
    if corpus.num_entries and not corpus.num_words:
        raise ValueError(
            "This model observes words, and the corpus has only descriptors. Choose the model "
            "descriptor_parts, or make a corpus of words."
        )


def as_one_category(corpus: Corpus, label: Hashable) -> Corpus:
    """Return the same images, all with this label."""
    zeros = np.zeros(corpus.num_images, np.int32)
    return dataclasses.replace(corpus, category_index=zeros, categories=(label,))


class Nouns(NamedTuple):
    """What messages, plots and pages call the data."""

    image: str = "image"
    feature: str = "feature"
    word: str = "word"


def nouns_of(corpus: Corpus) -> Nouns:
    return Nouns("group", "point", "type") if corpus.columns else Nouns()


def has_types(corpus: Corpus) -> bool:
    """Whether the features have words or types that could tell them apart."""
    return corpus.num_words > 1


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {plural or noun + 's'}"


def _covariates(names: Sequence[str], stated: Mapping[str, Any], is_table: bool) -> dict[str, Any]:
    joined = {
        key: frames.joined_by_name(rows, names, f"the covariate {key!r}", is_table)
        for key, rows in stated.items()
    }
    return checked_covariates(names, joined)


def _layout(lengths: Any) -> dict[str, Any]:
    """Compute the fields that say which features belong to which image."""
    return {
        "image_index": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths),
        "offsets": np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32),
    }


def _sizes(image_sizes: ArrayLike | None, count: int) -> tuple[tuple[float, ...], ...] | None:
    if image_sizes is None:
        return None
    return tuple(map(tuple, np.reshape(image_sizes, (count, 2)).tolist()))


def _random_ranks(groups: ArrayLike, seed: int) -> NDArray[np.intp]:
    """Return each entry's rank in a random ordering of the entries in its group."""
    groups = np.asarray(groups)
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), groups))
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
