"""The rows that `predict` prints."""

from typing import Any

from sharedparts.data import Data
from sharedparts.estimator import SharedParts, reader_of, results_of
from sharedparts.model import Corpus
from sharedparts.recognition.abstention import familiarity, limit_for
from sharedparts.recognition.scores import category_scores, check_tells_categories_apart
from sharedparts.recognition.temperature import probabilities

Row = dict[str, Any]


def labelled_rows(run: SharedParts, data: Data, abstain: float) -> tuple[Corpus, list[Row]]:
    """Photos are described and scored once, for their labels and their probabilities."""
    results, reader, categories = results_of(run), reader_of(run), run.corpus_.categories
    check_tells_categories_apart(results)
    limit = limit_for(results, abstain)
    corpus = reader.in_words_of(run.corpus_, reader.open(data, labelled=False))
    scores = category_scores(results, corpus)
    known = familiarity(results, corpus, scores) >= limit if abstain else [True] * len(corpus)
    table = probabilities(results, corpus, scores, calibrated=True)
    return corpus, [
        {
            "image": name,
            "label": categories[row.argmax()] if is_known else None,
            "probabilities": dict(zip(categories, row.tolist(), strict=True)),
        }
        for name, row, is_known in zip(corpus.names, table, known, strict=True)
    ]
