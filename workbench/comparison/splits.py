"""The training and test corpora that all rows of a comparison share."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from sharedparts.estimator import SharedParts, reader_of
from sharedparts.features.listing import PhotoList
from sharedparts.fitting.sampling import training_corpus
from sharedparts.inputs.data import Data, Source, check_known_labels, for_use
from sharedparts.model import Corpus
from sharedparts.recognition.folds import photo_folds
from sharedparts.runs.settings import needs_descriptors


def corpus_pairs(
    estimators: list[SharedParts], train: Data, test: Data | None, folds: int | None
) -> list[tuple[Corpus, Corpus]]:
    """Return one pair of training and test corpora per fold.

    Photos are split before their features are extracted, so that no vocabulary is learned from
    held-out photos.
    """
    first, reader = estimators[0], reader_of(dataclasses.replace(estimators[0]))
    source = for_use(reader.open(train, labelled=True), training=True)
    vocabularies = [
        (x.num_words, x.features or "dense-sift", x.mirror, needs_descriptors(x))
        for x in estimators
    ]
    if isinstance(source, PhotoList) and any(each != vocabularies[0] for each in vocabularies):
        raise ValueError(
            "The estimators differ in num_words, features, mirror or their use of descriptors, "
            "and likelihoods of different data cannot be compared. Give them the same values of "
            "these settings, or fit each one and compare their accuracy with `evaluate`."
        )

    def described(source: Source, held_out: Source) -> tuple[Corpus, Corpus]:
        corpus = training_corpus(first, source)
        check_known_labels(held_out, corpus.categories)
        return corpus, reader.in_words_of(corpus, held_out).with_categories(corpus.categories)

    if test is not None:
        return [described(source, for_use(reader.open(test, labelled=True), training=False))]
    return [described(*pair) for pair in _splits(source, folds)]


def _splits(source: Source, num_folds: int | None) -> Iterator[tuple[Source, Source]]:
    if isinstance(source, PhotoList):
        blank = np.zeros((len(source), 0))
        photos = Corpus.from_arrays(blank, blank, source.labels, names=source.paths)
        for pair in _corpus_splits(photos, num_folds):
            train, test = (PhotoList(list(part.names), part.labels.tolist()) for part in pair)
            yield train, test
    else:
        yield from _corpus_splits(source, num_folds)


def _corpus_splits(corpus: Corpus, num_folds: int | None) -> list[tuple[Corpus, Corpus]]:
    if num_folds is None:
        return [corpus.split()]
    folds = photo_folds(corpus, num_folds)
    if len({*folds} - {-1}) < num_folds:
        raise ValueError(
            f"There are too few images in each category for {num_folds} folds. Use fewer folds, "
            "or add images."
        )
    return [(corpus[folds != fold], corpus[folds == fold]) for fold in range(num_folds)]
