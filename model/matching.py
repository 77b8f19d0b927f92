"""Recoding new data so that its types, axes and marks match those of the training corpus."""

import dataclasses
import warnings

import numpy as np

from sharedparts.model.corpus import Corpus, with_features, with_provenance
from sharedparts.model.frames import indices_of


def matched(new: Corpus, train: Corpus) -> Corpus:
    """Recode `new` to use the training corpus's types, axes and marks, matching them by name.

    A mark that `new` lacks is treated as missing. Points of a type that was not seen in training
    are dropped, with a warning.
    """
    new = _with_marks_of(_with_axes_of(new, train), train)
    if not (new.word_names or train.word_names):
        return new
    ours, theirs = (x.word_names or range(x.num_words) for x in (train, new))
    if not (new.word_names and train.word_names) and str in (type(ours[0]), type(theirs[0])):
        named, other = ("training", "new") if train.word_names else ("new", "training")
        raise ValueError(
            f"The points' types have names in the {named} data, but are only integer codes in the "
            f"{other} data, so they cannot be matched. Give both tables the types themselves, and "
            "not their codes."
        )
    words = indices_of(theirs, ours)[new.words]
    unseen = [theirs[code] for code in np.unique(new.words[words < 0])]
    if len(words) and (words < 0).all():
        raise ValueError(
            f"No type in the new data was seen in training. The new types include {unseen[:3]}, "
            f"and the training types include {list(ours[:3])}. Give the types themselves, and not "
            "their codes."
        )
    if unseen:
        warnings.warn(
            f"{(words < 0).sum()} points are left out, because their types were not seen in "
            f"training: {unseen}.",
            stacklevel=2,
        )
    new = dataclasses.replace(new, words=words, num_words=train.num_words)
    return with_features(with_provenance(new, word_names=train.word_names), words >= 0)


def _with_axes_of(new: Corpus, train: Corpus) -> Corpus:
    """Axes that have the same names in another order are put in the training order."""
    ours, theirs = train.axis_names, new.axis_names
    if ours == theirs or sorted(map(str, ours)) != sorted(map(str, theirs)):
        return new
    positions = new.positions[:, [theirs.index(name) for name in ours]]
    return with_provenance(dataclasses.replace(new, positions=positions), columns=train.columns)


def _with_marks_of(new: Corpus, train: Corpus) -> Corpus:
    values = dict.fromkeys(train.mark_values, np.full(new.num_features, np.nan)) | new.mark_values
    for name in train.mark_values.keys() & new.mark_values.keys():
        ours, theirs = (corpus.mark_levels.get(name) for corpus in (train, new))
        present = ~np.isnan(given := values[name])
        if ours == theirs or not present.any():
            continue
        if ours is None:
            raise ValueError(
                f"The mark {name!r} held numbers in training, but holds text in the new data. "
                "Convert it to numbers, with NaN for a missing value."
            )
        distinct, codes = np.unique(given[present], return_inverse=True)
        names = [x if theirs is None else theirs[int(x)] for x in distinct.tolist()]
        indices, values[name] = indices_of(names, ours), np.full(new.num_features, np.nan)
        values[name][present] = np.where(indices < 0, np.nan, indices)[codes]
        if unseen := [level for level, index in zip(names, indices, strict=True) if index < 0]:
            warnings.warn(
                f"The levels {unseen} of the mark {name!r} were not seen in training, and are "
                "treated as missing.",
                stacklevel=3,
            )
    own = {name: x for name, x in new.levels if name not in train.mark_values}
    levels = tuple(sorted((own | train.mark_levels).items()))
    return dataclasses.replace(new, mark_values=values, levels=levels)
