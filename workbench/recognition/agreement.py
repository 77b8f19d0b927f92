"""How far a run's predictions depend on where its chains happened to settle."""

import itertools

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp
from scipy.stats import chi

from sharedparts.inference.posterior.diagnosis import Agreement, Diagnosis, diagnosis_given
from sharedparts.inference.posterior.modes import is_refined
from sharedparts.recognition.folds import as_if_new
from sharedparts.results import Results

_NUM_REFITS = 100


def diagnosis_of(results: Results) -> Diagnosis:
    """Made once for each fit."""
    if "diagnosis" not in results.cache:
        results.cache["diagnosis"] = diagnosis_given(results.posterior, agreement_of(results))
    return results.cache["diagnosis"]


def agreement_of(results: Results) -> Agreement:
    """Measured when it is first needed. It is unknown for one chain, or if nothing is predicted."""
    structure, task = results.structure, results.task
    predicts = structure.scoring != "none" and structure.uses_category and task.model is not None
    can_differ = min(task.recipe["num_chains"], task.corpus.num_categories) > 1
    can_differ &= not is_refined(results.posterior)
    if results.agreement is None and predicts and can_differ:
        results.agreement = measured_agreement(as_if_new(results)[1])
    return results.agreement or Agreement()


def measured_agreement(scores: Float[np.ndarray, "image chain category"]) -> Agreement:
    """A new fit's chains are imagined as normal, with the mean and covariance of these."""
    num_images, num_chains, _ = scores.shape
    if num_images == 0:
        return Agreement()
    labels = scores.argmax(axis=-1).T
    of_chains = np.mean([first == second for first, second in itertools.combinations(labels, 2)])

    scores = np.maximum(scores, -1e12)  # A category may rule an image out.
    mean, rng = scores.mean(axis=1, keepdims=True), np.random.default_rng(0)

    # Labels change in proportion to the standard deviation, so that must be unbiased.
    spread = 1 / chi(num_chains - 1).mean()

    def refitted() -> np.ndarray:
        mixes = rng.normal(0, spread, (num_images, num_chains, num_chains))
        return logsumexp(mean + mixes @ (scores - mean), axis=1).argmax(axis=-1)

    of_fits = np.mean([refitted() == refitted() for _ in range(_NUM_REFITS)])
    # One odd chain makes that spread too wide. Pooling does not add to the disagreement.
    return Agreement(float(of_chains), float(max(of_fits, of_chains)), num_images)
