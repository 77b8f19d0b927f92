"""A run's predictions of a mark, as a table."""

from numbers import Real

import numpy as np
import pandas as pd
from jaxtyping import Float

from sharedparts.inference.posterior.imputation import imputed
from sharedparts.inputs.data import Data, Reader
from sharedparts.model import Corpus
from sharedparts.model.corpus import with_marks
from sharedparts.model.frames import groups_in
from sharedparts.model.numerics.precision import precision
from sharedparts.runs.results import Results

# Store each point's row number as a mark, so that it survives sorting and filtering.
_ROW = "<row>"


def imputation_frame(
    results: Results, reader: Reader, data: Data, mark: str, feature_weight: float
) -> pd.DataFrame:
    """The table of `SharedParts.impute`."""
    train = results.task.corpus
    table = reader.frame_of(data) if reader.kind_of(data) == "table" else None
    source = reader.open(data if table is None else table, labelled=False)
    if table is not None and isinstance(source, Corpus) and source.columns:
        groups = groups_in(table, source.columns)[0]
        source = with_marks(source, {_ROW: np.argsort(groups, kind="stable")})
    corpus, index = reader.in_words_of(train, source), None
    if table is not None:
        index = table.index[corpus.mark_values.pop(_ROW).astype(int)]
    values = predicted_mark(results, corpus, mark, feature_weight)
    (observed,) = (x for x in results.task.fitted_call().program.mixture.marks if x.name == mark)
    levels = train.mark_levels.get(mark, range(values.shape[1]))
    return pd.DataFrame(values, index, list(levels) if observed.table else ["mean"])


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
    with precision(results.float64):
        scorer = results.scorer()
        results.task.call()  # This raises if the model is missing or has changed.
        return imputed(scorer, results.task.structure(), corpus, mark, float(feature_weight))
