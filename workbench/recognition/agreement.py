"""Measuring how much a run's predictions depend on which modes its chains found."""

import itertools

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp
from scipy.stats import chi

from sharedparts.inference.posterior.diagnosis import Agreement, Diagnosis, diagnosis_given
from sharedparts.inference.posterior.modes import is_refined
from sharedparts.model.corpus import nouns_of
from sharedparts.recognition.folds import cross_validated_scores
from sharedparts.recognition.model_verdict import model_verdict
from sharedparts.runs.results import Results

_NUM_REFITS = 100


def diagnosis_of(results: Results) -> Diagnosis:
    """Return the run's diagnosis, which is computed once per fit."""
    if "diagnosis" not in results.cache:
        found = results.posterior, agreement_of(results), nouns_of(results.task.corpus)
        results.cache["diagnosis"] = diagnosis_given(*found, *model_verdict(results))
    return results.cache["diagnosis"]


def agreement_of(results: Results) -> Agreement:
    """Return how well the chains' predictions agree. The result is cached.

    The agreement is unknown if there is one chain or category, if the run was refined, or if the
    model does not predict categories.
    """
    structure, task = results.structure, results.task
    predicts = structure.scoring != "none" and structure.uses_category and task.model is not None
    can_differ = min(task.recipe["num_chains"], task.corpus.num_categories) > 1
    can_differ &= not is_refined(results.posterior)
    if results.agreement is None and predicts and can_differ:
        results.agreement = measured_agreement(cross_validated_scores(results)[1])
    return results.agreement or Agreement()


def measured_agreement(scores: Float[np.ndarray, "image chain category"]) -> Agreement:
    """Estimate how often two chains, and two whole fits, give an image the same label.

    Repeated fits are simulated by a parametric bootstrap. Each simulated chain's scores are drawn
    from a normal distribution with the mean and covariance of the real chains' scores.
    """
    num_images, num_chains, _ = scores.shape
    if num_images == 0:
        return Agreement()
    labels = scores.argmax(axis=-1).T
    of_chains = np.mean([first == second for first, second in itertools.combinations(labels, 2)])

    scores = np.maximum(scores, -1e12)  # A log likelihood may be −inf.
    mean, rng = scores.mean(axis=1, keepdims=True), np.random.default_rng(0)

    # The rate at which labels change is proportional to the standard deviation, so use an unbiased
    # estimate of that rather than of the variance.
    spread = 1 / chi(num_chains - 1).mean()

    def refitted() -> np.ndarray:
        mixes = rng.normal(0, spread, (num_images, num_chains, num_chains))
        return logsumexp(mean + mixes @ (scores - mean), axis=1).argmax(axis=-1)

    of_fits = np.mean([refitted() == refitted() for _ in range(_NUM_REFITS)])
    # One outlying chain inflates the simulated spread. Pooling chains does not increase
    # disagreement, so fits are taken to agree at least as often as single chains.
    return Agreement(float(of_chains), float(max(of_fits, of_chains)), num_images)
