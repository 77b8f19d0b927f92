"""Maps of the categories' densities, and of the difference between two of them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, PowerNorm

from sharedparts.densities.population import Population, population_of
from sharedparts.estimator import SharedParts, results_of
from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED
from sharedparts.plots.canvas import AxesArray, NothingToDrawError, grid_axes, single_axes
from sharedparts.plots.chain_view import category_numbers, require_positions, say_which
from sharedparts.plots.framing import Dims, Floats, Plane
from sharedparts.plots.text import literal, shortened

INTERVAL = 0.05, 0.95
_NUM_CELLS = 2500
# A narrow part is far denser than the rest, so the colours end at this quantile of the cells.
_BRIGHTEST = 0.995
# A difference below this share of the colours' range is not outlined, since it cannot matter.
_NEGLIGIBLE = 0.05


class Grid:
    """The cells of a map, in a slice or a margin of the positions.

    Attributes:
        plane: The two axes that are shown.
        box: The map's low and high corners.
        centres: The cells' centres along each of the two axes.
        caption: What was done with the other axes, if there are any.
    """

    def __init__(
        self, corpus: Corpus, dims: Dims, at: Mapping[Any, float] | None, count: int = _NUM_CELLS
    ) -> None:
        known, at = corpus.axis_names, dict(at or {})
        if unknown := [name for name in at if name not in known]:
            raise ValueError(f"at must name some of the axes {known}, not {unknown[0]!r}.")
        free = [name for name in known if name not in at]
        if dims is None and len(free) > 2:
            raise NothingToDrawError(
                f"Positions with {len(known)} axes cannot be drawn in the plane. Pick a margin, as "
                f"in dims={tuple(free[:2])}, or a slice, as in at={dict.fromkeys(free[2:], 0)}."
            )
        self.plane = Plane(corpus, free if dims is None and at else dims)
        if twice := [known[index] for index in self.plane.indices if known[index] in at]:
            raise ValueError(f"The axis {twice[0]!r} is in both dims and at. Leave it out of one.")
        self.box = self.plane.box(corpus.positions, 0.04)
        sides = self.box[1] - self.box[0]
        ratio = np.clip(sides[0] / sides[1], 1 / 3, 3)
        shape = np.round(np.sqrt(count * np.array([ratio, 1 / ratio]))).astype(int)
        self.centres = [
            low + (np.arange(n) + 0.5) * side / n
            for low, side, n in zip(self.box[0], sides, shape, strict=True)
        ]
        cells = np.stack(np.meshgrid(*self.centres), axis=-1).reshape(-1, 2)
        self._positions = np.hstack([cells, np.tile([*at.values()], (len(cells), 1))])
        self._axes = [*self.plane.indices, *map(known.index, at)]
        self._blur = np.pad(sides / shape / 2, (0, len(at)))
        summed = [str(name) for n, name in enumerate(known) if n not in self._axes]
        notes = [f"{shortened(name)} = {value:g}" for name, value in at.items()]
        self.caption = ", ".join(notes + [f"summed over {shortened(x)}" for x in summed])

    def densities(self, population: Population) -> Floats:
        """Return draws of the densities, with the axes (draw, category, types, y, x)."""
        found = population.densities(self._positions, self._axes, self._blur)
        return found.reshape(*found.shape[:3], *map(len, self.centres[::-1]))

    def around(self, cells: np.ndarray) -> list[Any]:
        """Return closed lines around the chosen cells, along the map's edge where they reach it."""
        x, y = (np.pad(each, 1, "reflect", reflect_type="odd") for each in self.centres)
        return [*contour_generator(x, y, np.pad(1.0 * cells, 1)).lines(0.5)]


def density(
    run: SharedParts,
    categories: Any = None,
    *,
    word: Any = None,
    cluster: Hashable | None = None,
    dims: Dims = None,
    at: Mapping[Any, float] | None = None,
    axes: Any = None,
    ax: Axes | None = None,
) -> AxesArray:
    """Map the posterior mean of each category's density, on one scale of colours.

    The map is transparent where the density is low, so that a pitch or a brain shows through.

    Args:
        run: A fitted estimator whose model has positions.
        categories: One label or several. None takes the first 24 categories.
        word: A type or a list of types, to which the density is restricted.
        cluster: As in `SharedParts.share`.
        dims: The two axes to draw, if there are more. The density is summed over the others.
        at: A value for each axis along which to slice instead, such as `{"z": -6}`.
        axes: One Matplotlib axes per category, which may already show something.
        ax: An alternative to `axes` for a single category.

    Returns:
        A flat array of the axes that were drawn on, one per panel.
    """
    require_positions(run)
    corpus = run.corpus_
    grid, chosen = Grid(corpus, dims, at), category_numbers(corpus.categories, categories)
    panels = grid_axes(axes if ax is None else ax, len(chosen), *grid.plane.panel_size)
    means = grid.densities(population_of(results_of(run), word, cluster)).mean(axis=0)[chosen, 0]
    # A square root keeps a diffuse category visible beside a concentrated one.
    colours = ScalarMappable(PowerNorm(0.5, 0, brightest(means)), colormaps["YlOrRd"])
    for panel, category, mean in zip(panels, chosen, means, strict=True):
        _paint(panel, grid, colours, mean, np.clip(2.5 * colours.norm(mean) - 0.1, 0, 0.85))
        label = corpus.categories[category]
        title = "" if label == UNLABELLED else shortened(label)
        literal(panel.set_title(_title(title, word, grid), size="medium"))
    for figure in dict.fromkeys(panel.figure for panel in panels):
        _colour_bar([x for x in panels if x.figure is figure], colours, "Density", "max")
    return say_which(panels, corpus, categories)


