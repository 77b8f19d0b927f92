"""Which parts can be trusted, and how many there are."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sharedparts.inference.posterior.modes import independent_chains
from sharedparts.inference.posterior.overview import HasPosterior, counts_in_use, tree_of
from sharedparts.inference.start.optima import AGREEMENT
from sharedparts.plots.canvas import NothingToDrawError, colour_of, open_frame, single_axes
from sharedparts.plots.text import name_ticks

_MOST_NUMBERED = 48


def part_stability(run: HasPosterior | xr.DataTree, *, ax: Axes | None = None) -> Axes:
    """Show which parts are found by every chain, as bars of their overlap between chains.

    Each bar is a part's smallest overlap between any two chains, and the most stable parts come
    first. A part is said to recur if its overlap is at least 0.9 and the chains' intervals for it
    are compatible. Parts with too few features to be matched are left out. For a refined run, the
    plot shows the independent chains from before the refinement.

    Args:
        run: A fitted estimator with at least two chains, or a tree from `to_arviz`.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    alignment = alignment_of(tree_of(run)).stack(bar=[...]).sortby("agreement", ascending=False)
    shown = alignment.isel(bar=~alignment["minor"].values)
    overlaps, recurs = shown["agreement"].values, shown["agreed"].values
    ax = single_axes(ax, min(4 + 0.14 * len(overlaps), 9), 2.8)
    bar_positions = np.arange(len(overlaps))
    numbered = len(overlaps) <= _MOST_NUMBERED and "category" not in shown.coords
    ax.bar(
        bar_positions,
        overlaps,
        0.8 if numbered else 1,
        color=np.where(recurs, "#1f77b4", "#b8bec9"),
    )
    ax.axhline(AGREEMENT, color="0.3", linestyle=":", linewidth=1)
    if numbered:
        name_ticks(ax.xaxis, shown["part"].values.tolist(), size=9 if len(overlaps) <= 24 else 7)
    count = int(alignment["minor"].sum())
    minor = f"\n{count} more are nearly empty" * bool(count)
    ax.set_title(
        f"{recurs.sum()} of {len(overlaps)} parts recur in every chain{minor}", size="medium"
    )
    ax.set(ylim=(0, 1.03), xlabel="Part" if numbered else "Parts, most stable first")
    ax.set_ylabel("Overlap between chains")
    ax.margins(x=0.01)
    open_frame(ax)
    return ax


def parts_in_use(
    run: HasPosterior | xr.DataTree, *, min_share: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the distribution of the number of parts in use, separately for each chain.

    Args:
        run: A fitted estimator, or a tree from `to_arviz`.
        min_share: The threshold at which a part counts as in use. See
            `sharedparts.inference.parts_in_use`, which returns the numbers that are drawn here.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    counts, limit = counts_in_use(tree_of(run), min_share)
    ax, width = single_axes(ax, 5.5, 2.8), 0.8 / len(counts)
    for chain, own in enumerate(counts):
        values, times = np.unique(own, return_counts=True)
        bar_positions = values - 0.4 + width * (chain + 0.5)
        ax.bar(
            bar_positions, times / len(own), width, color=colour_of(chain), label=f"chain {chain}"
        )
    ax.set(xlabel=f"Parts in use, of at most {limit}", ylabel="Share of the chain's draws")
    ax.set_xlim(max(counts.min() - 2.5, 0.4), min(counts.max() + 2.5, limit + 0.6))
    if np.mean(counts == limit) > 0.5:
        ax.set_title("All parts are in use, so the data may hold more", size="medium")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    open_frame(ax)
    return ax


def alignment_of(tree: xr.DataTree) -> xr.Dataset:
    """`agreement`, `agreed` and `minor` for each part, between the independent chains."""
    record = independent_chains(tree)
    if record.sizes["independent_chain"] == 1:
        raise NothingToDrawError(
            "One chain cannot show which parts recur. Fit again with at least two chains."
        )
    if "agreement" not in record:
        raise NothingToDrawError("This run's parts have not been matched between chains.")
    found = record[["agreement", "agreed", "minor"]]
    return found.assign_coords({dim: np.arange(size) for dim, size in found.sizes.items()})
