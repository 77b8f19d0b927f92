"""A posterior predictive check of how much the images of one category differ from each other."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from sharedparts.estimator import SharedParts, results_of
from sharedparts.model import Corpus
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, grid_axes, open_frame
from sharedparts.plots.chain_view import category_numbers, chain_caption
from sharedparts.plots.replication import replicated, spaced_draws
from sharedparts.plots.text import image_noun, literal, name_ticks, shortened

_NUM_REPLICATES, _FEWEST_IMAGES = 100, 3
_FALSE_ALARMS = 0.01  # For the whole plot.


def group_check(
    run: SharedParts, categories: Any = None, *, chain: int | None = None, axes: Any = None
) -> AxesArray:
    """Check whether the model reproduces the variation between the images of a category.

    This is a posterior predictive check. Dots show the observed statistics, and bars show their 90%
    range in replicated data. One panel per position axis shows the standard deviation of the
    images' mean positions. Another shows the chi-squared statistic of the image × word counts, per
    degree of freedom.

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
    results = results_of(run)
    chain, chosen = (
        results.chain_or_best(chain),
        category_numbers(run.corpus_.categories, categories),
    )
    table = variation(run, chosen, chain)
    statistics = table.groupby("statistic", sort=False)
    panels = grid_axes(axes, len(statistics), 3.6, 1.6 + 0.3 * len(chosen))
    for ax, (title, rows) in zip(panels, statistics, strict=True):
        _draw(ax, rows)
        literal(ax.set_title(str(title), size="medium"))
    panels[0].set_xlabel(f"Bars: replicated ({chain_caption(results, chain)})", size="small")
    return panels


def variation(run: SharedParts, categories: list[int], chain: int) -> pd.DataFrame:
    """One row per statistic and category: `observed`, `low`, `high` and `misfit`."""
    results, structure = results_of(run), results_of(run).structure
    sites = ["position"] * structure.has_positions + ["word"] * (structure.appearance == "word")
    draws = spaced_draws(results, chain, _NUM_REPLICATES)
    shared = {name: x for name, x in draws.items() if name not in structure.image_sites}
    corpus, made = replicated(results, categories, shared, *sites)
    actual = {"position": corpus.positions, "word": corpus.words}
    data = {site: np.concatenate([actual[site][None], made[site]]) for site in sites}
    rows = []
    for category in categories:
        images = np.flatnonzero((corpus.category_index == category) & (corpus.lengths > 0))
        for name, values in (
            _statistics(corpus, images, data) if len(images) >= _FEWEST_IMAGES else ()
        ):
            (low, high), roots = np.quantile(values[1:], [0.05, 0.95]), np.cbrt(values)
            is_outside = not values[1:].min() <= values[0] <= values[1:].max()
            score = is_outside * abs(roots[0] - roots[1:].mean()) / (roots[1:].std() or np.inf)
            rows.append((name, corpus.categories[category], values[0], low, high, score))
    if not rows:
        raise NothingToDrawError(
            f"No category has the {_FEWEST_IMAGES} images that this check needs."
        )
    table = pd.DataFrame(
        rows, columns=["statistic", "category", "observed", "low", "high", "misfit"]
    )
    return table.assign(misfit=table["misfit"] > stats.norm.isf(_FALSE_ALARMS / 2 / len(table)))


def _statistics(corpus: Corpus, images: np.ndarray, data: dict[str, np.ndarray]) -> list[Any]:
    """Each statistic's name, and its value in the observed data and then in each replicate."""
    spans, found = [slice(*corpus.offsets[image : image + 2]) for image in images], []
    if "position" in data:
        spreads = np.std(
            [data["position"][:, x].mean(axis=1, dtype=float) for x in spans], 0, ddof=1
        )
        for axis, values in zip(corpus.axis_names, spreads.T, strict=True):
            found.append((f"Sd of each {image_noun(corpus)}'s mean {shortened(axis)}", values))
    if "word" in data:
        size, name = corpus.num_words, shortened(corpus.columns.word) if corpus.columns else "word"
        tables = (
            np.array([np.bincount(row[x], None, size) for x in spans]) for row in data["word"]
        )
        found.append((f"Dispersion of the counts by {name}", np.array([*map(_dispersion, tables)])))
    return found


def _dispersion(counts: np.ndarray) -> float:
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    dof = max((len(counts) - 1) * (counts.shape[1] - 1), 1)
    return float(np.sum((counts - expected) ** 2 / expected) / dof)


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
