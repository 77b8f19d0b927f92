"""A run's predictions of a mark, as a table."""

from numbers import Real

import numpy as np
import pandas as pd
from jaxtyping import Float

from sharedparts.inference.posterior.imputation import imputed
from sharedparts.model import Corpus
from sharedparts.model.corpus import sorted_features, with_observations_at
from sharedparts.model.numerics.precision import precision
from sharedparts.runs.results import Results


def imputation_frame(
    results: Results, mark: str, feature_weight: float, corpus: Corpus
) -> pd.DataFrame:
    """The table of `SharedParts.impute`."""
    values = predicted_mark(results, corpus, mark, feature_weight)
    (observed,) = (x for x in results.task.fitted_call().program.mixture.marks if x.name == mark)
    if observed.is_circular:
        values = np.arctan2(values[:, 1:], values[:, :1])
    levels = results.task.corpus.mark_levels.get(mark, range(values.shape[1]))
    return pd.DataFrame(values, columns=list(levels) if observed.table else ["mean"])


def predicted_mark(
    results: Results, corpus: Corpus, mark: str, feature_weight: float
) -> Float[np.ndarray, "feature entry"]:
    """Return each feature's probabilities of the mark's levels, or its predicted mean."""
    if mark not in (known := results.structure.marks):
        raise ValueError(
            f"The model does not observe a mark {mark!r}. It has {list(known) or 'none'}. Give the "
            "mark a distribution in observe(..., marks={...}), and fit again."
        )
    if not (isinstance(feature_weight, Real) and 0 < feature_weight <= 1):
        raise ValueError(f"feature_weight must be above 0 and at most 1, not {feature_weight!r}.")
    # The predictions use random numbers, which must not follow the order of the rows.
    images = np.argsort(np.array(corpus.names, object), kind="stable")
    moved = np.argsort(np.argsort(images)[corpus.image_index], kind="stable")
    by_name = corpus[images]
    within = sorted_features(by_name)
    ordered = with_observations_at(by_name, within)
    with precision(results.float64):
        scorer = results.scorer()
        results.task.call()  # This raises if the model is missing or has changed.
        found = imputed(scorer, results.task.structure(), ordered, mark, float(feature_weight))
    return found[np.argsort(moved[within])]
