"""The default threshold of each category, from the training photos' words."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedparts.model import Corpus
from sharedparts.model.clutter import score_map
from sharedparts.targets import Target, background_words, make_target, targets_of

_SHARE_OF_TYPICAL, _BACKGROUND_QUANTILE = 0.4, 0.98
_NUM_FOLDS, _PHOTOS_A_FOLD, _MOST_BACKGROUND_PHOTOS = 4, 8, 50


def default_thresholds(run: Any) -> NDArray[np.float64]:
    """A share of a typical object's score, raised above nearly all of the background photos'."""
    if "thresholds" not in run._cache:
        thresholds = _SHARE_OF_TYPICAL * typical_scores(run)
        if run.background_ is not None:
            photos = run.background_.corpus.subsample(images_per_category=_MOST_BACKGROUND_PHOTOS)
            scores = [_best_scores(target, photos) for target in targets_of(run)]
            thresholds = np.maximum(thresholds, np.quantile(scores, _BACKGROUND_QUANTILE, axis=1))
        run._cache["thresholds"] = thresholds
    return run._cache["thresholds"]


def typical_scores(run: Any) -> NDArray[np.float64]:
    """The median score of each category's training photos, each scored as if it were new."""
    corpus, background = run.corpus_, background_words(run)
    folds = _folds(corpus)
    scores: list[list[float]] = [[] for _ in corpus.categories]
    for fold in np.unique(folds):
        estimates = _without(run, folds == fold) if fold >= 0 else run.estimates_
        for category in np.unique(corpus.category_index[folds == fold]):
            target = make_target(corpus, estimates, category, background)
            photos = corpus[(folds == fold) & (corpus.category_index == category)]
            scores[category] += _best_scores(
                target, photos.subsample(images_per_category=_PHOTOS_A_FOLD)
            )
    return np.array([np.median(own) for own in scores])


def _best_scores(target: Target, photos: Corpus) -> list[float]:
    """The highest score in each photo, at the size at which it was described."""
    sizes = photos.image_sizes
    units = [photos.vocabulary.resize_factor(*size) * np.sqrt(np.prod(size)) for size in sizes]
    points = photos.positions * np.take(units, photos.image_index)[:, None]
    return [
        score_map(target.template, photos.words[start:end], points[start:end]).scores.max(initial=0)
        for start, end in pairwise(photos.offsets)
    ]


def _folds(corpus: Corpus) -> NDArray[np.intp]:
    """A photo and its mirror image share a name, and so a fold. A lone photo has none: -1."""
    folds, names = np.full(len(corpus), -1), np.array(corpus.names)
    for category in range(corpus.num_categories):
        members = corpus.category_index == category
        distinct, photo = np.unique(names[members], return_inverse=True)
        if len(distinct) > 1:
            folds[members] = (photo + category) % _NUM_FOLDS
    return folds


def _without(run: Any, left_out: NDArray[np.bool_]) -> dict[str, Any]:
    """Θ̂ with those photos' words taken out of φ̂, which is where a fit remembers its photos."""
    corpus, assignments = run.corpus_, run.assignments_[:2]
    estimates = {name: site[: len(assignments)] for name, site in run.estimates_.items()}
    kept = ~left_out[corpus.image_index]
    counts = np.zeros(estimates["word_probs"].shape)
    bank = [corpus.category_index[corpus.image_index[kept]]] if counts.ndim == 4 else []
    for state, parts in enumerate(assignments):
        np.add.at(counts[state], (*bank, parts[kept], corpus.words[kept]), 1)
        counts[state] += estimates["beta"][state] if "beta" in estimates else run.priors_.beta
    return estimates | {"word_probs": counts / counts.sum(axis=-1, keepdims=True)}
