"""One self-contained HTML page about a run."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np

from sharedparts import plots
from sharedparts.data import Data
from sharedparts.estimator import SharedParts, results_of
from sharedparts.evaluation import Evaluation, evaluate
from sharedparts.features.names import printable
from sharedparts.files import PathName, check_writable, replacing
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, grid_axes, offscreen
from sharedparts.plots.chain_view import MOST_PANELS
from sharedparts.plots.pixels import MissingPhotoError, has_photos, photo_of
from sharedparts.plots.reliability import alignment_of

_MOST_EXAMPLES = 6


class Picture(NamedTuple):
    """An image as a data URI, or the reason why there is none."""

    source: str = ""
    reason: str = ""


def write_report(
    run: SharedParts, path: PathName, *, test: Data | None = None, negatives: Data | None = None
) -> None:
    """Write the diagnosis and every plot that applies to the run, as one HTML file.

    The page holds reduced copies of some training photos. If they have moved, it says so and does
    without them.

    Args:
        run: A fitted run.
        path: The file to write.
        test: Labelled data, for the confusion matrix.
        negatives: Data that shows no object, for ROC curves. It needs `test`.
    """
    check_writable(path)
    if negatives is not None and test is None:
        raise ValueError("ROC curves need test data as well as negatives. Give both.")
    evaluation = None if test is None else evaluate(run, test, negatives)
    moved = _moved_photo(run)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    )
    template = resources.files("sharedparts.report").joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        run=run,
        recipe=results_of(run).task.recipe,
        structure=results_of(run).structure,
        draws=run.posterior_["posterior"].sizes,
        evaluation=evaluation,
        categories=_category_rows(run, evaluation),
        parts=_part_rows(run),
        most_panels=MOST_PANELS,
        moved=moved,
        pictures=_pictures(run, evaluation, photos=not moved),
    )
    with replacing(path) as temporary:
        temporary.write_text(page, "utf-8")


def _pictures(run: SharedParts, evaluation: Evaluation | None, photos: bool) -> dict[str, Picture]:
    first = run.corpus_.categories[0] if results_of(run).structure.unshared else None
    drawings: dict[str, Callable[[], Any]] = {
        "traces": partial(plots.traces, run),
        "stability": partial(plots.part_stability, run),
        "parts": partial(plots.category_parts, run, photos=photos),
        "patches": partial(plots.part_patches, run, category=first),
        "examples": partial(_examples, run, photos),
        "sharing": partial(plots.sharing_matrix, run),
        "words": partial(plots.word_check, run),
        "positions": partial(plots.position_check, run),
    }
    if evaluation is not None:
        drawings["confusion"] = partial(plots.confusion_matrix, evaluation)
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
            figure.savefig(svg, format="svg", dpi=100, bbox_inches="tight")
    return Picture("data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _examples(run: SharedParts, photos: bool) -> AxesArray:
    images = _first_images(run)[:_MOST_EXAMPLES]
    panels = grid_axes(None, len(images), 3.2, 3.4)
    for ax, image in zip(panels, images, strict=True):
        plots.photo_parts(run, image, photos=photos, ax=ax)
    return panels


def _moved_photo(run: SharedParts) -> str:
    """What is wrong with the first of the photos that stand for their categories, if anything."""
    try:
        for image in _first_images(run)[:MOST_PANELS] if has_photos(run.corpus_) else ():
            photo_of(run.corpus_, image)
    except MissingPhotoError as error:
        return str(error)
    return ""


def _first_images(run: SharedParts) -> list[int]:
    return [int(image) for image in np.unique(run.corpus_.category_index, return_index=True)[1]]


def _part_rows(run: SharedParts) -> list[dict[str, Any]]:
    try:
        table = alignment_of(run.posterior_).to_dataframe()
    except NothingToDrawError:
        return []
    return table.sort_values("agreement", ascending=False).reset_index().to_dict("records")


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
