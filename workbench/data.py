"""From whatever a user gives as data to a corpus in the right vocabulary."""

import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from sharedparts.features import FeatureType
from sharedparts.features.listing import PhotoList, find_photos, labelled_photos, training_photos
from sharedparts.files import PathName
from sharedparts.model import Corpus
from sharedparts.storage.corpusfile import load_corpus
from sharedparts.storage.netcdf import is_netcdf

Data = Corpus | PathName | Iterable[PathName] | PhotoList
Source = Corpus | PhotoList


@dataclasses.dataclass(frozen=True)
class Reader:
    """How one estimator opens data. `features` is a user's own function, which files lack."""

    strict: bool
    progress: bool
    features: FeatureType | None = None

    def open(self, data: Any, *, labelled: bool | None) -> Source:
        """A corpus, or photos not yet described. With `labelled` None, labels are optional."""
        is_path = isinstance(data, str | os.PathLike)
        if is_path and is_netcdf(data):
            data = load_corpus(data, features=self.features)
        if isinstance(data, Corpus):
            if data.positions is None:
                raise ValueError("This corpus has no observations.")
            if labelled and not data.categories:
                raise ValueError("This corpus has no labels, which are needed here.")
            return data
        if isinstance(data, PhotoList):
            return data
        if not is_path and (labelled or not isinstance(data, Iterable)):
            raise ValueError(
                "Expected a folder with one subfolder a category, a CSV of paths and labels, or a "
                f"corpus, not {data!r:.60}."
            )
        lister = {True: labelled_photos, False: find_photos, None: training_photos}[labelled]
        return lister(data, strict=self.strict)

    def in_words_of(self, train: Corpus, source: Source, mirror: bool = False) -> Corpus:
        """Other images in the training corpus's vocabulary. `mirror` applies to photos."""
        if isinstance(source, PhotoList):
            if train.vocabulary is None:
                raise ValueError(
                    "The training corpus was not made from photos, so it has no vocabulary to "
                    "describe photos with. Pass a Corpus."
                )
            vocabulary = copy.copy(train.vocabulary)
            vocabulary.strict, vocabulary.progress = self.strict, self.progress
            return vocabulary.transform(source, mirror=mirror)
        if source.num_entries != train.num_entries or (source.words is None) != (
            train.words is None
        ):
            raise ValueError(
                f"This is a {source}, and the run was fitted to a {train}. Make both in one way, "
                "with the same Vocabulary or with `extract --vocabulary`."
            )
        known = source.words is None or source.words.max(initial=0) < train.num_words
        if source.vocabulary is None and known:
            # A hand-made corpus may just lack the last few words.
            return dataclasses.replace(
                source, num_words=train.num_words, vocabulary=train.vocabulary
            )
        if source.num_words != train.num_words or train.vocabulary not in (None, source.vocabulary):
            raise ValueError(
                f"This corpus has another vocabulary ({source.num_words} words) than the training "
                f"corpus ({train.num_words} words), so its words mean other things. Make it with "
                "the same Vocabulary, or with `extract --vocabulary`."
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
