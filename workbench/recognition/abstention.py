"""Abstaining from a prediction when an image looks like none of the categories.

An image's familiarity is its log likelihood per feature under the best category, minus that under a
model with one part. The run abstains if the familiarity is below a threshold. The threshold is a
quantile of the cross-validated familiarities of the training images, so images of known categories
are rejected at about the requested rate.
"""

import math
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from sharedparts.model import Corpus
from sharedparts.model.scoring.scorer import averaged
from sharedparts.recognition.background import per_image, under_the_average_image
from sharedparts.recognition.folds import cross_validated_scores
from sharedparts.recognition.scores import Scores
from sharedparts.runs.results import Results


def limit_for(results: Results, rate: float) -> float:
    """Return the familiarity threshold that rejects images of known categories at this rate.

    By exchangeability, a new image falls below the kth lowest of n others with probability
    k / (n + 1).
    """
    if not (isinstance(rate, Real) and 0 <= rate < 1):
        raise ValueError(
            "abstain must be a share of the images, at least 0 and below 1, such as 0.05, not "
            f"{rate!r}."
        )
    if rate == 0:
        return -math.inf
    known = known_familiarities(results)
    if not (rank := math.floor(rate * (len(known) + 1) + 1e-9)):
        raise ValueError(
            f"{len(known)} training images could be scored as if they were new, which is too few "
            f"to set a rate of {rate:g}. That takes {math.ceil(1 / rate) - 1} such images. "
            f"{'Raise abstain, or leave it out' if known else 'Leave abstain out'}."
        )
    return known[rank - 1]


def known_familiarities(results: Results) -> list[float]:
    """Return the training images' cross-validated familiarities, sorted. The result is cached."""
    if results.familiarities is None:
        images, scores = cross_validated_scores(results)
        results.familiarities = []
        if len(images):
            found = familiarity(results, results.task.corpus[images], averaged(scores))
            results.familiarities = sorted(found.tolist())
    return results.familiarities


def familiarity(results: Results, corpus: Corpus, scores: Scores) -> NDArray[np.float64]:
    average = per_image(corpus, under_the_average_image(results, corpus))
    return (scores.max(axis=1) - average) / np.maximum(corpus.lengths, 1)
