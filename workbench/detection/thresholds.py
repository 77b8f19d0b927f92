"""The default threshold of each category, from the training photos' words."""

import dataclasses
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import gumbel_r

from sharedparts.detection.targets import Target, background_words, make_target, targets_of
from sharedparts.model import Corpus
from sharedparts.model.scoring.windows import score_map
from sharedparts.recognition.folds import photo_folds

_SHARE_OF_TYPICAL = 0.4
_FALSE_ALARMS = 0.02  # In clutter of a training photo's size, over all categories.
_NUM_FOLDS, _PHOTOS_A_FOLD, _MOST_CLUTTER_PHOTOS = 4, 8, 50


def default_thresholds(run: Any) -> NDArray[np.float64]:
    """The higher of a share of a typical object's score and a score that clutter seldom gets."""
    if "thresholds" not in run._cache:
        run._cache["thresholds"] = np.maximum(
            _SHARE_OF_TYPICAL * typical_scores(run), clutter_scores(run)
        )
    return run._cache["thresholds"]


def clutter_scores(run: Any) -> NDArray[np.float64]:
    """A high quantile of the best score in a photo of clutter, by a Gumbel fit to the moments."""
    corpus = run.corpus_ if run.background_ is None else run.background_.corpus
    photos = corpus[np.random.default_rng(0).permutation(len(corpus))[:_MOST_CLUTTER_PHOTOS]]
    if run.background_ is None:  # The objects' own words, in the wrong places, stand in.
        photos = dataclasses.replace(photos, positions=-photos.positions)
    scores = np.array([_best_scores(target, photos) for target in targets_of(run)])
    rarely = gumbel_r.isf(_FALSE_ALARMS / len(scores))
    return scores.mean(axis=1) + scores.std(axis=1) * (rarely - gumbel_r.mean()) / gumbel_r.std()


def typical_scores(run: Any) -> NDArray[np.float64]:
    """The median score of each category's training photos, each scored as if it were new."""
    corpus, background = run.corpus_, background_words(run)
    folds = photo_folds(corpus, _NUM_FOLDS)
    scores: list[list[float]] = [[] for _ in corpus.categories]
    for fold in np.unique(folds):
        can_leave_out = fold >= 0 and run.assignments_ is not None
        estimates = _without(run, folds == fold) if can_leave_out else run.estimates_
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


def _without(run: Any, left_out: NDArray[np.bool_]) -> dict[str, Any]:
    """Θ̂ with those photos' words taken out of φ̂, which is where a fit remembers its photos."""
    corpus, assignments = run.corpus_, run.assignments_[:2]
    estimates = {name: site[: len(assignments)] for name, site in run.estimates_.items()}
    word_probs = np.array(estimates["word_probs"], float)
    bank = [corpus.category_index[corpus.image_index]] if word_probs.ndim == 4 else []
    for state, parts in enumerate(assignments):
        cells = np.ravel_multi_index((*bank, parts, corpus.words), word_probs.shape[1:])
        counts, removed = (
            np.bincount(some, minlength=word_probs[state].size).reshape(word_probs.shape[1:])
            for some in (cells, cells[left_out[corpus.image_index]])
        )
        beta = estimates["beta"][state] if "beta" in estimates else run.priors_.beta
        word_probs[state] *= 1 - removed / (counts + beta)
    return estimates | {"word_probs": word_probs / word_probs.sum(axis=-1, keepdims=True)}
