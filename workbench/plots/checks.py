"""Posterior predictive checks, which compare the training data with replicated data."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter

from sharedparts.estimator import SharedParts, results_of
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED, has_types, nouns_of
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import stacked
from sharedparts.plots.canvas import (
    AxesArray,
    NothingToDrawError,
    grid_axes,
    open_frame,
)
from sharedparts.plots.chain_view import (
    Floats,
    category_numbers,
    chain_caption,
    require_model,
    require_positions,
    say_which,
)
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.text import literal, name_legend, shortened
from sharedparts.recognition.replication import replicated, spaced_draws

_WORD_REPLICATES, _POSITION_REPLICATES = 100, 5
_BINS, _SMOOTHING = 60, 2.0
_MOST_DOTS, _MOST_NAMED = 1200, 30
_MADE_UP = "tab:orange"


def word_check(
    run: SharedParts, categories: Any = None, *, chain: int | None = None, axes: Any = None
) -> AxesArray:
    """Check whether the model reproduces each category's word frequencies.

    This is a posterior predictive check. Dots show the observed word counts, and the band covers
    90% of the counts in replicated data. Words are sorted by their replicated frequency. If far
    fewer than 90% of the dots are inside the band, the parts cannot reproduce that category's
    words.

    Args:
        run: A fitted estimator whose model observes words.
        categories: One label or several. None takes the first 24 categories.
        chain: The chain whose draws are used. None takes the best-fitting chain.
        axes: One Matplotlib axes per category. None makes a new figure.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    if results_of(run).structure.appearance != "word" or not has_types(run.corpus_):
        raise NothingToDrawError("This run's model observes no words or types that it could check.")
    require_model(results_of(run))
    chosen = category_numbers(run.corpus_.categories, categories)
    chain = results_of(run).chain_or_best(chain)
    draws = spaced_draws(results_of(run), chain, _WORD_REPLICATES)
    corpus, made = replicated(results_of(run), chosen, draws, "word")
    cells = corpus.category_index[corpus.image_index] * corpus.num_words
    shape = corpus.num_categories, corpus.num_words
    counts = np.array(
        [
            np.bincount(cells + each["word"], minlength=np.prod(shape)).reshape(shape)[chosen]
            for each in itertools.chain([{"word": corpus.words}], made)
        ]
    )
    panels = grid_axes(axes, len(chosen), 3.0, 2.4 + bool(corpus.word_names))
    for ax, category, (observed, *replicates) in zip(
        panels, chosen, counts.swapaxes(0, 1), strict=True
    ):
        order = np.argsort(-np.mean(replicates, axis=0), kind="stable")
        low, high = np.quantile(replicates, [0.05, 0.95], axis=0, method="nearest")[:, order]
        observed, ranks = observed[order], np.arange(1, corpus.num_words + 1)
        inside = (low <= observed) & (observed <= high)
        band = ax.fill_between(ranks, low, high, step="mid", color=_MADE_UP, alpha=0.45, lw=0)
        dots = ax.scatter(ranks, observed, s=min(9, 600 / len(ranks) + 1), c="0.15", linewidths=0)
        for artist in band, dots:  # Hundreds of words would make a large vector picture.
            artist.set_rasterized(len(ranks) > _MOST_NAMED)
        ax.set_yscale("function", functions=(_signed_root, _signed_square))
        ax.set_ylim(bottom=-0.1)
        ax.tick_params(labelsize="x-small")
        ax.locator_params(nbins=5)
        ax.set_xlabel(
            f"Rank of the {nouns_of(corpus).word}; {inside.mean():.0%} in the band",
            size="small",
            color="0.35",
        )
        if 0 < len(corpus.word_names) <= _MOST_NAMED:
            names = [shortened(corpus.word_names[word], 18) for word in order]
            ax.set_xticks(ranks, names, rotation=90, size=6)
            for label in ax.get_xticklabels():
                literal(label)
        open_frame(ax)
        _name_panel(ax, corpus, category)
    panels[0].set_ylabel("Count", size="small")
    name_legend(panels[0], [dots, band], _legend(run, chain), fontsize="x-small")
    return say_which(panels, corpus, categories)