def difference(
    run: SharedParts,
    a: Hashable,
    b: Hashable,
    *,
    word: Any = None,
    cluster: Hashable | None = None,
    dims: Dims = None,
    at: Mapping[Any, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Map the density of category `a` minus that of `b`, and outline where it is credible.

    Inside the outlines, the 90% interval of the difference excludes zero. The colours are pale
    elsewhere. Each interval is for one position, so about a tenth of a map is outlined even if the
    categories are alike. To test a region, use `SharedParts.share`.

    Args:
        run: A fitted estimator whose model has positions.
        a: The category that is shown in red where it is denser.
        b: The category that is shown in blue where it is denser.
        word: A type or a list of types, to which the densities are restricted.
        cluster: As in `SharedParts.share`.
        dims: The two axes to draw, if there are more. The densities are summed over the others.
        at: A value for each axis along which to slice instead, such as `{"z": -6}`.
        ax: The Matplotlib axes to draw on, which may already show something.

    Returns:
        The axes that were drawn on.
    """
    require_positions(run)
    grid, pair = Grid(run.corpus_, dims, at), category_numbers(run.corpus_.categories, [a, b])
    if a == b:
        raise ValueError(f"Name two different categories, not {a!r} twice.")
    draws = grid.densities(population_of(results_of(run), word, cluster))[:, pair, 0]
    mean, signs = contrast(draws[:, 0], draws[:, 1])
    ax, top = single_axes(ax, 5.4, 4.2), brightest(mean)
    colours = ScalarMappable(Normalize(-top, top), colormaps["RdBu_r"])
    opacity = np.clip(5 * np.abs(mean) / top, 0, 1) * np.where(signs, 0.9, 0.35)
    _paint(ax, grid, colours, mean, opacity, signs)
    title = _title(f"{shortened(a)} − {shortened(b)}", word, grid)
    literal(ax.set_title(f"{title}\nOutlined: the 90% interval excludes zero", size="medium"))
    _colour_bar([ax], colours, "Difference in density", "both")
    return ax


def contrast(first: Floats, second: Floats) -> tuple[Floats, np.ndarray]:
    """Return the mean difference between two maps' draws, and its sign where that is credible."""
    gaps = first - second
    mean, (low, high) = gaps.mean(axis=0), np.quantile(gaps, INTERVAL, axis=0)
    matters = np.abs(mean) > _NEGLIGIBLE * brightest(mean)
    return mean, matters * ((low > 0).astype(int) - (high < 0))


def brightest(values: Floats) -> float:
    """Return the absolute value at which a map's colours end."""
    sizes = np.abs(np.nan_to_num(values))
    return float(max(np.quantile(sizes, _BRIGHTEST), sizes.max() / 20)) or 1.0


def _paint(
    ax: Axes,
    grid: Grid,
    colours: ScalarMappable,
    values: Floats,
    opacity: Floats,
    signs: np.ndarray | None = None,
) -> None:
    pixels = colours.to_rgba(values)
    pixels[..., 3] = np.nan_to_num(opacity)
    style: dict[str, Any] = {"origin": "lower", "interpolation": "bilinear", "gid": "map"}
    # The map lies above a picture or a filled pitch, and below any lines.
    with grid.plane.framing(ax, grid.box):
        ax.imshow(
            pixels, extent=(*grid.box.T.ravel(),), aspect=ax.get_aspect(), zorder=1.5, **style
        )
        for sign, colour in {1: "#67001f", -1: "#053061"}.items():
            if signs is not None and (lines := grid.around(signs == sign)):
                ax.add_collection(LineCollection(lines, colors=colour, linewidths=0.8), False)


def _title(subject: str, word: Any, grid: Grid) -> str:
    types = [] if word is None else [shortened(" or ".join(map(str, np.atleast_1d(word))), 40)]
    return ", ".join(filter(None, [subject, *types, grid.caption]))


def _colour_bar(panels: list[Axes], colours: ScalarMappable, label: str, extend: str) -> None:
    bar = panels[0].figure.colorbar(colours, ax=panels, shrink=0.7, aspect=25, extend=extend)
    bar.set_label(label, size="small")
    bar.ax.tick_params(labelsize="x-small")
