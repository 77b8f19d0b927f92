"""Each category's parts, as ellipses."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes

from sharedparts.estimator import SharedParts
from sharedparts.plots.canvas import AxesArray, distinct_colours, grid_axes
from sharedparts.plots.chain_view import (
    ChainView,
    Floats,
    category_numbers,
    require_positions,
    say_which,
)
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.pixels import MissingPhotoError, has_photos, photo_of
from sharedparts.plots.text import literal, shortened

_DRAWN_SHARE = 0.95  # Of a category's θ. The lighter parts would only add haze.
_MOST_NUMBERED, _LABEL_SIZE = 12, 0.055


def category_parts(
    run: SharedParts,
    categories: Any = None,
    *,
    chain: int | None = None,
    most_parts: int = 16,
    photos: bool = True,
    dims: Dims = None,
    axes: Any = None,
    ax: Axes | None = None,
) -> AxesArray:
    """Draw the position distributions of each category's parts, with one panel per category.

    Each part is an ellipse at two standard deviations, which is bolder the larger its weight θ in
    the category. A dashed ellipse marks a part that was not found by every chain. A multivariate
    Student-t part is drawn from its scale matrix, because it may have no covariance.

    Positions are offsets x − r from the reference position, so a shared part has the same position
    and number in every panel. A table of points is drawn in its own coordinates instead, and
    each ellipse then includes the spread of the groups' shifts, so that it holds the part's points.

    Args:
        run: A fitted estimator whose model has positions.
        categories: One label or several. None takes the first 24 categories.
        chain: The chain whose last point estimate is drawn. None takes the best-fitting chain.
        most_parts: The largest number of parts per panel. Parts are drawn in order of weight, until
            there are this many or they cover 95% of θ.
        photos: Whether to show the category's first training photo behind, shifted by its r.
        dims: The two position axes to draw, by name or number, if there are more than two.
        axes: One Matplotlib axes per category. None makes a new figure. For a table of points they
            may already show something, such as a map.
        ax: An alternative to `axes` for a single category.

    Returns:
        A flat array of the axes that were drawn on, one per panel.

    Example::

        panels = plots.category_parts(run, ["car", "ferry"])
        panels[0].figure.savefig("parts.png")
    """
    require_positions(run)
    if most_parts < 1:
        raise ValueError(f"most_parts must be at least 1, not {most_parts}.")
    state = ChainView(run, chain)
    chosen = category_numbers(state.corpus.categories, categories)
    plane, missing = Plane(state.corpus, dims), None
    panels = grid_axes(axes if ax is None else ax, len(chosen), *plane.panel_size)
    box = plane.box(state.drawn_positions, 0.12)
    for ax, category in zip(panels, chosen, strict=True):
        with plane.framing(ax, box):
            try:
                if photos and has_photos(state.corpus):
                    _show_example(ax, state, category)
            except MissingPhotoError as error:
                missing = error
            _draw_parts(ax, state, plane, box, category, most_parts)
        literal(ax.set_title(shortened(state.corpus.categories[category]), size="medium"))
    if missing:
        warnings.warn(f"{missing} The parts are drawn without it.", stacklevel=2)
    return say_which(panels, state.corpus, categories)


def heaviest_parts(weights: Floats, most_parts: int) -> list[int]:
    order = np.argsort(-weights)
    enough = np.searchsorted(weights[order].cumsum(), _DRAWN_SHARE * weights.sum()) + 1
    return order[: min(int(enough), most_parts)].tolist()


def apart(places: Floats) -> list[int]:
    """Choose the labels that would hide no earlier one, from their places as shares of a panel."""
    kept: list[int] = []
    for number, place in enumerate(places):
        if (np.abs(places[kept] - place).max(axis=1, initial=0) > _LABEL_SIZE).all():
            kept.append(number)
    return kept


def _show_example(ax: Axes, state: ChainView, category: int) -> None:
    if (image := state.example_of(category)) is not None:
        photo, reference = photo_of(state.corpus, image), state.references[image]
        photo.show_faded(ax, -photo.corner - reference, photo.corner - reference)


def _draw_parts(
    ax: Axes, state: ChainView, plane: Plane, box: Floats, category: int, most_parts: int
) -> None:
    weights = state.weights[category]
    means, covs = state.outlines(category)
    unstable = ~state.recurs(category)
    heaviest = heaviest_parts(weights, most_parts)
    colours, count = distinct_colours(heaviest), len(heaviest)
    halo = [patheffects.withStroke(linewidth=2.2, foreground="white")]
    numbered = apart(plane.of(means[0, heaviest[:_MOST_NUMBERED]]) / (box[1] - box[0]))
    for rank, part in enumerate(heaviest):
        boldness, colour = weights[part] / weights.max(), colours.get(part, np.full(3, 0.4))
        for mean, cov in zip(means[:, part], covs[:, part], strict=True):
            ellipse = plane.ellipse(mean, cov)
            ellipse.set(
                facecolor=(*colour, 0.28 * boldness),
                edgecolor=(*colour, 0.25 + 0.75 * boldness),
                linewidth=0.5 + 1.7 * boldness,
                linestyle="--" if unstable[part] else "-",
                gid=f"part {part}",
            )
            ax.add_patch(ellipse)
        if rank in numbered:
            x, y = plane.of(means[0, part])
            number = ax.text(x, y, str(part), ha="center", va="center", size=8, weight="bold")
            number.set(color=0.75 * colour, path_effects=halo, clip_on=True)
    share = weights[heaviest].sum()
    caption = f"{count} of {len(weights)} parts, {share:.0%} of the weight\n({state.caption})"
    if dashed := unstable[heaviest].sum():
        caption += f"\n{dashed} dashed: not in every chain"
    ax.set_xlabel(caption, size="small", color="0.35")
