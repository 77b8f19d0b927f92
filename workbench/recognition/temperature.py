"""Calibrating the probabilities of categories by temperature scaling.

An image's likelihood is a product over hundreds of features, which makes the raw probabilities
overconfident. The log likelihoods are therefore divided by the temperature times the square root of
the number of features, or by 1 if that is larger. The temperature is fitted to cross-validated
scores of the training images.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from sharedparts.model import Corpus
from sharedparts.model.scoring.scorer import averaged
from sharedparts.recognition.folds import cross_validated_scores
from sharedparts.recognition.scores import Scores, check_tells_categories_apart
from sharedparts.runs.results import Results

Counts = NDArray[np.integer]

# With few images or no mistakes the data say little, so log temperature has a normal prior.
_LOG_TEMPERATURES, _PRIOR_SD = np.linspace(-6, 4, 401), 1.5


def probabilities(results: Results, corpus: Corpus, scores: Scores, calibrated: bool) -> Scores:
    """Turn log likelihoods into p(category | image), with a uniform prior on categories."""
    check_tells_categories_apart(results)
    if calibrated:
        scores = tempered(scores, corpus.lengths, temperature_of(results))
    return softmax(scores, axis=1)


def tempered(scores: Scores, lengths: Counts, temperature: float) -> Scores:
    return scores / np.maximum(temperature * np.sqrt(lengths), 1)[:, None]


def temperature_of(results: Results) -> float:
    """Return the run's temperature, which is fitted on first use."""
    if results.temperature is None:
        images, scores = cross_validated_scores(results)
        corpus = results.task.corpus
        truth, lengths = corpus.category_index[images], corpus.lengths[images]
        results.temperature = fit_temperature(averaged(scores), truth, lengths)
    return results.temperature


def fit_temperature(scores: Scores, truth: Counts, lengths: Counts) -> float:
    """Return the temperature at the posterior mode of its logarithm, with categories weighted
    equally.
    """
    sizes = np.bincount(truth)[truth]
    weights = len(truth) / max(len(set(truth)), 1) / sizes

    def log_posterior(log_temperature: float) -> float:
        logs = log_softmax(tempered(scores, lengths, np.exp(log_temperature)), axis=1)
        return weights @ logs[np.arange(len(truth)), truth] - (log_temperature / _PRIOR_SD) ** 2 / 2

    return float(np.exp(max(_LOG_TEMPERATURES, key=log_posterior)))
