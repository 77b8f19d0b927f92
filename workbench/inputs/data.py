"""Opening any form of data that a user can pass, and turning it into a corpus."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from sharedparts.features import FeatureType
from sharedparts.features.annotations.annotated import (
    IMAGES_NEED_ANNOTATIONS,
    annotated_photos,
    scenes_in,
)
from sharedparts.features.in_memory import is_one_picture
from sharedparts.features.listing import (
    PhotoData,
    PhotoList,
    existing,
    labelled_photos,
    training_photos,
)
from sharedparts.features.points import read_points
from sharedparts.features.table_files import is_table_file, read_file
from sharedparts.inputs.joining import concatenated
from sharedparts.model import Corpus, frames
from sharedparts.model.corpus import with_marks, with_provenance
from sharedparts.model.frames import Columns, as_pandas, heading_key, indices_of, joined_by_name
from sharedparts.model.matching import matched
from sharedparts.model.validation import distinct_labels, label_indices
from sharedparts.storage.corpusfile import load_corpus
from sharedparts.storage.files import PathName
from sharedparts.storage.netcdf import is_netcdf

Data: TypeAlias = Corpus | PhotoData
Source = Corpus | PhotoList
Kind = Literal["corpus", "corpora", "corpus file", "table", "photos", "listed photos"]

# Each point's row number travels as a mark, so that it survives sorting and filtering.
_ROW = "<row>"
_MOST_UNSEEN_WORDS = 0.2


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens data with one estimator's settings.

    Attributes:
        strict: Whether an unusable photo raises an error.
        progress: Whether to show progress bars.
        features: The user's own feature function, which a corpus file cannot hold.
        columns: The keywords of `Corpus.from_frame`. If they are given, a frame or a table file is
            read as a table of points.
        train: The training corpus, once there is one.
    """

    strict: bool
    progress: bool
    features: FeatureType | None = None
    columns: Mapping[str, Any] | None = None
    train: Corpus | None = None

    def open(self, data: Any, *, labelled: bool | None, images: PathName | None = None) -> Source:
        """Return a corpus, or a list of photos whose features have not been extracted yet.

        `labelled` is True if labels are required, False if they are ignored, and None if they are
        optional. Annotations give their whole photos if labels are ignored, and otherwise their
        boxes.
        """
        data = as_pandas(data)
        kind = self.kind_of(data)
        if images is not None and kind != "photos":
            raise ValueError(IMAGES_NEED_ANNOTATIONS)
        match kind:
            case "listed photos":
                return data
            case "photos":
                return self._photos(data, labelled, images)
            case "table":
                corpus = self._points(self.frame_of(data), labelled)
            case "corpus file":
                corpus = load_corpus(data, features=self.features)
            case "corpora":
                corpus = concatenated(data)
            case "corpus":
                corpus = data
        if corpus.positions is None:
            raise ValueError(
                "This corpus has no observations. Pass a corpus that holds its features' "
                "appearances and positions."
            )
        if labelled and not corpus.categories:
            raise ValueError(
                "This corpus has no labels, which are needed here. Make it from data with one "
                "label per image."
            )
        return corpus

    def kind_of(self, data: Any) -> Kind:
        """Decide what the data is, and so which reader it goes to."""
        if isinstance(data, Corpus):
            return "corpus"
        if isinstance(data, PhotoList):
            return "listed photos"
        if isinstance(data, list) and data and all(isinstance(x, Corpus) for x in data):
            return "corpora"  # scikit-learn splits a corpus into such a list.
        if isinstance(data, pd.DataFrame):
            return "table" if self._keywords is not None or _has_points(data.columns) else "photos"
        paths = data if isinstance(data, list | tuple) and data else [data]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            return "photos"
        if paths is not data and is_netcdf(data):
            return "corpus file"
        first = Path(paths[0]).expanduser()
        if self._keywords is None and is_table_file(first) and first.is_file():
            return "table" if _has_points(read_file(first, _has_points).columns) else "photos"
        return "photos" if self._keywords is None else "table"

    def frame_of(self, table: Any) -> pd.DataFrame:
        """Return a table of points as a DataFrame, reading it if it is one file or several."""
        if isinstance(table, pd.DataFrame):
            return table
        keywords = (self._keywords or {}).items()
        named = {key: x for key, x in keywords if key not in ("num_words", "categories")}
        columns, tables = Columns.of({"label": "label"} | named), []
        for path in map(existing, table if isinstance(table, list | tuple) else [table]):
            if path.is_dir():
                raise ValueError(
                    f"{path} is a folder, but a table of points was expected. Give a file with one "
                    "row per point."
                )
            tables.append(read_points(path, columns))
        return tables[0] if len(tables) == 1 else _one_after_another(tables, columns)

    def per_point(self, data: Any, describe: Callable[[Corpus], pd.DataFrame]) -> pd.DataFrame:
        """Describe each feature of new data. The result for a table has its index and its order."""
        assert self.train is not None
        data = as_pandas(data)
        if self.kind_of(data) != "table":
            return describe(self.in_words_of(self.train, self.open(data, labelled=False)))
        table = self.frame_of(data)
        rows = np.argsort(self._groups_in(table), kind="stable")
        corpus = self.in_words_of(self.train, with_marks(self._points(table, False), {_ROW: rows}))
        rows = corpus.mark_values.pop(_ROW).astype(int)
        index = table.index.droplevel(1) if "file" in table.attrs else table.index
        return describe(corpus).set_axis(rows).reindex(range(len(table))).set_axis(index)

    def _groups_in(self, table: pd.DataFrame) -> np.ndarray:
        columns = Columns.of({"image": (self._keywords or {}).get("image")})
        columns = columns._replace(word=None, position=())
        table = frames.with_headings(table, columns.used)
        used = table.columns.isin(columns.used)
        return frames.groups_in(
            frames.tidied(table.loc[:, used] if used.any() else table, columns), columns
        )[0]

    @property
    def _keywords(self) -> Mapping[str, Any] | None:
        if self.train is not None and self.train.columns is not None:
            return self.train.columns._asdict()
        return self.columns

    def _photos(self, data: Any, labelled: bool | None, images: PathName | None) -> PhotoList:
        if labelled is not False and (boxes := annotated_photos(data, images, strict=self.strict)):
            return boxes
        is_listed = not labelled and (isinstance(data, Iterable) or is_one_picture(data))
        if not (is_listed or isinstance(data, str | os.PathLike | pd.DataFrame)):
            raise ValueError(
                "Expected a folder with one subfolder per category, a table of paths and labels, "
                f"annotations or a corpus, not {data!r:.60}."
            )
        if labelled is False:
            return scenes_in(data, images, strict=self.strict)
        return (labelled_photos if labelled else training_photos)(data, strict=self.strict)

    def _points(self, frame: pd.DataFrame, labelled: bool | None) -> Corpus:
        """Turn a table of points into a corpus.

        After a fit, a new table may lack the label and the marks, and its unused columns are
        dropped without a warning.
        """
        if self.train is None:
            return Corpus.from_frame(frame, **self._keywords or {})
        others = tuple(self.train.covariates), tuple(self.train.mark_values)
        columns = self.train.columns or Columns("image", "word", ("x", "y"), "label", *others)
        frame = frames.with_headings(frame, columns.used)
        wanted = labelled is not False and (labelled or columns.label in frame)
        marks = tuple(name for name in columns.marks if name in frame)
        columns = columns._replace(label=columns.label if wanted else None, marks=marks)
        frame = frame.loc[:, frame.columns.isin(columns.used)]
        return self._with_known_labels(Corpus.from_frame(frame, **columns._asdict()))

    def _with_known_labels(self, corpus: Corpus) -> Corpus:
        """Spell the labels as in training, since a table may hold them as numbers or as text."""
        known = self.train.categories if self.train else ()
        indices = indices_of(corpus.categories, known)
        if not len(indices) or (indices < 0).any() or len(set(indices)) < len(indices):
            return corpus
        return dataclasses.replace(corpus, categories=tuple(known[index] for index in indices))

    def open_with(self, data: Any, y: Any, images: PathName | None) -> Source:
        """Open the data with the labels `y` if they are given, and otherwise with its own."""
        if y is None:
            return self.open(data, labelled=None, images=images)
        if isinstance(y, str | os.PathLike) or not isinstance(y, Iterable):
            raise ValueError(f"y must hold a label for each image, not {y!r:.60}.")
        data, order = as_pandas(data), frames.ordered_levels(y)
        y = y if isinstance(y, Mapping) or hasattr(y, "shape") else list(y)
        is_table = self.kind_of(data) == "table"
        data = self.frame_of(data) if is_table else data
        source = self.open(data, labelled=False, images=images)
        names = names_of(source)
        if is_table and len(y) == len(data) > len(source) and not isinstance(y, Mapping):
            y = frames.one_per_group(_per_row(y, data), self._groups_in(data), names, "labels")
        elif isinstance(y, Mapping) or (isinstance(source, Corpus) and source.columns):
            y = joined_by_name(y, names, "y", is_table=True)
        labels = np.asarray(y, object).ravel().tolist()
        if len(labels) != len(source):
            raise ValueError(
                f"There are {len(source)} {'groups' if is_table else 'images'} but {len(labels)} "
                "labels in y."
            )
        known = distinct_labels(names, labels, order)
        if isinstance(source, PhotoList):
            return PhotoList(source.paths, labels, split_of=source.split_of)
        indices = label_indices(source.names, labels, known)
        return dataclasses.replace(source, category_index=indices, categories=known)

    def in_words_of(self, train: Corpus, source: Source, mirror: bool = False) -> Corpus:
        """Express images in the training corpus's vocabulary. `mirror` applies only to photos."""
        if isinstance(source, PhotoList):
            if train.vocabulary is None:
                raise ValueError(
                    "The training corpus was not made from photos, so it has no vocabulary to "
                    "describe photos with. Pass a Corpus."
                )
            vocabulary = copy.copy(train.vocabulary)
            vocabulary.strict, vocabulary.progress = self.strict, self.progress
            return matched(vocabulary.transform(source, mirror=mirror), train)
        source = matched(source, train)
        if source.num_entries != train.num_entries or (source.words is None) != (
            train.words is None
        ):
            raise ValueError(
                f"This is a {source}, and the run was fitted to a {train}. Both must have the "
                "same kind of words or descriptors. Make them with the same Vocabulary or with "
                "`extract --vocabulary`."
            )
        known = source.words is None or source.words.max(initial=0) < train.num_words
        if source.vocabulary is None and known:
            # A hand-made corpus may just lack the last few words.
            source = with_provenance(source, vocabulary=train.vocabulary)
            return dataclasses.replace(source, num_words=train.num_words)
        if source.num_words != train.num_words or train.vocabulary not in (None, source.vocabulary):
            raise ValueError(
                f"This corpus has another vocabulary ({source.num_words} words) than the training "
                f"corpus ({train.num_words} words), so the same word number means different "
                "things in the two. Make it with the same Vocabulary, or with `extract "
                "--vocabulary`."
            )
        _check_words_were_seen(train, source)
        return source


