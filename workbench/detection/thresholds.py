"""Choosing each category's default detection threshold from the training data."""

import dataclasses
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from numpyro.distributions import Distribution
from scipy.stats import gumbel_r

from sharedparts.detection.search_settings import learn_search_settings
from sharedparts.detection.targets import Target, background_words, make_target, targets_of
from sharedparts.model import Corpus, Priors
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.windows import score_map
from sharedparts.recognition.folds import photo_folds
from sharedparts.runs.results import Results

_SHARE_OF_TYPICAL = 0.4
# The false alarm rate per clutter photo of the training size, over all categories.
_FALSE_ALARMS = 0.02
_NUM_FOLDS, _PHOTOS_A_FOLD, _MOST_CLUTTER_PHOTOS = 4, 8, 50


def default_thresholds(results: Results) -> NDArray[np.float64]:
    """Return each category's default threshold.

    It is a fixed fraction of a typical object's score. Unless the run was trained on annotations,
    it is raised if necessary to a score that clutter rarely reaches.
    """
    if "thresholds" not in results.cache:
        thresholds = _SHARE_OF_TYPICAL * typical_scores(results)
        # Regions outside annotated boxes are not reliable clutter, since they may hold unmarked
        # objects.
        if not learn_search_settings(results.task.corpus).annotated:
            thresholds = np.maximum(thresholds, clutter_scores(results))
        results.cache["thresholds"] = thresholds
    return results.cache["thresholds"]


def clutter_scores(results: Results) -> NDArray[np.float64]:
    """Estimate a high quantile of the best score in a clutter photo, for each category.

    The quantile is that of a Gumbel distribution fitted by the method of moments.
    """
    corpus = results.task.corpus if results.clutter is None else results.clutter
    photos = corpus[np.random.default_rng(0).permutation(len(corpus))[:_MOST_CLUTTER_PHOTOS]]
    # Without clutter photos, use the training features with their positions negated.
    if results.clutter is None:
        photos = dataclasses.replace(photos, positions=-photos.positions)
    scores = np.array([_best_scores(target, photos) for target in targets_of(results)])
    rarely = gumbel_r.isf(_FALSE_ALARMS / len(scores))
    return scores.mean(axis=1) + scores.std(axis=1) * (rarely - gumbel_r.mean()) / gumbel_r.std()


def typical_scores(results: Results) -> NDArray[np.float64]:
    """Return the median cross-validated score of each category's training photos."""
    corpus, background = results.task.corpus, background_words(results)
    folds = photo_folds(corpus, _NUM_FOLDS)
    scores: list[list[float]] = [[] for _ in corpus.categories]
    for fold in np.unique(folds):
        can_leave_out = fold >= 0 and results.assignments is not None
        estimates = _without(results, folds == fold) if can_leave_out else results.parameters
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


def _without(results: Results, left_out: NDArray[np.bool_]) -> Parameters:
    """Return Θ̂ with the held-out photos' words removed from the word probabilities φ̂.

    Those probabilities are where a fit overfits its training photos.
    """
    assert results.assignments is not None
    corpus, assignments = results.task.corpus, results.assignments[:2]
    estimates = take(results.parameters, slice(len(assignments)))
    word_probs = np.array(estimates.word_probs, float)
    banks = corpus.category_index[corpus.image_index] * (word_probs.shape[1] > 1)
    for state, parts in enumerate(assignments):
        cells = np.ravel_multi_index((banks, parts, corpus.words), word_probs.shape[1:])
        counts, removed = (
            np.bincount(some, minlength=word_probs[state].size).reshape(word_probs.shape[1:])
            for some in (cells, cells[left_out[corpus.image_index]])
        )
        beta = results.task.priors.beta if estimates.beta is None else estimates.beta[state]
        # An edited model may not expose its learned β. Any small value then gives an equally good
        # threshold.
        word_probs[state] *= 1 - removed / (
            counts + (Priors.beta if isinstance(beta, Distribution) else beta)
        )
    return estimates._replace(word_probs=word_probs / word_probs.sum(axis=-1, keepdims=True))
