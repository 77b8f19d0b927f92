"""Tempering a product over hundreds of features, which is far too sure of itself.

The temperature is fitted on training images, each scored as if it were new: its fold's features
are taken out of the counts from which Θ̂ is made. That needs no second fit.
"""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.snapshots import conjugate_problem
from sharedparts.model import Corpus
from sharedparts.model.numerics.precision import precision
from sharedparts.recognition.folds import photo_folds
from sharedparts.recognition.scores import Scores, category_scores, check_scorable, weights_by_image
from sharedparts.results import Results

_NUM_FOLDS, _MOST_IMAGES = 5, 250
# With few images or no mistakes the data say little, so log temperature has a normal prior.
_LOG_TEMPERATURES, _PRIOR_SD = np.linspace(-6, 4, 401), 1.5


def probabilities(results: Results, corpus: Corpus, scores: Scores, calibrated: bool) -> Scores:
    """p(category | image) from log likelihoods, with all categories equally likely beforehand."""
    if calibrated:
        scores = tempered(scores, corpus.lengths, temperature_of(results))
    return softmax(scores, axis=1)


def tempered(scores: Scores, lengths: NDArray[Any], temperature: float) -> Scores:
    return scores / np.maximum(temperature * np.sqrt(lengths), 1)[:, None]


def temperature_of(results: Results) -> float:
    """Fitted when it is first needed."""
    if results.temperature is None:
        check_scorable(results)
        results.temperature = fit_temperature(*_held_out_scores(results))
    return results.temperature


def fit_temperature(scores: Scores, truth: NDArray[Any], lengths: NDArray[Any]) -> float:
    """The posterior mode, under a likelihood in which every category counts equally."""
    sizes = np.bincount(truth)[truth]
    weights = len(truth) / max(len(set(truth)), 1) / sizes

    def log_posterior(log_temperature: float) -> float:
        logs = log_softmax(tempered(scores, lengths, np.exp(log_temperature)), axis=1)
        return weights @ logs[np.arange(len(truth)), truth] - (log_temperature / _PRIOR_SD) ** 2 / 2

    return float(np.exp(max(_LOG_TEMPERATURES, key=log_posterior)))


def _held_out_scores(results: Results) -> tuple[Scores, NDArray[Any], NDArray[Any]]:
    corpus = results.task.corpus
    folds = photo_folds(corpus, _NUM_FOLDS)
    scores = np.full((len(corpus), corpus.num_categories), np.nan)
    with precision(results.float64):
        problem = conjugate_problem(results.task.call())
        # Without conjugate counts nothing can be left out, and the prior's temperature stands.
        for fold in np.unique(folds[folds >= 0]) if problem and corpus.num_categories > 1 else ():
            left_out = folds == fold
            states = [
                estimate(problem, assignments, _state(results, chain), None, left_out)
                for chain, assignments in enumerate(np.asarray(results.assignments)[:2])
            ]
            estimates = jax.tree.map(lambda *values: np.stack(values), *states)
            if weights_by_image(results):  # An image must not be compared with its own θ.
                estimates["part_weights"][:, left_out] = 1 / results.task.num_parts
            images = np.flatnonzero(left_out)
            images = np.random.default_rng(fold).permutation(images)[: _MOST_IMAGES // _NUM_FOLDS]
            scores[images] = category_scores(results, corpus[images], estimates=estimates)
    scored = ~np.isnan(scores).any(axis=1)
    return scores[scored], corpus.category_index[scored], corpus.lengths[scored]


def _state(results: Results, chain: int) -> dict[str, Any]:
    return {name: values[chain] for name, values in results.estimates.items()}
