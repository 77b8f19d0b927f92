"""Posterior predictive checks: the training data against data that the fitted model makes up."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpyro.infer import Predictive
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import gaussian_filter

from sharedparts.estimator import SharedParts, results_of
from sharedparts.inference.posterior.datatree import sites_in
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.graphs import Traced
from sharedparts.model.numerics.plane import take
from sharedparts.model.numerics.precision import precision
from sharedparts.model.parameters import Parameters
from sharedparts.plots.canvas import (
    AxesArray,
    NothingToDrawError,
    grid_axes,
    open_frame,
    picture_frame,
)
from sharedparts.plots.chain_view import Floats, category_numbers, checked_number, require_positions
from sharedparts.plots.text import literal, name_legend, shortened

_FEATURES_A_CATEGORY = 4000
_WORD_REPLICATES, _POSITION_REPLICATES = 100, 5
_BINS, _SMOOTHING = 60, 2.0
_MOST_DOTS = 1200
_MADE_UP = "tab:orange"


def word_check(
    run: SharedParts, categories: Any = None, *, chain: int = 0, axes: Any = None
) -> AxesArray:
    """Each category's word counts (dots), and the 90% band of counts in replicated data.

    Words are sorted by their replicated frequency. If far fewer than 90% of the dots are inside,
    the parts cannot reproduce that category's words. The arguments are as in `category_parts`.
    """
    if results_of(run).structure.appearance != "word":
        raise NothingToDrawError("This run's model observes descriptors, so it has no words.")
    chosen = category_numbers(run.corpus_.categories, categories)
    corpus, _, made = _replicate(run, chain, chosen, "word", _WORD_REPLICATES)
    panels = grid_axes(axes, len(chosen), 3.0, 2.4)
    for ax, category in zip(panels, chosen, strict=True):
        own = corpus.category_index[corpus.image_index] == category
        observed, *replicated = (
            np.bincount(words[own], minlength=corpus.num_words) for words in (corpus.words, *made)
        )
        order = np.argsort(-np.mean(replicated, axis=0), kind="stable")
        low, high = np.quantile(replicated, [0.05, 0.95], axis=0, method="nearest")[:, order]
        observed, ranks = observed[order], np.arange(1, corpus.num_words + 1)
        inside = (low <= observed) & (observed <= high)
        band = ax.fill_between(ranks, low, high, step="mid", color=_MADE_UP, alpha=0.45, lw=0)
        dots = ax.scatter(ranks, observed, s=min(9, 600 / len(ranks) + 1), c="0.15", linewidths=0)
        ax.set_yscale("function", functions=(_signed_root, _signed_square))
        ax.set_ylim(bottom=-0.1)
        ax.tick_params(labelsize="x-small")
        ax.locator_params(nbins=5)
        ax.set_xlabel(f"Word rank; {inside.mean():.0%} in the band", size="small", color="0.35")
        open_frame(ax)
        _name_panel(ax, corpus, category)
    panels[0].set_ylabel("Count", size="small")
    name_legend(panels[0], [dots, band], ["observed", "replicated"], fontsize="x-small")
    return panels


def position_check(
    run: SharedParts, categories: Any = None, *, chain: int = 0, axes: Any = None
) -> AxesArray:
    """Each category's offsets x − r (dots), and the regions with 50% and 90% of replicated ones.

    The arguments are as in `category_parts`.
    """
    require_positions(run)
    chosen = category_numbers(run.corpus_.categories, categories)
    corpus, parameters, made = _replicate(run, chain, chosen, "position", _POSITION_REPLICATES)
    r = parameters.reference
    shifts = np.zeros_like(made) if r is None else r[:, corpus.image_index]
    observed, replicated = corpus.positions - shifts, made - shifts
    low, high = np.quantile(observed.reshape(-1, 2), [0.002, 0.998], axis=0)
    margin = 0.2 * ((high - low).max() or 1)
    box = np.array([low - margin, high + margin])
    panels = grid_axes(axes, len(chosen), 2.9, 3.0)
    for ax, category in zip(panels, chosen, strict=True):
        own = corpus.category_index[corpus.image_index] == category
        if own.any():
            _compare_positions(ax, observed[-1, own], replicated[:, own].reshape(-1, 2), box)
        picture_frame(ax, *box)
        _name_panel(ax, corpus, category)
    handles = [Line2D([], [], c="0.15", ls="", marker="."), Patch(fc=_MADE_UP, alpha=0.45)]
    style = {"fontsize": "x-small", "loc": "upper center", "ncols": 2, "borderaxespad": 0.1}
    name_legend(panels[0], handles, ["observed", "replicated"], **style)
    return panels


def _replicate(
    run: SharedParts, chain: int, categories: list[int], site: str, count: int
) -> tuple[Corpus, Parameters, np.ndarray]:
    """A sample of the training features, some draws, and the site as the model itself makes it."""
    results = results_of(run)
    if results.task.model is None:
        raise NothingToDrawError("Replicated data needs your own model: load(path, model=...).")
    call, structure, posterior = results.task.call(), results.structure, run.posterior_["posterior"]
    spaced = np.linspace(0, posterior.sizes["draw"] - 1, count).round().astype(int)
    chain = checked_number("chain", chain, posterior.sizes["chain"])
    draws = take(sites_in(run.posterior_, structure), (chain, spaced))
    corpus = call.corpus
    images = np.bincount(corpus.category_index, minlength=corpus.num_categories)[categories]
    corpus = corpus.subsample(features_per_image=_FEATURES_A_CATEGORY // max(images.max(), 1) + 1)
    blank = call.with_corpus(corpus.without_observations())
    with precision(results.float64):
        made = np.asarray(_predict(blank, draws, structure.scope + site))
        return corpus, parameters_of(call, structure, draws), made


def _predict(call: ModelCall, draws: Draw, site: str) -> jax.Array:
    def predict(corpus: Corpus, draws: Draw) -> jax.Array:
        return Predictive(call.run_on, draws, return_sites=[site])(jax.random.key(0), corpus)[site]

    return _evaluated(Traced.of(predict, call.corpus, draws), call.corpus, draws)


_evaluated = compiled(Traced.__call__)


def _compare_positions(ax: Axes, observed: Floats, replicated: Floats, box: Floats) -> None:
    counts, *edges = np.histogram2d(replicated[:, 0], replicated[:, 1], _BINS, box.T)
    grid = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    density = gaussian_filter(counts, _SMOOTHING)
    density_at = RegularGridInterpolator(grid, density, bounds_error=False, fill_value=0)
    outer, inner = np.quantile(density_at(replicated), [0.1, 0.5])
    for level in (outer, inner):
        ax.contourf(*grid, density.T, [level, density.max() + 1], colors=_MADE_UP, alpha=0.28)
    x, y = observed[:: len(observed) // _MOST_DOTS + 1].T
    ax.scatter(x, y, s=min(9, 1500 / len(x)), c="0.15", linewidths=0, rasterized=True)
    shares = [np.mean(density_at(observed) >= level) for level in (inner, outer)]
    ax.set_xlabel("{:.0%} and {:.0%} inside".format(*shares), size="small", color="0.35")


def _name_panel(ax: Axes, corpus: Corpus, category: int) -> None:
    literal(ax.set_title(shortened(corpus.categories[category]), size="medium"))


# Counts are about Poisson, so on a square-root scale the band has an even width.
def _signed_root(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.sqrt(np.abs(values))


def _signed_square(values: np.ndarray) -> np.ndarray:
    return values * np.abs(values)
