"""Images as visual words or descriptors with positions, held in flat arrays."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from sharedparts.model import frames
from sharedparts.model.frames import ColumnNames, Columns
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
OBJECT = "object"  # The mark that says which object of a scene a feature belongs to.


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
        word_names: The name of each word, if the words are the types in a table.
        mark_values: The `marks` as numbers. Text is replaced by its place among its levels.
        levels: The pairs that `mark_levels` gives as a dict.
        columns: If the corpus is a table of points, which of its columns held what.
        axis_spreads: For such a table, the standard deviation along each axis.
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
    word_names: tuple[Any, ...] = _static(())
    mark_values: dict[str, Any] = dataclasses.field(default_factory=dict)
    levels: tuple[tuple[str, tuple[Any, ...]], ...] = _static(())
    columns: Columns | None = dataclasses.field(default=None, metadata={"static": True})
    axis_spreads: Any = None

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
        marks: Mapping[str, Iterable[Any]] | None = None,
    ) -> Corpus:
        """Make a corpus from one entry an image: its words, its positions (n × 2), its label.

        Positions may have any number of axes, though the tools for photos need two.
        `num_words` defaults to the largest word plus one, and `categories` to the sorted
        distinct labels. With `descriptors` (n × d for each image), `words` may be None.
        Each of the `marks` has an entry per image, with one value per feature.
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
        corpus = cls(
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
            covariates=_covariates(names, covariates or {}),
        )
        marks = {name: [*map(list, entries)] for name, entries in (marks or {}).items()}
        for name in (name for name in marks if [*map(len, marks[name])] != lengths):
            raise ValueError(f"The mark {name!r} must have one value per feature of each image.")
        flat = {name: [x for entry in entries for x in entry] for name, entries in marks.items()}
        return with_marks(corpus, flat)

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        num_words: int | None = None,
        *,
        categories: Iterable[Hashable] | None = None,
        image: Hashable | None = None,
        word: Hashable | None = None,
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

        If a column is named, or the types are text, the corpus is a *table of points*: its default
        priors and its plots suit such data. Columns that are not used are named in a warning.

        Args:
            frame: The table.
            num_words: Says that whole-number types are codes below this, and not names.
            categories: The labels in order. By default they are sorted.
            image: The column that names each point's group. The default is "image".
            word: The column of the points' types, as text or numbers. The default is "word".
            position: One column per axis. The default is "x" and "y".
            label: The column of the groups' categories. The default is "label", if there is one.
            covariates: Columns of numbers that are constant within each group.
            marks: Columns of further observations per point. They may have missing values.

        Returns:
            A corpus with the groups in order of first appearance. Within a group, points keep their
            order.
        """
        import pandas as pd

        keywords = image, word, position, label, covariates, marks
        columns = Columns.of(dict(zip(Columns._fields, keywords, strict=True)))
        if label is None and "label" in frame and "label" not in columns.used:
            columns = columns._replace(label="label")
        frames.check_columns(frame, columns)
        groups, names = pd.factorize(frame[columns.image])
        order, ends = np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]

        words, word_names = frames.coded(frame[columns.word], f"The column {columns.word!r}")
        is_text = isinstance(word_names[0], str)
        is_table = is_text or any(keyword is not None for keyword in keywords)
        if is_text and num_words not in (None, len(word_names)):
            raise ValueError(f"There are {len(word_names)} types, as text. Leave num_words out.")
        if not is_text and (num_words is not None or not is_table):
            if num_words is None and max(word_names) > 100 + 2 * len(word_names):
                warnings.warn(
                    f"The words are taken for codes from 0 to {max(word_names)}, of which only "
                    f"{len(word_names)} occur. To take them for names, pass word='word'.",
                    stacklevel=2,
                )
            words, word_names = np.array(word_names)[words], ()

        positions = np.column_stack([frames.numbers_in(frame, x) for x in columns.position])
        labels = None
        if columns.label is not None:
            labels = frames.one_per_group(frame[columns.label].to_numpy(), groups, names, "labels")
        corpus = cls.from_arrays(
            np.split(words[order], ends),
            np.split(positions[order], ends),
            labels,
            len(word_names) or num_words,
            categories=categories,
            names=names,
            covariates={
                str(x): frames.one_per_group(
                    frames.numbers_in(frame, x), groups, names, f"values of the covariate {x!r}"
                )
                for x in columns.covariates
            },
        )
        corpus = with_marks(corpus, {str(x): frame[x].iloc[order] for x in columns.marks})
        return as_table(corpus, word_names, columns if is_table else None)

    def to_frame(self) -> pd.DataFrame:
        """One row per feature, as `from_frame` takes it. A table of points has its own headings."""
        import pandas as pd

        if self.descriptors is not None:
            raise ValueError("A frame holds words, and would lose this corpus's descriptors.")
        if self.num_axes != 2 and not self.columns:
            raise ValueError(f"A frame holds x and y, but positions have {self.num_axes} axes.")
        headings, images = self.columns or Columns(), self.image_index
        words = np.asarray(self.word_names)[self.words] if self.word_names else self.words
        found = {headings.image: np.asarray(self.names)[images], headings.word: words}
        found |= dict(zip(headings.position, self.positions.T, strict=True))
        if self.categories:
            found["label" if headings.label is None else headings.label] = self.labels[images]
        found |= {str(name): self.covariates[str(name)][images] for name in headings.covariates}
        return pd.DataFrame(found | self.marks)

    @property
    def marks(self) -> dict[str, Any]:
        """Further observations, by name, each with one value per feature.

        A missing number is NaN, and missing text is None. Within a model, text is coded as in
        `mark_values`.
        """
        found = dict(self.mark_values)
        for name, levels in self.levels:
            if isinstance(codes := found[name], np.ndarray):
                found[name] = np.array([*levels, None])[np.nan_to_num(codes, nan=-1).astype(int)]
        return found

    @property
    def mark_levels(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each mark that is text, in the order of a Categorical's probabilities."""
        return dict(self.levels)

    @property
    def axis_names(self) -> list[Any]:
        """A table's own, or else x, y and z. More axes than those are numbered."""
        if self.columns and len(self.columns.position) == self.num_axes:
            return list(map(str, self.columns.position))
        return list("xyz"[: self.num_axes]) if self.num_axes <= 3 else list(range(self.num_axes))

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
            corpus = with_features(corpus, kept)
        return corpus

    def without_observations(self) -> Corpus:
        """The same images and categories with nothing observed, for `Predictive`."""
        blank = dict.fromkeys(self.mark_values)
        return dataclasses.replace(
            self, words=None, positions=None, descriptors=None, mark_values=blank
        )

    def needs_float64(self, spread: ArrayLike | None = None) -> bool:
        """Whether float32 is too coarse for covariates, marks, or positions of this spread."""
        others = *self.covariates.values(), *self.mark_values.values()
        if spread is None:
            spread = self.spread if self.axis_spreads is None else np.min(self.axis_spreads)
        is_large = any(x is not None and np.any(np.abs(x) > 10_000) for x in others)
        return is_large or needs_float64(self.positions, spread)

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
        kept = {name: getattr(self, name) for name in ("folder", "mark_values", "levels")}
        return as_table(dataclasses.replace(made, **kept), self.word_names, self.columns)

    def with_covariates(self, **covariates: ArrayLike) -> Corpus:
        """The same images with these covariates too, each an array with one row per image.

        A pandas Series is joined to the images' `names` by its index, unless that is a default
        index that matches none of them.
        """
        added = _covariates(self.names, covariates)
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
        kept = with_observations_at(self, chosen)
        return dataclasses.replace(
            as_table(kept, kept.word_names, kept.columns),
            spread=_spread(kept.positions),
            **_layout(lengths),
            **_described(kept.descriptors),
        )


