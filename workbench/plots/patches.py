"""What a part looks like: patches cut from the training photos."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from sharedparts.estimator import SharedParts
from sharedparts.features.arrays import Pixels
from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED
from sharedparts.plots.canvas import distinct_colours, single_axes
from sharedparts.plots.chain_view import ChainView, Floats, category_numbers
from sharedparts.plots.framing import Dims, Plane
from sharedparts.plots.part_points import draw_parts_points
from sharedparts.plots.pixels import Photo, photo_of, require_photos
from sharedparts.plots.text import name_ticks, shortened
from sharedparts.runs.results import checked_number

_TILE, _GAP = 48, 3  # In the mosaic's pixels.
_MOST_ROWS = 16
PATCH_SIZE = 0.18


def part_patches(
    run: SharedParts,
    parts: Sequence[int] | None = None,
    *,
    category: Any = None,
    num_patches: int = 10,
    patch_size: float = PATCH_SIZE,
    chain: int | None = None,
    dims: Dims = None,
    ax: Axes | None = None,
) -> Axes:
    """Show the appearance of each part, as a row of the training patches that it fits best.

    Each patch in a row comes from a different photo. Categories contribute patches in proportion to
    their weight on the part, and those with the largest weights are named. The number on the right
    is the part's overlap between chains, as in `part_stability`. A table of points has no patches,
    so each part instead gets a panel with its commonest types and its points.

    Args:
        run: A run that was fitted to a table of points, or to photos that have not been moved.
        parts: The numbers of the parts to show. None takes 16, by letting the categories take turns
            to choose their most heavily weighted part.
        category: A label, to use only that category's photos and weights. The unshared model needs
            one.
        num_patches: The largest number of patches per row.
        patch_size: The side of a patch, as a fraction of the square root of its photo's area.
        chain: The chain whose last point estimate is drawn. None takes the best-fitting chain.
        dims: The two position axes to draw, by name or number, if there are more than two.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.

    Example::

        plots.part_patches(run, [0, 3, 7]).figure.savefig("patches.png")
    """
    state = ChainView(run, chain)
    if not state.corpus.columns:
        require_photos(state.corpus)
    weights, labels = state.weights, state.corpus.categories
    if category is not None:
        weights = weights * np.eye(len(labels))[category_numbers(labels, [category])].T
    elif state.structure.unshared:
        raise ValueError(
            "Each category of the unshared model has its own parts. Pass category= to choose "
            "whose parts are shown."
        )
    if parts is None:
        by_turns = np.argsort(-weights[weights.any(axis=1)]).T.ravel()
        parts = sorted(list(dict.fromkeys(by_turns.tolist()))[:_MOST_ROWS])
    rows = [checked_number("part", part, weights.shape[1]) for part in np.ravel(parts).tolist()]
    if not (rows and num_patches >= 1 and patch_size > 0):
        raise ValueError(
            "Ask for at least one part and one patch, with a positive patch_size. Got "
            f"parts={rows}, num_patches={num_patches} and patch_size={patch_size}."
        )
    if state.corpus.columns:
        return draw_parts_points(state, Plane(state.corpus, dims), rows, weights, ax)

    chosen = [typical_features(state, part, weights)[:num_patches] for part in rows]
    strips = patch_strips(state.corpus, chosen, num_patches, patch_size)

    ax = single_axes(ax, 2.6 + 0.5 * num_patches, 0.2 + 0.5 * len(rows))
    extent = 0, num_patches, len(rows) - 0.5, -0.5
    ax.imshow(np.vstack(strips), extent=extent, origin="upper", interpolation="none")
    colours = distinct_colours(rows)
    for row, part in enumerate(rows):
        ax.add_patch(Rectangle((-0.3, row - 0.5), 0.22, 0.94, facecolor=colours.get(part, "0.6")))
    names = [f"{_users(weights[:, part], labels)}  ·  {part}" for part in rows]
    names = [name.removeprefix(f"{UNLABELLED}  ·  ") for name in names]
    name_ticks(ax.yaxis, names, longest=60, size="small")
    overlaps = state.stability(int(weights.sum(axis=1).argmax()))[rows]
    for row in np.flatnonzero(~np.isnan(overlaps)).tolist():
        ax.text(num_patches + 0.1, row, f"{overlaps[row]:.2f}", va="center", size="small")
    if not np.isnan(overlaps).all():
        ax.text(num_patches + 0.1, -0.5, "Overlap", va="bottom", size="x-small", color="0.35")
    ax.set(xlim=(-0.3, num_patches), xticks=[])
    ax.set_xlabel(state.caption.capitalize(), size="small", color="0.35")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def typical_features(state: ChainView, part: int, weights: Floats) -> list[int]:
    """The part's exemplars, with categories taking turns in proportion to their weights."""
    corpus, features = state.corpus, state.exemplars[state.training.parts[state.exemplars] == part]
    categories = corpus.category_index[corpus.image_index[features]]
    ranked = [
        ((rank + 0.5) / weights[category, part], feature)
        for category in np.flatnonzero(weights[:, part]).tolist()
        for rank, feature in enumerate(features[categories == category].tolist())
    ]
    return [feature for _, feature in sorted(ranked)]


def patch_strips(
    corpus: Corpus, rows: Sequence[Sequence[int]], length: int, size: float = PATCH_SIZE
) -> list[Pixels]:
    """For each row of features, their patches side by side. Each photo is read once."""
    mosaic = np.full((len(rows), _TILE + _GAP, length, _TILE + _GAP, 3), 255, np.uint8)
    wanted = defaultdict(list)
    for row, features in enumerate(rows):
        for column, feature in enumerate(features):
            wanted[int(corpus.image_index[feature])].append(
                (row, column, corpus.positions[feature])
            )
    for image, cells in wanted.items():
        photo = photo_of(corpus, image)
        for row, column, position in cells:
            mosaic[row, :_TILE, column, :_TILE] = _patch(photo, position, size)
    return list(mosaic.reshape(len(rows), _TILE + _GAP, length * (_TILE + _GAP), 3))


def _patch(photo: Photo, position: Floats, size: float) -> Pixels:
    height, width = photo.pixels.shape[:2]
    unit = np.sqrt(width * height)
    centre = position * unit + (np.array([width, height]) - 1) / 2
    side = max(round(size * unit), 1)
    cut = cv2.getRectSubPix(np.ascontiguousarray(photo.pixels), (side, side), centre.tolist())
    smoothing = cv2.INTER_AREA if side > _TILE else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(cut, (_TILE, _TILE), interpolation=smoothing), np.uint8)


def _users(weights: Floats, labels: tuple[Any, ...]) -> str:
    users = [user for user in np.argsort(-weights) if weights[user] > weights.max() / 3]
    names = ", ".join(shortened(labels[user], 16) for user in users[:2])
    return names + (f" +{len(users) - 2}" if len(users) > 2 else "")
