"""Trace plots of the chains, from their first iteration."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sharedparts.inference.posterior.modes import best_chain
from sharedparts.inference.posterior.overview import tree_of
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, colour_of, grid_axes, open_frame

if TYPE_CHECKING:
    from sharedparts.estimator import SharedParts
    from sharedparts.plots.canvas import GivenAxes

# The first of these that a sampler reports is its measure of fit.
_FITS = {
    "log_joint": "Log joint",
    "lp": "Log posterior density",
    "loss": "Loss (−ELBO)",
    "feature_log_likelihood": "Mean log likelihood",
}
_SECOND = {"occupied_parts": "Occupied parts", "n_steps": "Leapfrog steps"}


def traces(run: SharedParts | xr.DataTree, *, axes: GivenAxes = None) -> AxesArray:
    """Draw trace plots of the chains, to judge whether the warm-up was long enough.

    The first panel shows the sampler's measure of fit, such as the log joint density, with the
    warm-up shaded. The second shows the mean log likelihood after warm-up, by which the chains
    are ranked. The third shows the number of occupied
    parts, or of leapfrog steps for NUTS, and is left out if the algorithm reports neither.

    Args:
        run: A fitted estimator, or a tree from `to_arviz`.
        axes: One Matplotlib axes per panel. None makes a new figure.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    tree = tree_of(run)
    reported = tree["sample_stats"].data_vars if "sample_stats" in tree.children else {}
    fit = next((name for name in _FITS if name in reported), None)
    if fit is None:
        raise NothingToDrawError(
            f"There is nothing to trace: the run reports none of {list(_FITS)} in its sample_stats."
        )
    second = [name for name in _SECOND if name in reported][:1]
    panels = grid_axes(axes, 2 + len(second), 3.5, 2.8)
    _trace(panels[0], tree, fit, _FITS[fit], with_warmup=True)
    ranking = "feature_log_likelihood" if "feature_log_likelihood" in reported else fit
    _trace(panels[1], tree, ranking, f"{_FITS[ranking]} (ranks chains)", with_warmup=False)
    for name in second:
        _trace(panels[2], tree, name, _SECOND[name], with_warmup=True)
        panels[2].set_ylim(0, 1.1 * panels[2].dataLim.ymax)
        panels[2].yaxis.set_major_locator(MaxNLocator(5, integer=True))
    entries, columns = panels[0].get_legend_handles_labels(), 1 + len(panels[0].lines) // 9
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}  # Level traces fill their panels.
    panels[-1].legend(*entries, frameon=False, fontsize="small", ncols=columns, **beside)
    return panels


def _trace(ax: Axes, tree: xr.DataTree, name: str, title: str, with_warmup: bool) -> None:
    stats = tree["sample_stats"][name].dropna("draw", how="all")  # Thinning leaves gaps.
    warmup = tree.children.get("warmup_sample_stats", xr.DataTree())
    num_warmup = warmup.sizes.get("draw", 0)
    iterations, values = num_warmup + 1 + stats["draw"].values, stats.values
    if with_warmup and name in warmup:
        iterations = np.concatenate([np.arange(1, num_warmup + 1), iterations])
        values = np.concatenate([warmup[name].values, values], axis=1)
        ax.axvspan(0, num_warmup + 0.5, color="0.93", linewidth=0, label="warm-up")
    best = best_chain(tree) if len(values) > 1 else None
    for chain, line in enumerate(values):
        ax.plot(
            iterations,
            line,
            color=colour_of(chain),
            linewidth=1,
            label=f"chain {chain}" + " (best)" * (chain == best),
        )
    ax.set_title(title, size="medium", loc="right")  # The axis's multiplier sits on the left.
    ax.set_xlabel("Iteration", size="small")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.tick_params(labelsize="small")
    ax.margins(x=0)
    open_frame(ax)
