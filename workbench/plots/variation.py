"""The plot of how much the images of one category differ from each other."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from sharedparts.estimator import SharedParts, results_of
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, grid_axes, open_frame
from sharedparts.plots.chain_view import category_numbers, chain_caption, require_model, say_which
from sharedparts.plots.text import image_noun, literal, name_ticks, shortened
from sharedparts.recognition.group_variation import FEWEST_IMAGES, variation, variation_of


def group_check(
    run: SharedParts, categories: Any = None, *, chain: int | None = None, axes: Any = None
) -> AxesArray:
    """Check whether the model reproduces the variation between the images of a category.

    This is a posterior predictive check. Dots show the observed statistics, and bars show their 90%
    range in replicated data. One panel per position axis shows the standard deviation of the
    images' mean positions. The others show the chi-squared statistic of each image's counts by
    region and by word, per degree of freedom.

    Each replicate draws the images' own latent sites afresh, so a model cannot pass merely by
    having fitted them. A red cross marks a misfit that is well beyond chance, allowing for the
    number of comparisons.

    Args:
        run: A fitted estimator.
        categories: One label or several. None takes the first 24 categories.
        chain: The chain whose draws are used. None takes the best-fitting chain.
        axes: One Matplotlib axes per panel. None makes a new figure.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    require_model(results := results_of(run))
    chosen = category_numbers(run.corpus_.categories, categories)
    if chain is None and len(chosen) == run.corpus_.num_categories:
        table = pd.DataFrame(variation_of(results))  # The diagnosis reports the same figures.
    else:
        table = variation(results, chosen, results.chain_or_best(chain))
    if table.empty:
        raise NothingToDrawError(
            f"No category has the {FEWEST_IMAGES} {image_noun(run.corpus_)}s that this check needs."
        )
    chain = results.chain_or_best(chain)
    statistics = table.groupby("statistic", sort=False)
    panels = grid_axes(axes, len(statistics), 3.6, 1.6 + 0.3 * len(chosen))
    for ax, (title, rows) in zip(panels, statistics, strict=True):
        _draw(ax, rows)
        literal(ax.set_title(shortened(title, 44), size="medium"))
    panels[0].set_xlabel(f"Bars: replicated ({chain_caption(results, chain)})", size="small")
    return say_which(panels, run.corpus_, categories)


def _draw(ax: Axes, rows: pd.DataFrame) -> None:
    heights, misfit = np.arange(len(rows)), rows["misfit"].to_numpy()
    ax.hlines(heights, rows["low"], rows["high"], "tab:orange", lw=7, alpha=0.6)
    ax.plot(rows["observed"][~misfit], heights[~misfit], "o", c="0.15", ms=5, gid="fits")
    ax.plot(rows["observed"][misfit], heights[misfit], "X", c="tab:red", ms=9, gid="misfits")
    name_ticks(ax.yaxis, rows["category"].tolist(), size="small")
    ax.set(
        xlim=(0, 1.08 * rows[["observed", "high"]].max(axis=None) or 1),
        ylim=(len(rows) - 0.5, -0.5),
    )
    open_frame(ax)
