"""Tempering a product over hundreds of features, which is far too sure of itself.

The temperature is fitted on training images, each scored as if it were new: its fold's features
are taken out of the counts from which Θ̂ is made. That needs no second fit.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.numerics.plane import stacked, take
from sharedparts.model.numerics.precision import precision
from sharedparts.recognition.folds import photo_folds
from sharedparts.recognition.scores import Scores, check_tells_categories_apart
from sharedparts.results import Results

Counts = NDArray[np.integer]

_NUM_FOLDS, _MOST_IMAGES = 5, 250
# With few images or no mistakes the data say little, so log temperature has a normal prior.
_LOG_TEMPERATURES, _PRIOR_SD = np.linspace(-6, 4, 401), 1.5


def probabilities(results: Results, corpus: Corpus, scores: Scores, calibrated: bool) -> Scores:
    """p(category | image) from log likelihoods, with all categories equally likely beforehand."""
    check_tells_categories_apart(results)
    if calibrated:
        scores = tempered(scores, corpus.lengths, temperature_of(results))
    return softmax(scores, axis=1)


def tempered(scores: Scores, lengths: Counts, temperature: float) -> Scores:
    return scores / np.maximum(temperature * np.sqrt(lengths), 1)[:, None]


def temperature_of(results: Results) -> float:
    """Fitted when it is first needed."""
    if results.temperature is None:
        results.temperature = fit_temperature(*_held_out_scores(results))
    return results.temperature


def fit_temperature(scores: Scores, truth: Counts, lengths: Counts) -> float:
    """The posterior mode, under a likelihood in which every category counts equally."""
    sizes = np.bincount(truth)[truth]
    weights = len(truth) / max(len(set(truth)), 1) / sizes

    def log_posterior(log_temperature: float) -> float:
        logs = log_softmax(tempered(scores, lengths, np.exp(log_temperature)), axis=1)
        return weights @ logs[np.arange(len(truth)), truth] - (log_temperature / _PRIOR_SD) ** 2 / 2

    return float(np.exp(max(_LOG_TEMPERATURES, key=log_posterior)))


def _held_out_scores(results: Results) -> tuple[Scores, Counts, Counts]:
    corpus, scorer = results.task.corpus, results.scorer()
    folds = photo_folds(corpus, _NUM_FOLDS)
    scores = np.full((len(corpus), corpus.num_categories), np.nan)
    with precision(results.float64):
        problem = results.task.problem()
        # Without conditionals nothing can be left out, and the prior's temperature stands.
        possible = problem.structure.has_estimates and corpus.num_categories > 1
        for fold in np.unique(folds[folds >= 0]) if possible else ():
            left_out = folds == fold
            states = stacked(
                [
                    estimate(problem, assignments, take(results.estimates, chain), None, left_out)
                    for chain, assignments in enumerate(np.asarray(results.assignments)[:2])
                ]
            )
            parameters = parameters_of(problem.call, problem.structure, states)
            if results.structure.scoring == "lda":  # An image must not be compared with its own θ.
                parameters.part_weights[:, left_out] = 1 / problem.num_parts
            images = np.flatnonzero(left_out)
            images = np.random.default_rng(fold).permutation(images)[: _MOST_IMAGES // _NUM_FOLDS]
            without = dataclasses.replace(scorer, states=states, parameters=parameters)
            scores[images] = without.by_category(corpus[images])
    scored = ~np.isnan(scores).any(axis=1)
    return scores[scored], corpus.category_index[scored], corpus.lengths[scored]