def with_features(corpus: Corpus, is_kept: NDArray[np.bool_]) -> Corpus:
    """The same images, with only some of their features."""
    lengths = np.bincount(corpus.image_index[is_kept], minlength=len(corpus))
    return corpus._with_features(is_kept, lengths)


def with_observations_at(corpus: Corpus, indices: NDArray[Any]) -> Corpus:
    """With each flat array of observations indexed, and nothing else changed to match."""
    fields = "words", "positions", "descriptors", "mark_values"
    flat = {name: getattr(corpus, name) for name in fields}
    return dataclasses.replace(corpus, **jax.tree.map(lambda x: np.asarray(x)[indices], flat))


def with_marks(corpus: Corpus, marks: Mapping[str, Any]) -> Corpus:
    """The corpus with these marks too, each a flat sequence of numbers or of text."""
    values, levels = dict(corpus.mark_values), corpus.mark_levels
    for name, flat in marks.items():
        values[name], levels[name] = frames.coded_mark(name, flat)  # type: ignore[assignment]
    pairs = tuple(sorted(pair for pair in levels.items() if pair[1] is not None))
    return dataclasses.replace(corpus, mark_values=values, levels=pairs)


def as_table(corpus: Corpus, word_names: Sequence[Any], columns: Columns | None) -> Corpus:
    """The corpus with the names of its types, and if there are `columns`, as a table of points."""
    spreads = (
        None if columns is None else np.array([_spread(x[:, None]) for x in corpus.positions.T])
    )
    return dataclasses.replace(
        corpus, word_names=tuple(word_names), columns=columns, axis_spreads=spreads
    )


def measurements(corpus: Corpus, marks: Sequence[str]) -> Any:
    """Each feature's position, followed by its values of these marks."""
    if not marks:
        return corpus.positions
    columns = [corpus.positions, *(corpus.mark_values[name][:, None] for name in marks)]
    is_plain = all(isinstance(column, np.ndarray) for column in columns)
    return (np.hstack if is_plain else jax.numpy.hstack)(columns)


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


def _covariates(names: Sequence[str], stated: Mapping[str, Any]) -> dict[str, Any]:
    joined = {
        key: frames.joined_by_index(rows, names, f"the covariate {key!r}")
        for key, rows in stated.items()
    }
    return checked_covariates(names, joined)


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
