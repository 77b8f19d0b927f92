"""Drawing a part of a table of points, as its commonest types and a sample of its points."""

import math

import numpy as np
from matplotlib.axes import Axes

from sharedparts.plots.canvas import distinct_colours, single_axes
from sharedparts.plots.chain_view import ChainView
from sharedparts.plots.framing import Floats, Plane
from sharedparts.plots.text import literal, shortened

_MOST_DOTS, _NUM_TYPES, _NUM_COLUMNS = 400, 3, 4


def points_of(state: ChainView, part: int, weights: Floats) -> np.ndarray:
    """The features that the part explains best, in the weighted categories."""
    in_category = weights[state.corpus.category_index, part][state.corpus.image_index] > 0
    return np.flatnonzero((state.training.parts == part) & in_category)


def draw_parts_points(
    state: ChainView, plane: Plane, parts: list[int], weights: Floats, ax: Axes | None
) -> Axes:
    """One part is drawn on the axes itself, and several on a grid of its `child_axes`."""
    columns = min(len(parts), _NUM_COLUMNS)
    rows = math.ceil(len(parts) / columns)
    ax = single_axes(ax, 3.2 * columns, 3.2 * rows)
    box, colours = plane.box(state.corpus.positions, 0.05), distinct_colours(parts)
    for index, part in enumerate(parts):
        row, column = divmod(index, columns)
        bounds = (column + 0.17) / columns, 1 - (row + 0.82) / rows, 0.8 / columns, 0.56 / rows
        panel, category = ax.inset_axes(bounds) if parts[1:] else ax, weights[:, part].argmax()
        points = state.corpus.positions[points_of(state, part, weights)]
        with plane.framing(panel, box):
            x, y = plane.of(points[:: len(points) // _MOST_DOTS + 1]).T
            panel.set_xlabel(f"{len(x):,} of its {len(points):,} points")
            panel.scatter(x, y, 7, color=colours.get(part, "0.4"), lw=0, gid=f"part {part}")
        types = state.commonest_types(part, int(category), _NUM_TYPES)
        lines = [f"Part {part} ({state.caption})"]
        lines += [f"{share:.0%} {shortened(name)}" for name, share in types]
        literal(panel.set_title("\n".join(lines), size="small", loc="left"))
    if parts[1:]:
        ax.set_axis_off()
    return ax
