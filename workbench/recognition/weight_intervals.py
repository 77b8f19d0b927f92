"""Whether the intervals of the categories' weights allow for how much their groups differ."""

import numpy as np

from sharedparts.inference.posterior.datatree import parameters_in, sites_in
from sharedparts.runs.results import Results

_FEWEST_GROUPS, _LEAST_WEIGHT, _NARROWEST = 5, 0.02, 0.8


def notes_on_weights(results: Results) -> list[str]:
    """Return a note if the groups of a table warrant wider intervals than the model gives."""
    if not (width := relative_width(results)) < _NARROWEST:
        return []
    return [
        f"The intervals of the categories' weights are only {width:.2f} times as wide as the "
        "differences between groups warrant, so do not report them, or those of a covariate's "
        "effect. Report share() or density(), which allow for those differences."
    ]


def relative_width(results: Results) -> float:
    """Return the weights' posterior standard deviation over the standard error between groups.

    It is the lower quartile over the categories and their parts, or NaN if it cannot be measured.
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
    counts = np.zeros((len(corpus), structure.num_parts + sum(structure.clutter)))
    np.add.at(counts, (corpus.image_index, results.assignments[chain]), 1)
    shares, ratios = counts[:, structure.part_span] / np.maximum(corpus.lengths, 1)[:, None], []
    for category, sds in enumerate(weights[chain].std(axis=0)):
        own = shares[(corpus.category_index == category) & (corpus.lengths > 0)]
        if len(own) >= _FEWEST_GROUPS:
            errors = own.std(axis=0, ddof=1) / np.sqrt(len(own))
            counted = (own.mean(axis=0) > _LEAST_WEIGHT) & (errors > 0)
            ratios += [*(sds[counted] / errors[counted])]
    return float(np.quantile(ratios, 0.25)) if ratios else np.nan
