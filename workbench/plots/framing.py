"""Choosing the two position axes that a plot shows, and setting the plot's limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from numpy.typing import NDArray

from sharedparts.model import Corpus
from sharedparts.plots.canvas import NothingToDrawError, picture_frame
from sharedparts.plots.text import literal, shortened

Floats = NDArray[np.float64]
Dims = Sequence[Any] | None

_MOST_STRETCH = 4  # Axes whose ranges differ by more are taken to have different units.


class Plane:
    """The two position axes that a plot shows.

    A table of points is drawn with its own axis names and y upwards, and a photo with y downwards.
    """

    def __init__(self, corpus: Corpus, dims: Dims = None) -> None:
        """`dims` gives two axes by name or number. Positions with two axes need none."""
        known, self.is_table = corpus.axis_names, corpus.columns is not None
        if dims is None and len(known) != 2:
            raise NothingToDrawError(
                f"Positions with {len(known)} axes cannot be drawn in the plane."
                + f" Pick two, as in dims={tuple(known[:2])}." * (len(known) > 2)
            )
        index_of = {
            **{n: n for n in range(len(known))},
            **{name: n for n, name in enumerate(known)},
        }
        self.indices = [index_of.get(dim, -1) for dim in ((0, 1) if dims is None else dims)]
        if len({*self.indices}) != 2 or len(self.indices) != 2 or -1 in self.indices:
            raise ValueError(f"dims must be two of the axes {known}, not {dims!r}.")
        self.names = [shortened(known[index]) for index in self.indices]
        self.panel_size = (3.8, 3.3) if self.is_table else (2.9, 3.0)

    def of(self, points: Floats) -> Floats:
        return np.asarray(points)[..., self.indices]

    def ellipse(self, mean: Floats, cov: Floats) -> Ellipse:
        """Return a Gaussian's ellipse at two standard deviations."""
        variances, directions = np.linalg.eigh(self.of(self.of(cov).T))
        minor, major = 4 * np.sqrt(np.maximum(variances, 0))
        angle = np.degrees(np.arctan2(directions[1, 1], directions[0, 1]))
        return Ellipse(tuple(self.of(mean)), major, minor, angle=angle)

    def box(self, points: Floats, margin: float) -> Floats:
        """Return the low and high corners of a box around nearly all the points, with a margin."""
        low, high = np.quantile(self.of(points).reshape(-1, 2), [0.002, 0.998], axis=0)
        sides = high - low if self.is_table else np.full(2, (high - low).max())
        margins = margin * np.where(sides > 0, sides, 1)
        return np.array([low - margins, high + margins])

    @contextmanager
    def framing(self, ax: Axes, box: Floats) -> Iterator[None]:
        """Set the limits and labels for what is drawn inside this context.

        For a table of points, axes that already show something keep their own limits.
        """
        is_prepared = ax.has_data() or not ax.get_autoscale_on()
        limits: dict[str, Any] = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        yield
        if not self.is_table:
            return picture_frame(ax, *box)
        if not is_prepared:
            picture_frame(ax, *box)
            limits, sides = {"xlim": box[:, 0], "ylim": box[:, 1]}, box[1] - box[0]
            ax.set_aspect("equal" if sides.max() < _MOST_STRETCH * sides.min() else "auto")
        ax.set(**limits)
        literal(ax.set_xlabel(f"{self.names[0]}\n{ax.get_xlabel()}".strip(), size="small"))
        literal(ax.set_ylabel(self.names[1], size="small"))
