"""The maps with which the report on a table opens: densities, and differences between them."""

import base64
import io
import itertools
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image

from sharedparts.densities.population import Population
from sharedparts.model.corpus import has_types
from sharedparts.plots.framing import Floats
from sharedparts.plots.maps import Grid, brightest, contrast
from sharedparts.report.drawing import Drawing
from sharedparts.runs.results import Results

# These bound the size of the file, and the memory that the draws of the maps take.
_MOST_MAPS, _MOST_CATEGORIES, _MOST_DENSITIES, _NUM_DRAWS, _NUM_LEVELS = 700, 24, 130, 200, 64
# The page reverses a difference by exchanging red and blue, so these ends mirror each other.
_DIVERGING = LinearSegmentedColormap.from_list("", ["#2850d2", "#ffffff", "#d25028"])
_SEQUENTIAL = LinearSegmentedColormap.from_list(
    "", ["white", *colormaps["YlOrRd"]([0.1, 0.4, 0.7, 1.0])]
)


class Atlas:
    """Every map that the reader can pick.

    Attributes:
        categories: The indices of the categories that have maps, which are the largest.
        types: The same for the types. The maps of all points together have the key "".
        views: A drawing and its caption, for each pair of axes that is shown.
        maps: By the key "view/type/category" or "view/type/a-b": the picture, the density at which
            its colours end, and for a difference the outline of where it is credible.
    """

    def __init__(self, results: Results) -> None:
        corpus = results.task.corpus
        sizes = np.bincount(corpus.category_index, corpus.lengths, corpus.num_categories)
        self.categories = _largest(sizes, _MOST_CATEGORIES)
        planes = list(itertools.combinations(range(min(corpus.num_axes, 3)), 2))
        per_type = len(planes) * len(self.categories) * (len(self.categories) + 1) // 2
        room = min(_MOST_MAPS // per_type, _MOST_DENSITIES // corpus.num_categories) - 1
        self.types = _largest(np.bincount(corpus.words), max(room, 0)) if has_types(corpus) else []
        rest = sorted({*range(max(corpus.num_words, 1))} - {*self.types})
        population = Population.of(results, [[x] for x in self.types] + [rest], None, _NUM_DRAWS)
        self.views: list[tuple[Drawing, str]] = []
        self.maps: dict[str, list[Any]] = {}
        for dims in planes:
            # Where a family has no margins, the map is a slice through the middle of the points.
            middle = zip(corpus.axis_names, np.median(corpus.positions, axis=0), strict=True)
            at = {name: x for axis, (name, x) in enumerate(middle) if axis not in dims}
            grid = Grid(corpus, dims, None if population.has_margins else at)
            self._add_view(grid, grid.densities(population)[:, self.categories])

    def _add_view(self, grid: Grid, draws: Floats) -> None:
        drawing = Drawing(grid.plane, [grid.box], margin=0)
        by_type = {"": draws.sum(axis=2)} | {
            str(x): draws[:, :, n] for n, x in enumerate(self.types)
        }
        for word, own in by_type.items():
            key, means = f"{len(self.views)}/{word}/", own.mean(axis=0)
            for category, mean in zip(self.categories, means, strict=True):
                top = brightest(mean)
                self.maps[f"{key}{category}"] = [_picture(mean / top, _SEQUENTIAL), f"{top:.2g}"]
            for (m, a), (n, b) in itertools.combinations(enumerate(self.categories), 2):
                gap, signs = contrast(own[:, m], own[:, n])
                top = brightest(gap)
                levels = (gap / top).clip(-1, 1) * np.where(signs, 1, 0.4)
                outline = "".join(drawing.line(x) for s in (1, -1) for x in grid.around(signs == s))
                self.maps[f"{key}{a}-{b}"] = [
                    _picture((1 + levels) / 2, _DIVERGING),
                    f"{top:.2g}",
                    outline,
                ]
        self.views.append((drawing, grid.caption))


def _largest(sizes: np.ndarray, count: int) -> list[int]:
    return sorted(int(x) for x in np.argsort(-sizes, kind="stable")[:count] if sizes[x])


def _picture(levels: Floats, colours: LinearSegmentedColormap) -> str:
    """Encode values from 0 to 1 as a palette PNG with a pixel per cell, and y upwards."""
    image = Image.fromarray(np.round(_NUM_LEVELS * levels[::-1].clip(0, 1)).astype(np.uint8))
    image.putpalette(colours(np.linspace(0, 1, _NUM_LEVELS + 1), bytes=True)[:, :3].tobytes())
    image.save(content := io.BytesIO(), "PNG", optimize=True)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
