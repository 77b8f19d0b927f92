"""Warning of a part that is much wider than its own points, in a table of points."""

import warnings

import numpy as np
from scipy import stats

from sharedparts.model.numerics.trees import take
from sharedparts.runs.results import Results

_FEWEST_POINTS, _MOST_BLUR = 20, 2.5


def warn_of_blurred_parts(results: Results) -> None:
    """Warn if a part's fitted distribution is much wider than the points assigned to it.

    The points' spread is estimated robustly, because such a part also collects outliers.
    """
    corpus, structure = results.task.corpus, results.structure
    parameters = take(results.parameters, best := results.best_chain)
    if not corpus.columns or results.assignments is None or parameters.part_cov is None:
        return
    if structure.copies > 1:
        return
    parts, found = structure.part_of(results.assignments[best]), []
    banks = corpus.category_index[corpus.image_index] * (len(parameters.part_cov) > 1)
    for bank, part in np.ndindex(parameters.part_cov.shape[:2]):
        if (own := (banks == bank) & (parts == part)).sum() >= _FEWEST_POINTS:
            robust_sd = stats.median_abs_deviation(corpus.positions[own], scale="normal")
            fitted = np.sqrt(parameters.part_cov[bank, part].diagonal())
            axis = np.argmax(blurs := fitted / (robust_sd + 1e-3 * fitted))
            found.append((blurs[axis], part, axis, fitted[axis], robust_sd[axis], own))
    if not (blurred := [each for each in found if each[0] > _MOST_BLUR]):
        return
    _, part, axis, fitted, robust_sd, own = max(blurred, key=lambda each: each[0])
    word = int(np.bincount(corpus.words[own]).argmax())
    kind = f", mostly of the type {corpus.word_names[word]!r}," if corpus.word_names else ""
    remedy = " If some points have the same position in every group, also set reference=False."
    warnings.warn(
        f"{len(blurred)} of the parts are much wider than most of their points, so the prior may "
        f"dominate them. Part {part}{kind} has a standard deviation of "
        f"{fitted:.3g} in {corpus.axis_names[axis]}, but a robust estimate from its points is "
        f"{robust_sd:.3g}. Try a smaller part_cov_scale and part_mean_strength in the priors, or "
        "more parts." + remedy * structure.images_move,
        stacklevel=3,
    )