def for_use(source: Source, training: bool) -> Source:
    """Keep the photos of the training splits, or of the held-out ones, if the data has both."""
    return source.for_use(training) if isinstance(source, PhotoList) else source


def _has_points(header: Iterable[Any]) -> bool:
    return {*Columns().used} <= {*map(heading_key, header)}


def _per_row(y: Any, table: pd.DataFrame) -> np.ndarray:
    """Return one label per row of the table, matching a pandas object by its index."""
    if hasattr(y, "iloc") and "file" not in table.attrs and not y.index.equals(table.index):
        if not (y.index.is_unique and table.index.isin(y.index).all()):
            raise ValueError(
                "y has a label per row, but not the table's index. Give it that index, or name "
                "the column of labels in columns."
            )
        y = y.loc[table.index]
    return np.asarray(y, object).ravel()


def _one_after_another(tables: list[pd.DataFrame], columns: Columns) -> pd.DataFrame:
    group = list(columns.group)
    keys = pd.concat([table.filter(group).astype(str).drop_duplicates() for table in tables])
    if keys.duplicated().any():
        raise ValueError(
            f"The group {keys[keys.duplicated()].iloc[0].tolist()} is in several of these files. "
            "If it is one group, join the files. Otherwise give them one at a time."
        )
    joined = pd.concat(tables, ignore_index=True)
    joined.attrs = {}
    return joined


def _check_words_were_seen(train: Corpus, new: Corpus) -> None:
    """Refuse a split that was made after a vocabulary had learned words for single photos."""
    if new.words is None or not getattr(getattr(new.vocabulary, "features_", None), "context", 0):
        return
    if (share := np.mean(~np.isin(new.words, train.words))) > _MOST_UNSEEN_WORDS:
        raise ValueError(
            f"{share:.0%} of these features have words that no training photo has. DINOv2's words "
            "belong to the photos that the vocabulary was learned from, so split the photos before "
            "extracting them, and learn the vocabulary from the training photos alone."
        )


def check_known_labels(source: Source, categories: tuple[object, ...]) -> None:
    """Refuse a label that the model lacks, before any photo is described."""
    labels = source.labels.tolist() if isinstance(source, Corpus) else source.labels
    for name, label in zip(names_of(source), labels or [], strict=True):
        if label not in categories:
            raise ValueError(
                f"{name!r} has the unknown label {label!r}. The categories are {list(categories)}."
            )


def names_of(source: Source) -> list[str]:
    return list(source.names if isinstance(source, Corpus) else source.paths)
