"""Opening any form of data that a user can pass, and turning it into a corpus."""

import copy
import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping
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
from sharedparts.inputs.joining import concatenated
from sharedparts.model import Corpus
from sharedparts.model.corpus import with_provenance
from sharedparts.model.frames import Columns, joined_by_index
from sharedparts.model.matching import matched
from sharedparts.model.validation import distinct_labels, label_indices
from sharedparts.storage.corpusfile import load_corpus
from sharedparts.storage.files import PathName
from sharedparts.storage.netcdf import is_netcdf

Data: TypeAlias = Corpus | PhotoData
Source = Corpus | PhotoList
Kind = Literal["corpus", "corpora", "corpus file", "table", "photos", "listed photos"]


@dataclasses.dataclass(frozen=True)
class Reader:
    """Opens data with one estimator's settings.

    Attributes:
        strict: Whether an unusable photo raises an error.
        progress: Whether to show progress bars.
        features: The user's own feature function, which a corpus file cannot hold.
        columns: The keywords of `Corpus.from_frame`. If they are given, a DataFrame or CSV file is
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
            has_points = self._keywords is not None or {*Columns().used} <= {*data.columns}
            return "table" if has_points else "photos"
        if not isinstance(data, str | os.PathLike):
            return "photos"
        if is_netcdf(data):
            return "corpus file"
        return "photos" if self._keywords is None else "table"

    def frame_of(self, table: pd.DataFrame | PathName) -> pd.DataFrame:
        """Return a table of points as a DataFrame, reading it if it is a file."""
        if isinstance(table, pd.DataFrame):
            return table
        if (path := existing(table)).is_dir():
            raise ValueError(
                f"{path} is a folder, but a table of points was expected. Give a CSV file with "
                "one row per point."
            )
        keywords = (self._keywords or {}).items()
        named = {key: x for key, x in keywords if key not in ("num_words", "categories")}
        return read_points(path, Columns.of({"label": "label"} | named))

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
        wanted = labelled is not False and (labelled or columns.label in frame)
        marks = tuple(name for name in columns.marks if name in frame)
        columns = columns._replace(label=columns.label if wanted else None, marks=marks)
        frame = frame.loc[:, frame.columns.isin(columns.used)]
        if columns.label in frame:  # A table that lacks some labels may hold the rest as numbers.
            known = {str(label): label for label in self.train.categories}
            frame[columns.label] = (
                frame[columns.label].astype(object).map(lambda x: known.get(str(x), x))
            )
        return Corpus.from_frame(frame, **columns._asdict())

    def open_with(self, data: Any, y: Iterable[Hashable] | None, images: PathName | None) -> Source:
        """Open the data with the labels `y` if they are given, and otherwise with its own."""
        if y is None:
            return self.open(data, labelled=None, images=images)
        source = self.open(data, labelled=False, images=images)
        if isinstance(y, str | os.PathLike) or not isinstance(y, Iterable):
            raise ValueError(f"y must hold a label for each image, not {y!r:.60}.")
        if isinstance(y, Mapping):
            if missing := [name for name in names_of(source) if name not in y]:
                raise ValueError(f"y is a dict, and has no label for the image {missing[0]!r}.")
            y = [y[name] for name in names_of(source)]
        if isinstance(source, Corpus) and source.columns:
            y = joined_by_index(y, source.names, "y")
        labels = np.asarray(y if hasattr(y, "shape") else [*y], object).ravel().tolist()
        if len(labels) != len(source):
            raise ValueError(f"There are {len(source)} images but {len(labels)} labels in y.")
        known = distinct_labels(names_of(source), labels, None)
        if isinstance(source, PhotoList):
            return PhotoList(source.paths, labels)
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
        return source


def check_known_labels(source: Source, categories: tuple[object, ...]) -> None:
    """Refuse a label that the model lacks, before any photo is described."""
    labels = source.labels.tolist() if isinstance(source, Corpus) else source.labels
    for name, label in zip(names_of(source), labels or [], strict=True):
        if label not in categories:
            raise ValueError(
                f"Image {name}: unknown label {label!r}. The categories are {list(categories)}."
            )


def names_of(source: Source) -> list[str]:
    return list(source.names if isinstance(source, Corpus) else source.paths)
