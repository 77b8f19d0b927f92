"""Monte Carlo scores held as independent replicates, whose spread gives their error.

Each replicate is the logarithm of an unbiased estimate of a likelihood. The replicates lie along
the last axis of an array. A deterministic score has a single replicate.
"""

import warnings

import numpy as np
from jaxtyping import Float
from scipy import special

NUM_REPLICATES = 16
# Above this standard error in nats, the replicates are too skewed for their spread to be trusted.
LARGE_ERROR = 0.5

Replicates = Float[np.ndarray, "*batch replicate"]


def log_mean_exp(values: np.ndarray, axis: int = -1) -> np.ndarray:
    return special.logsumexp(values, axis) - np.log(values.shape[axis])


def standard_error(replicates: Replicates, others: Replicates | None = None) -> np.ndarray:
    """Return the delta-method standard error of the pooled score.

    If `others` is given, return that of the difference between the two pooled scores.
    """

    def relative(values: Replicates) -> Replicates:
        with np.errstate(invalid="ignore"):  # An impossible image has no error.
            return np.nan_to_num(np.exp(values - log_mean_exp(values)[..., None]), nan=1)

    terms = relative(replicates) - (0 if others is None else relative(others))
    dof = max(terms.shape[-1] - 1, 1)
    # The spread of a few replicates is itself uncertain. With Student's correction, two of these
    # errors cover as much as two known standard deviations would.
    return terms.std(axis=-1) / np.sqrt(dof) * special.stdtrit(dof, special.ndtr(2)) / 2


def errors_by_state(
    replicates: Float[np.ndarray, "image state choice replicate"],
) -> Float[np.ndarray, "image state choice"]:
    """Estimate how much error each state contributes to the mean over the states.

    A state's error is weighted by the share of that mean that it would have if its score were two
    standard errors higher.
    """
    errors, scores = standard_error(replicates), log_mean_exp(replicates)
    with np.errstate(invalid="ignore"):
        shares = np.exp(scores + 2 * errors - special.logsumexp(scores, axis=1, keepdims=True))
    return errors * np.minimum(np.nan_to_num(shares), 1)


def pooled(
    replicates: Float[np.ndarray, "image category replicate"], for_labels: bool = False
) -> np.ndarray:
    """Pool the replicates into scores, and warn if the Monte Carlo errors are large.

    With `for_labels`, warn instead if the errors could change which category scores highest.
    """
    scores, images = log_mean_exp(replicates), np.arange(len(replicates))
    if for_labels:
        best = np.argmax(scores, axis=1)
        with np.errstate(invalid="ignore"):
            margins = scores[images, best, None] - scores
        doubtful = margins < 2 * standard_error(replicates, replicates[images, best, None])
        problem = "Monte Carlo error could change the label in"
    else:
        doubtful = standard_error(replicates) > LARGE_ERROR
        problem = f"Monte Carlo errors exceed {LARGE_ERROR} nats, so scores may be too low, in"
    if count := int(doubtful.any(axis=1).sum()):
        warnings.warn(
            f"{problem} {count} of {len(images)} cases. "
            "log_likelihood(..., return_error=True) gives the errors.",
            stacklevel=3,
        )
    return scores
