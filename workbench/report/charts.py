"""The report's Matplotlib plots. Each panel is a picture of its own, so that panels can wrap."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from sharedparts import plots
from sharedparts.comparison.evaluation import Evaluation
from sharedparts.estimator import SharedParts, results_of
from sharedparts.model.corpus import OBJECT
from sharedparts.plots.canvas import (
    AxesArray,
    MissingModelError,
    NothingToDrawError,
    offscreen,
    single_axes,
)
from sharedparts.plots.chain_view import MOST_PANELS
from sharedparts.plots.framing import Dims
from sharedparts.plots.pixels import MissingPhotoError, has_photos

NUM_EXAMPLES = 6
_PIXELS_PER_INCH = 96


class Chart(NamedTuple):
    """An SVG picture as a data URI, and the width in pixels at which its text is readable."""

    source: str
    width: int


def charts_of(
    run: SharedParts, evaluation: Evaluation | None, photos: bool, dims: Dims
) -> tuple[dict[str, list[Chart]], list[str]]:
    """The plots that apply to this run, by name, and why any that should are missing."""
    corpus, results = run.corpus_, results_of(run)
    checked = corpus.categories[:MOST_PANELS]
    images = np.unique(corpus.category_index, return_index=True)[1][:NUM_EXAMPLES]
    if corpus.num_categories == 1:
        images = np.unique(np.linspace(0, len(corpus) - 1, NUM_EXAMPLES).astype(int))

    def examples() -> list[Axes]:
        pairs = zip(images.tolist(), _panels(len(images), 3.4), strict=True)
        return [
            plots.photo_parts(run, image, photos=photos, dims=dims, ax=ax) for image, ax in pairs
        ]

    wanted: dict[str, Callable[[], Any]] = {
        "traces": lambda: plots.traces(run, axes=_panels(3, 2.6)),
        "examples": examples,
        "words": lambda: plots.word_check(
            run, checked, axes=_panels(len(checked), 2.4 + bool(corpus.word_names))
        ),
        "positions": lambda: plots.position_check(
            run, checked, dims=dims, axes=_panels(len(checked), 3.1)
        ),
    }
    if corpus.columns:
        wanted["groups"] = lambda: plots.group_check(
            run, checked, axes=_panels(corpus.num_axes + 2, 1.4 + 0.3 * len(checked))
        )
    if OBJECT in results.structure.marks and has_photos(corpus):
        wanted["layout"] = partial(plots.scene_layout, run)
    if evaluation is not None:
        wanted["precision"] = partial(plots.precision_recall_curves, evaluation)
        wanted["roc"] = partial(plots.roc_curves, evaluation)
    charts, reasons = {}, []
    for name, draw in wanted.items():
        try:
            with offscreen():
                figures = dict.fromkeys(ax.figure for ax in np.ravel(draw()))
            charts[name] = [*map(_chart, figures)]
        except (MissingModelError, MissingPhotoError) as error:  # The user can put these right.
            reasons.append(str(error))
        except NothingToDrawError:
            continue
    return charts, list(dict.fromkeys(reasons))


def _panels(count: int, height: float) -> AxesArray:
    """Axes in figures of their own, which are as wide as a phone."""
    return np.array([single_axes(None, 3.3, height) for _ in range(count)])


def _chart(figure: Any) -> Chart:
    """Its text is left as text, which the browser can set in any script."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.image_inline": True}):  # noqa: SIM117
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure.savefig(svg, format="svg", dpi=100)
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return Chart(source, round(figure.get_figwidth() * _PIXELS_PER_INCH))
