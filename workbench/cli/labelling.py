"""The rows that `predict` prints."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np

from sharedparts.features.names import printable
from sharedparts.inputs.data import Data, Reader
from sharedparts.model import Corpus
from sharedparts.recognition.abstention import familiarity, limit_for
from sharedparts.recognition.scores import check_tells_categories_apart, label_scores, undecided
from sharedparts.recognition.temperature import probabilities
from sharedparts.runs.results import Results
from sharedparts.storage.files import replacing

Row = dict[str, Any]

KIND = "table of predictions"


def labelled_rows(
    results: Results, reader: Reader, data: Data, abstain: float, top: int | None
) -> tuple[Corpus, list[Row]]:
    """Return the corpus and one row of labels and probabilities per photo, scoring each once."""
    categories = results.task.corpus.categories
    check_tells_categories_apart(results)
    limit = limit_for(results, abstain)
    corpus = reader.in_words_of(results.task.corpus, reader.open(data, labelled=False))
    scores = label_scores(results, corpus)
    known = ~undecided(scores, corpus)
    if abstain:
        known &= familiarity(results, corpus, scores) >= limit
    table = probabilities(results, corpus, scores, calibrated=True)
    return corpus, [
        {
            "image": name,
            "label": categories[row.argmax()] if is_known else None,
            "probabilities": {categories[o]: float(row[o]) for o in _shown(row, top)},
        }
        for name, row, is_known in zip(corpus.names, table, known, strict=True)
    ]


def cells(row: Row, top: int, no_label: str, form: str) -> list[object]:
    """The image, and its best labels, each followed by its probability."""
    ranked = sorted(row["probabilities"].items(), key=lambda pair: -pair[1])[:top]
    found = [cell for label, probability in ranked for cell in (label, form.format(probability))]
    return [row["image"], no_label if row["label"] is None else found[0], *found[1:]]


def write_csv(rows: list[Row], top: int, path: Path, force: bool) -> None:
    count, text = min(top, len(rows[0]["probabilities"])), io.StringIO()
    ranks = ["", *(f"_{rank}" for rank in range(2, count + 1))]
    header = ["image", *(name + rank for rank in ranks for name in ("label", "probability"))]
    lines = [map(_as_text, cells(row, top, "", "{:.6g}")) for row in rows]
    csv.writer(text, lineterminator="\n").writerows([header, *lines])
    if path == Path("-"):
        return print(text.getvalue(), end="")
    with replacing(path, KIND, force) as temporary:
        temporary.write_text(text.getvalue(), "utf-8")


def _as_text(cell: object) -> str:
    """Escape a name that a spreadsheet would otherwise run as a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_risky + printable(cell)


def _shown(probabilities: np.ndarray, top: int | None) -> list[int]:
    if top is None:
        return list(range(len(probabilities)))
    return np.argsort(-probabilities, kind="stable")[:top].tolist()
