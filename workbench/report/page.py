"""One self-contained HTML page about a run."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np

from sharedparts import plots
from sharedparts.data import Data
from sharedparts.estimator import SharedParts, results_of
from sharedparts.evaluation import Evaluation, evaluated
from sharedparts.features.names import printable
from sharedparts.files import PathName, check_writable, replacing
from sharedparts.inference.posterior.datatree import AGREEMENT
from sharedparts.model import Corpus
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, grid_axes, offscreen
from sharedparts.plots.chain_view import ChainView
from sharedparts.plots.pixels import MissingPhotoError
from sharedparts.report.explorer import Explorer

_MOST_EXAMPLES = 6


class Picture(NamedTuple):
    """An image as a data URI, or the reason why there is none."""

    source: str = ""
    reason: str = ""


def write_report(
    run: SharedParts,
    path: PathName,
    *,
    test: Data | None = None,
    negatives: Data | None = None,
    images: PathName | None = None,
) -> None:
    """Write one HTML file in which to explore the parts, the categories and the mistakes.

    The page holds reduced copies of some training photos. If they have moved, it says so and does
    without them.

    Args:
        run: A fitted run.
        path: The file to write.
        test: Labelled data, for the confusion matrix and the mistakes.
        negatives: Data that shows no object, for ROC curves. It needs `test`.
        images: The folder of the photos, if `test` is annotations that do not lead to them.
    """
    check_writable(path)
    if negatives is not None and test is None:
        raise ValueError("ROC curves need test data as well as negatives. Give both.")
    evaluation, mistakes = (None, None) if test is None else evaluated(run, test, negatives, images)
    explorer, moved, unexplored = _explorer(run, mistakes)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sharedparts.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    )
    page = environment.get_template("report.html").render(
        run=run,
        recipe=results_of(run).task.recipe,
        structure=results_of(run).structure,
        draws=run.posterior_["posterior"].sizes,
        evaluation=evaluation,
        categories=_category_rows(run, evaluation),
        explorer=explorer,
        unexplored=unexplored,
        num_mistakes=0 if mistakes is None else len(mistakes),
        recurs=AGREEMENT,
        moved=moved,
        pictures=_pictures(run, evaluation, photos=not moved),
    )
    with replacing(path) as temporary:
        temporary.write_text(page, "utf-8")


def _pictures(run: SharedParts, evaluation: Evaluation | None, photos: bool) -> dict[str, Picture]:
    checked = run.corpus_.categories[:_MOST_EXAMPLES]
    drawings: dict[str, Callable[[], Any]] = {
        "traces": partial(plots.traces, run),
        "stability": partial(plots.part_stability, run),
        "examples": partial(_examples, run, photos),
        "sharing": partial(plots.sharing_matrix, run),
        "words": partial(plots.word_check, run, checked),
        "positions": partial(plots.position_check, run, checked, dims=_dims(run)),
    }
    if run.corpus_.columns:
        drawings["groups"] = partial(plots.group_check, run)
    if evaluation is not None:
        drawings["confusion"] = partial(plots.confusion_matrix, evaluation)
        if evaluation.precision_recall:
            drawings["precision"] = partial(plots.precision_recall_curves, evaluation)
        if evaluation.roc:
            drawings["roc"] = partial(plots.roc_curves, evaluation)
    return {name: _picture(draw) for name, draw in drawings.items()}


def _picture(draw: Callable[[], Any]) -> Picture:
    """SVG with its text left as text, which the browser can set in any script."""
    try:
        with offscreen():
            figure = np.ravel(draw())[0].figure
    except (NothingToDrawError, MissingPhotoError) as error:
        return Picture(reason=str(error))
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}):  # noqa: SIM117
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure.savefig(svg, format="svg", dpi=100)
    return Picture("data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _examples(run: SharedParts, photos: bool) -> AxesArray:
    images = _first_images(run)[:_MOST_EXAMPLES]
    panels = grid_axes(None, len(images), 3.2, 3.4)
    for ax, image in zip(panels, images, strict=True):
        plots.photo_parts(run, image, photos=photos, dims=_dims(run), ax=ax)
    return panels


def _dims(run: SharedParts) -> tuple[int, int] | None:
    """A table with more than two axes is drawn in its first two."""
    return (0, 1) if run.corpus_.columns and run.corpus_.num_axes > 2 else None


def _explorer(run: SharedParts, mistakes: Corpus | None) -> tuple[Explorer | None, str, str]:
    """The explorer, any reason why it has no photos, and any reason why there is none."""
    try:
        state = ChainView(run)
        try:
            return Explorer(state, mistakes, True, _dims(run)), "", ""
        except MissingPhotoError as error:
            return Explorer(state, mistakes, False, _dims(run)), str(error), ""
    except NothingToDrawError as error:
        return None, "", str(error)


def _first_images(run: SharedParts) -> list[int]:
    return [int(image) for image in np.unique(run.corpus_.category_index, return_index=True)[1]]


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
