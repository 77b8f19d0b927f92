"""One self-contained HTML page about a run."""

from __future__ import annotations

import base64
import hashlib
from contextlib import suppress
from importlib.resources import files
from typing import Any

import jinja2

from sharedparts.comparison.evaluation import Evaluation, Mislabelled, evaluated
from sharedparts.estimator import SharedParts, results_of
from sharedparts.features.names import printable
from sharedparts.fitting.notices import warnings_kept
from sharedparts.inference.start.optima import AGREEMENT
from sharedparts.inputs.data import Data
from sharedparts.model.corpus import UNLABELLED, has_types, nouns_of
from sharedparts.plots.canvas import MissingModelError, NothingToDrawError
from sharedparts.plots.chain_view import MOST_PANELS, ChainView, require_model
from sharedparts.plots.framing import Dims
from sharedparts.plots.pixels import MissingPhotoError, has_photos
from sharedparts.plots.reliability import alignment_of
from sharedparts.report.atlas import Atlas
from sharedparts.report.charts import NUM_EXAMPLES, charts_of
from sharedparts.report.explorer import Explorer
from sharedparts.report.mistakes import MOST_MISTAKES, mistake_of
from sharedparts.storage.files import PathName, check_writable, replacing, stamp_of


def write_report(
    run: SharedParts,
    path: PathName,
    *,
    test: Data | None = None,
    negatives: Data | None = None,
    images: PathName | None = None,
    overwrite: bool = False,
) -> None:
    """Write one HTML file in which to explore a table's maps, the parts and the mistakes.

    The page holds reduced copies of some training photos. If they have moved, it says so and does
    without them.

    Args:
        run: A fitted run.
        path: The file to write.
        test: Labelled data, for the confusion matrix and the mistakes.
        negatives: Data that shows no object, for ROC curves. It needs `test`.
        images: The folder of the photos, if `test` is annotations that do not lead to them.
        overwrite: Whether to replace a file that is not an earlier report.
    """
    check_writable(path, "report", overwrite)
    if negatives is not None and test is None:
        raise ValueError("ROC curves need test data as well as negatives. Give both.")
    evaluation, wrong = (None, None) if test is None else evaluated(run, test, negatives, images)
    corpus, results = run.corpus_, results_of(run)
    # A table with more than two axes is drawn in its first two.
    dims = (0, 1) if corpus.columns and corpus.num_axes > 2 else None
    explored: dict[str, Any] = {"explorer": None, "mistakes": []}
    notes, photos = [], True
    try:
        try:
            explored = _explored(state := ChainView(run), wrong, photos, dims)
        except MissingPhotoError as error:
            notes, photos = [f"The pictures are drawn without photos. {error}"], False
            explored = _explored(state, wrong, photos, dims)
    except NothingToDrawError as error:
        notes = [str(error)]
    atlas, structure = None, results.structure
    if corpus.columns and structure.has_mixture and structure.has_positions and corpus.num_axes > 1:
        try:
            require_model(results)
            with warnings_kept() as of_maps:
                atlas = Atlas(results)
            notes += of_maps
        except MissingModelError as error:
            notes.append(str(error))
    charts, reasons = charts_of(run, evaluation, photos, dims)
    recurring = None
    with suppress(NothingToDrawError):
        recurring = alignment_of(run.posterior_)["agreed"]

    script = files("sharedparts.report").joinpath("report.js").read_text("utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sharedparts.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    )
    environment.globals |= explored | {
        "corpus": corpus,
        "nouns": nouns_of(corpus)._replace(image="photo")
        if has_photos(corpus)
        else nouns_of(corpus),
        "recurring": recurring,
        "least_overlap": AGREEMENT,
        "evaluation": evaluation,
    }
    page = environment.get_template("report.html").render(
        run=run,
        recipe=results.task.recipe,
        structure=results.structure,
        draws=run.posterior_["posterior"].sizes,
        is_labelled=corpus.categories != (UNLABELLED,),
        rows=_category_rows(run, evaluation),
        charts=charts,
        notes=dict.fromkeys(notes + reasons),
        warnings=results.warnings,
        atlas=atlas,
        has_types=has_types(corpus),
        most_panels=MOST_PANELS,
        num_examples=NUM_EXAMPLES,
        script=script,
        stamp=stamp_of("report"),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(path, "report", overwrite) as temporary:
        temporary.write_text(page, "utf-8", newline="\n")


def _explored(
    state: ChainView, wrong: Mislabelled | None, photos: bool, dims: Dims
) -> dict[str, Any]:
    explorer, mistakes = Explorer(state, photos, dims), []
    if wrong is not None:
        for number, predicted in enumerate(wrong.predicted[:MOST_MISTAKES].tolist()):
            mistakes.append(mistake_of(explorer, wrong.corpus[number], predicted))
    if explorer.album:
        explorer.album.cut()
    return {"explorer": explorer, "mistakes": mistakes}


def _category_rows(run: SharedParts, evaluation: Evaluation | None) -> list[dict[str, Any]]:
    corpus, rows = run.corpus_, []
    for number, label in enumerate(corpus.categories):
        row = {"label": label, "train": int((corpus.category_index == number).sum())}
        if evaluation is not None:
            counts = evaluation.confusion.to_numpy()[number]
            recall = counts[number] / counts.sum() if counts.any() else None
            row |= {
                "test": counts.sum(),
                "recall": recall,
                "auc": evaluation.detection_auc.get(label),
            }
        rows.append(row)
    return rows
