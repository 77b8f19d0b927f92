"""Refusing to score a group of which other rows were trained on."""

import numpy as np

from sharedparts.model import Corpus
from sharedparts.model.corpus import sorted_features


def check_groups_are_whole(train: Corpus, new: Corpus) -> None:
    """Raise an error if a new group of a table has a training group's name, but other points."""
    if not (train.columns and {*train.names} & {*new.names}):
        return
    known, given = _points_by_group(train), _points_by_group(new)
    for name in (name for name in new.names if name in known):
        if known[name].shape != given[name].shape or not np.allclose(known[name], given[name]):
            raise ValueError(
                f"The group {name!r} was trained on with other rows, so its score would be too "
                "optimistic. Split the table by group, as in cross_val_score(..., cv=GroupKFold(), "
                "groups=...). If it is another group of the same name, rename it."
            )


def _points_by_group(corpus: Corpus) -> dict[str, np.ndarray]:
    points = np.split(corpus.positions[sorted_features(corpus)], corpus.offsets[1:-1])
    return dict(zip(corpus.names, points, strict=True))
