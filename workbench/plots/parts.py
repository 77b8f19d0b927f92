"""Each category's parts, as ellipses."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from sharedparts.estimator import SharedParts
from sharedparts.inference.posterior.datatree import AGREEMENT
from sharedparts.plots.canvas import AxesArray, distinct_colours, grid_axes, picture_frame
from sharedparts.plots.chain_view import ChainView, Floats, category_numbers, require_positions
from sharedparts.plots.pixels import MissingPhotoError, has_photos, photo_of
from sharedparts.plots.text import literal, shortened

_DRAWN_SHARE = 0.95  # Of a category's θ. The lighter parts would only add haze.
_MOST_NUMBERED = 12


def category_parts(
    run: SharedParts,
    categories: Any = None,
    *,
    chain: int = 0,
    most_parts: int = 16,
    photos: bool = True,
    axes: Any = None,
) -> AxesArray:
    """Each category's parts as ellipses at two standard deviations, bolder as θ is larger.

    Positions are offsets x − r from the reference position, so a shared part has the same place
    and number in every panel. A dashed part does not recur in every chain.

    Args:
        run: A fitted run whose model has positions.
        categories: One label or several, a panel each. None takes the first 24.
        chain: The chain whose last point estimate is drawn.
        most_parts: The heaviest parts are drawn, up to this many or to 95% of θ.
        photos: Whether to put the category's first training photo behind, moved by its r.
        axes: One axes a category.
    """
    require_positions(run)
    if most_parts < 1:
        raise ValueError(f"most_parts must be at least 1, not {most_parts}.")
    state = ChainView(run, chain)
    chosen = category_numbers(state.corpus.categories, categories)
    panels = grid_axes(axes, len(chosen), 2.9, 3.0)
    offsets = state.corpus.positions - state.references[state.corpus.image_index]
    low, high = np.quantile(offsets, [0.002, 0.998], axis=0)
    margin = 0.12 * ((high - low).max() or 1)
    missing = None
    for ax, category in zip(panels, chosen, strict=True):
        try:
            if photos and has_photos(state.corpus):
                _show_example(ax, state, category)
        except MissingPhotoError as error:
            missing = error
        _draw_parts(ax, state, category, most_parts)
        picture_frame(ax, low - margin, high + margin)
        literal(ax.set_title(shortened(state.corpus.categories[category]), size="medium"))
    if missing:
        warnings.warn(f"{missing} The parts are drawn without it.", stacklevel=2)
    return panels


def heaviest_parts(weights: Floats, most_parts: int) -> list[int]:
    order = np.argsort(-weights)
    enough = np.searchsorted(weights[order].cumsum(), _DRAWN_SHARE * weights.sum()) + 1
    return order[: min(int(enough), most_parts)].tolist()


def _show_example(ax: Axes, state: ChainView, category: int) -> None:
    if (image := state.example_of(category)) is not None:
        photo, reference = photo_of(state.corpus, image), state.references[image]
        photo.show_faded(ax, -photo.corner - reference, photo.corner - reference)


def _draw_parts(ax: Axes, state: ChainView, category: int, most_parts: int) -> None:
    weights = state.weights[category]
    parts = state.parameters.of_category(category)
    means, covs = parts.part_mean, parts.part_cov
    unstable = state.stability(category) < AGREEMENT
    heaviest = heaviest_parts(weights, most_parts)
    colours, count = distinct_colours(heaviest), len(heaviest)
    halo = [patheffects.withStroke(linewidth=2.2, foreground="white")]
    for rank, part in enumerate(heaviest):
        boldness, colour = weights[part] / weights.max(), colours.get(part, np.full(3, 0.4))
        ellipse = two_sd_ellipse(means[part], covs[part])
        ellipse.set(
            facecolor=(*colour, 0.28 * boldness),
            edgecolor=(*colour, 0.25 + 0.75 * boldness),
            linewidth=0.5 + 1.7 * boldness,
            linestyle="--" if unstable[part] else "-",
            gid=f"part {part}",
        )
        ax.add_patch(ellipse)
        if rank < _MOST_NUMBERED:
            x, y = means[part]
            number = ax.text(x, y, str(part), ha="center", va="center", size=8, weight="bold")
            number.set(color=0.75 * colour, path_effects=halo, clip_on=True)
    share = weights[heaviest].sum()
    caption = f"{count} of {len(weights)} parts, {share:.0%} of θ"
    if dashed := unstable[heaviest].sum():
        caption += f"\n{dashed} dashed: not in every chain"
    ax.set_xlabel(caption, size="small", color="0.35")


def two_sd_ellipse(mean: Floats, cov: Floats) -> Ellipse:
    variances, directions = np.linalg.eigh(cov)
    minor, major = 4 * np.sqrt(np.maximum(variances, 0))
    angle = np.degrees(np.arctan2(directions[1, 1], directions[0, 1]))
    return Ellipse((mean[0], mean[1]), major, minor, angle=angle)
