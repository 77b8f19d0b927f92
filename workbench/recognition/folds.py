"""Folds of the training photos, for scoring each as if it were new."""

import numpy as np
from numpy.typing import NDArray

from sharedparts.model import Corpus


def photo_folds(corpus: Corpus, num_folds: int) -> NDArray[np.intp]:
    """A photo and its mirror image share a name, and so a fold. A lone photo has none: -1."""
    folds, names = np.full(len(corpus), -1), np.array(corpus.names)
    for category in range(corpus.num_categories):
        members = corpus.category_index == category
        distinct, photo = np.unique(names[members], return_inverse=True)
        if len(distinct) > 1:
            folds[members] = (photo + category) % num_folds
    return folds
