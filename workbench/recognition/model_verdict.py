"""The half of a table's verdict that says whether the model allows for how its groups differ."""

import numpy as np
from scipy import stats

from sharedparts.inference.posterior.datatree import parameters_in, sites_in
from sharedparts.recognition.group_variation import variation_of
from sharedparts.runs.results import Results

_FEWEST_GROUPS, _LEAST_WEIGHT, _NARROWEST = 5, 0.02, 0.8


def model_verdict(results: Results) -> tuple[bool | None, list[str]]:
    """Return whether the model fits, or None if that is not checked, and what to say about it."""
    structure = results.structure
    if not (results.task.corpus.columns and structure.has_mixture and structure.observes):
        return None, []
    try:
        rows = variation_of(results)
    except NotImplementedError:  # One of the model's distributions cannot be sampled.
        rows = []
    failed, notes = [row for row in rows if row["misfit"]], []
    if failed:
        worst = max(failed, key=lambda row: abs(np.log(row["observed"] / row["high"] + 1e-9)))
        notes += [
            f"The model fails {len(failed)} of {len(rows)} checks of how much groups differ. "
            f"{worst['statistic']} is {worst['observed']:.3g} in {worst['category']}, where the "
            f"model expects {worst['low']:.3g} to {worst['high']:.3g}."
        ]
    if (width := relative_width(results)) < _NARROWEST:
        notes += [
            f"The intervals of the categories' weights are at most {width:.2f} times as wide as "
            "the differences between groups warrant, so do not report them, or those of a "
            "covariate's effect."
        ]
    if not notes:
        passed = [f"The model passes all {len(rows)} checks of how much groups differ."]
        return (True, passed) if rows else (None, [])
    if structure.has_positions and any("part" in structure.dims[x] for x in structure.image_sites):
        return False, [
            *notes,
            "Next, report run.share() or run.density(), or run `sharedparts maps`, whose intervals "
            "allow for this.",
        ]
    return False, [
        *notes,
        'Next, give each group weights of its own: fit with model="varying_weights", or --model '
        "varying-weights.",
    ]


def relative_width(results: Results) -> float:
    """Return the weights' posterior standard deviation over the standard error between groups.

    It is the lower quartile over the categories and their parts, or NaN if it cannot be measured.
    With few groups the standard error is itself uncertain, so its lower 90% limit is taken.
    """
    corpus, structure, chain = results.task.corpus, results.structure, results.best_chain
    # A site of that name is what a user would report, whatever the mixture's own weights are.
    weights = sites_in(results.posterior, structure).get("part_weights")
    weights = (
        parameters_in(results.posterior, structure).part_weights if weights is None else weights
    )
    if not corpus.columns or results.assignments is None or weights is None:
        return np.nan
    if weights.shape[2:] != (corpus.num_categories, structure.num_parts) or weights.shape[1] < 20:
        return np.nan
    shares, ratios = results.part_counts(chain) / np.maximum(corpus.lengths, 1)[:, None], []
    for category, sds in enumerate(weights[chain].std(axis=0)):
        own = shares[(corpus.category_index == category) & (corpus.lengths > 0)]
        if len(own) >= _FEWEST_GROUPS:
            dof = len(own) - 1
            errors = own.std(axis=0, ddof=1) * np.sqrt(dof / stats.chi2.isf(0.1, dof) / len(own))
            counted = (own.mean(axis=0) > _LEAST_WEIGHT) & (errors > 0)
            ratios += [*(sds[counted] / errors[counted])]
    return float(np.quantile(ratios, 0.25)) if ratios else np.nan
