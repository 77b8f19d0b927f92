"""Which categories use which parts."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from scipy.cluster import hierarchy

from sharedparts.estimator import SharedParts
from sharedparts.plots.canvas import NothingToDrawError, single_axes
from sharedparts.plots.chain_view import ChainView, Floats
from sharedparts.plots.text import name_ticks

_MOST_NUMBERED = 40


def sharing_matrix(run: SharedParts, *, chain: int | None = None, ax: Axes | None = None) -> Axes:
    """Show which categories share which parts, by drawing the weights θ as a category × part
    matrix.

    A dendrogram beside the matrix clusters the categories by average linkage on the Hellinger
    distance between their weights. Parts are sorted by the categories that use them.

    Args:
        run: A fitted estimator whose categories share their parts.
        chain: The chain whose last point estimate is drawn. None takes the best-fitting chain.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes of the matrix. The dendrogram and the colour bar are in its `child_axes`.
    """
    state = ChainView(run, chain)
    if state.structure.unshared:
        raise NothingToDrawError(
            "In the unshared model each category has its own parts: none is shared."
        )
    weights, categories = state.weights, state.corpus.categories
    num_categories, num_parts = weights.shape
    ax = single_axes(ax, 6 + 0.1 * min(num_parts, 40), min(1.7 + 0.24 * num_categories, 18))
    rows = _draw_dendrogram(ax, weights) if num_categories > 1 else [0]
    emphasis = weights[rows] ** 2 + np.finfo(float).tiny
    columns = np.argsort(np.arange(num_categories) @ emphasis / emphasis.sum(axis=0))
    image = ax.imshow(
        weights[rows][:, columns],
        cmap="Blues",
        norm=PowerNorm(0.5, vmin=0),  # Shows light uses too.
        aspect="auto",
        origin="upper",
        interpolation="none",
    )
    name_ticks(ax.yaxis, [categories[row] for row in rows], size=min(9, 900 / num_categories))
    if num_parts <= _MOST_NUMBERED:
        name_ticks(ax.xaxis, columns.tolist(), size=9 if num_parts <= 20 else 7)
        ax.set_xlabel("Part")
    else:
        ax.set(xticks=[], xlabel=f"{num_parts} parts, sorted by the categories that use them")
    ax.set_title(state.caption.capitalize(), loc="right", size="small", color="0.35")
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.2, 0, 0.025, 1)), label="Weight θ")
    bar.ax.tick_params(labelsize="small")
    return ax


def _draw_dendrogram(ax: Axes, weights: Floats) -> list[int]:
    """Draw it to the right of the axes, and return the categories from top to bottom."""
    links = hierarchy.linkage(np.sqrt(weights / 2), "average", optimal_ordering=True)
    tree = hierarchy.dendrogram(links, no_plot=True)
    side = ax.inset_axes((1.01, 0, 0.16, 1))
    for distances, leaves in zip(tree["dcoord"], tree["icoord"], strict=True):
        side.plot(distances, (np.array(leaves) - 5) / 10, color="0.3", linewidth=1)  # 10 a leaf.
    side.set(xlim=(0, 1.05 * links[:, 2].max() or 1), ylim=(len(weights) - 0.5, -0.5))
    side.set_axis_off()
    return list(tree["leaves"])