def position_check(
    run: SharedParts,
    categories: Any = None,
    *,
    chain: int | None = None,
    dims: Dims = None,
    axes: Any = None,
    ax: Axes | None = None,
) -> AxesArray:
    """Check whether the model reproduces the positions of each category's features.

    This is a posterior predictive check. Dots show the observed offsets x − r from the reference
    position, and shaded regions hold 50% and 90% of the replicated offsets. For a table of points,
    the positions x themselves are shown. The check pools a category's images, so use `group_check`
    to test how they differ.

    Args:
        run: A fitted estimator whose model has positions.
        categories: One label or several. None takes the first 24 categories.
        chain: The chain whose draws are used. None takes the best-fitting chain.
        dims: The two position axes to draw, by name or number, if there are more than two.
        axes: One Matplotlib axes per category. None makes a new figure.
        ax: An alternative to `axes` for a single category.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    require_positions(run)
    results, plane = results_of(run), Plane(run.corpus_, dims)
    chosen = category_numbers(run.corpus_.categories, categories)
    draws = spaced_draws(results, chain := results.chain_or_best(chain), _POSITION_REPLICATES)
    require_model(results)
    corpus, each = replicated(results, chosen, draws, "position")
    made = stacked(list(each))
    with precision(results.float64):
        r = parameters_of(results.task.fitted_call(), results.structure, draws).reference
    shifts = 0 * made["position"] if r is None or plane.is_table else r[:, corpus.image_index]
    box = plane.box(corpus.positions - shifts, 0.2)
    observed, replicates = plane.of(corpus.positions - shifts), plane.of(made["position"] - shifts)
    panels = grid_axes(axes if ax is None else ax, len(chosen), *plane.panel_size)
    for ax, category in zip(panels, chosen, strict=True):
        own = corpus.category_index[corpus.image_index] == category
        with plane.framing(ax, box):
            if own.any():
                _compare_positions(ax, observed[-1, own], replicates[:, own].reshape(-1, 2), box)
        _name_panel(ax, corpus, category)
    handles = [Line2D([], [], c="0.15", ls="", marker="."), Patch(fc=_MADE_UP, alpha=0.45)]
    style = {"fontsize": "x-small", "loc": "upper center", "ncols": 2, "borderaxespad": 0.1}
    name_legend(panels[0], handles, _legend(run, chain), **style)
    return say_which(panels, corpus, categories)


def _compare_positions(ax: Axes, observed: Floats, made: Floats, box: Floats) -> None:
    counts, *edges = np.histogram2d(made[:, 0], made[:, 1], _BINS, box.T)
    grid = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    density = gaussian_filter(counts, _SMOOTHING)
    density_at = RegularGridInterpolator(grid, density, bounds_error=False, fill_value=0)
    outer, inner = np.quantile(density_at(made), [0.1, 0.5])
    for level in (outer, inner):
        ax.contourf(*grid, density.T, [level, density.max() + 1], colors=_MADE_UP, alpha=0.28)
    x, y = observed[:: len(observed) // _MOST_DOTS + 1].T
    ax.scatter(x, y, s=min(9, 1500 / len(x)), c="0.15", linewidths=0, rasterized=True)
    some = f"\nDots: {len(x):,} of {len(observed):,}" * (len(x) < len(observed))
    shares = [np.mean(density_at(observed) >= level) for level in (inner, outer)]
    ax.set_xlabel("{:.0%} and {:.0%} inside".format(*shares) + some, size="small", color="0.35")


def _legend(run: SharedParts, chain: int) -> list[str]:
    return ["observed", f"replicated ({chain_caption(results_of(run), chain)})"]


def _name_panel(ax: Axes, corpus: Corpus, category: int) -> None:
    if (label := corpus.categories[category]) != UNLABELLED:
        literal(ax.set_title(shortened(label), size="medium"))


# Counts are about Poisson, so on a square-root scale the band has an even width.
def _signed_root(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.sqrt(np.abs(values))


def _signed_square(values: np.ndarray) -> np.ndarray:
    return values * np.abs(values)
