"""Held-out results: curves of detection, the confusion matrix, and likelihood against time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sharedparts.plots.canvas import NothingToDrawError, colour_of, open_frame, single_axes
from sharedparts.plots.text import name_legend, name_ticks, shortened

if TYPE_CHECKING:
    from sharedparts.comparison.evaluation import Evaluation

_LEGEND_ROWS = 20
_MOST_ANNOTATED = 30  # Categories. Beyond this, cells are too small for their counts.


def roc_curves(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw each category's ROC curve against the negatives, which are images with no object.

    The legend gives the area under each curve, worst first. If there are more than 20 categories,
    the worst 20 are named and the rest are grey.

    Args:
        evaluation: The result of `sharedparts.evaluate`, called with `negatives`.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    if not evaluation.roc:
        raise NothingToDrawError(
            "ROC curves need photos without the objects, and this evaluation had none. Pass some "
            "with evaluate(run, data, negatives=...)."
        )
    ax = single_axes(ax, 7, 4.4)
    ax.plot([0, 1], [0, 1], ":", color="0.6", linewidth=1)
    _ranked_curves(ax, evaluation.roc, evaluation.detection_auc, "AUC")
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    return ax


def precision_recall_curves(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw each category's precision-recall curve for `SharedParts.detect`.

    The legend gives each category's average precision, worst first.

    Args:
        evaluation: The result of `sharedparts.evaluate` on annotated photos.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    if not evaluation.precision_recall:
        raise NothingToDrawError(
            "Precision and recall need an evaluation on annotated photos. Pass annotations with "
            "boxes to evaluate."
        )
    ax = _ranked_curves(ax, evaluation.precision_recall, evaluation.average_precision, "AP")
    ax.set(xlabel="Recall", ylabel="Precision")
    return ax


def _ranked_curves(
    ax: Axes | None, curves: Mapping[Any, Sequence[np.ndarray]], areas: dict[Any, float], name: str
) -> Axes:
    ax, worst_first = single_axes(ax, 7, 4.4), sorted(curves, key=areas.__getitem__)
    named, others = worst_first[:_LEGEND_ROWS], worst_first[_LEGEND_ROWS:]
    for label in others:
        ax.plot(*curves[label], color="0.85", linewidth=0.8)
    lines = [
        ax.plot(*curves[label], color=colour_of(number), linewidth=1.4)[0]
        for number, label in enumerate(named)
    ]
    name_legend(
        ax,
        lines,
        [f"{areas[label]:.3f}  {shortened(label)}" for label in named],
        title=f"{name}, worst {len(named)} of {len(worst_first)}" if others else name,
        alignment="left",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize="small",
        labelspacing=0.25,
    )
    ax.set(xlim=(-0.02, 1), ylim=(0, 1.02), aspect="equal")
    open_frame(ax)
    return ax


def confusion_matrix(evaluation: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the counts of true against predicted categories, shaded by their fraction of the row.

    Args:
        evaluation: The result of `sharedparts.evaluate`.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    table = evaluation.confusion
    counts = table.to_numpy()
    side = min(2.8 + 0.28 * max(counts.shape), 15)
    ax = single_axes(ax, side, side)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    size = min(9, 700 / max(counts.shape))
    if max(counts.shape) <= _MOST_ANNOTATED:
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.55 else "black"
            count = f"{counts[row, column]:g}"
            ax.text(column, row, count, ha="center", va="center", color=colour, size=size - 1)
    name_ticks(ax.yaxis, list(table.index), size=size)
    slanted = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    name_ticks(ax.xaxis, list(table.columns), size=size, **slanted)  # type: ignore[arg-type]
    ax.set(xlabel="Predicted", ylabel="True")
    ax.set_title(f"Balanced accuracy {evaluation.balanced_accuracy:.3f}", size="medium")
    return ax


def held_out_against_time(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the held-out log likelihood per feature against sampling time, for each estimator.

    A line is the mean over the chains, and its band reaches from the worst chain to the best.

    Args:
        table: A table that `sharedparts.compare` returned. Each row gives one curve.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    columns = ["name", "seconds", "held_out_log_likelihood", "low", "high"]
    curves = pd.DataFrame(table.attrs.get("curves", []), columns=columns)
    curves = curves[curves["name"].isin(table.index)]
    if curves.empty:
        raise ValueError("This table has no curves. Pass one that sharedparts.compare returned.")
    ax = single_axes(ax, 7, 4)
    lines, names = [], []
    for number, (name, curve) in enumerate(curves.groupby("name", sort=False)):
        points = curve["seconds"], curve["held_out_log_likelihood"]
        lines += ax.plot(*points, marker=".", color=colour_of(number))
        band = curve["seconds"], curve["low"], curve["high"]
        ax.fill_between(*band, color=colour_of(number), alpha=0.2, linewidth=0)
        names.append(shortened(name))
    name_legend(ax, lines, names, loc="lower right")
    # Speeds differ by orders of magnitude, but every curve starts at 0.
    earliest = curves["seconds"][curves["seconds"] > 0].min()
    linear_until = 10 ** np.floor(np.log10(earliest)) if earliest > 0 else 1
    ax.set_xscale("symlog", linthresh=linear_until, linscale=0.4)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlim(-0.2 * linear_until, 1.3 * max(curves["seconds"].max(), linear_until))
    ax.set(xlabel="Seconds of sampling", ylabel="Mean held-out log likelihood")
    ax.grid(color="0.92")
    open_frame(ax)
    return ax
