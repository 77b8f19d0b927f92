"""Positions, ellipses and photos in the coordinates of one SVG drawing."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

from sharedparts.plots.framing import Floats, Plane

WIDTH = 300
_MOST_STRETCH = 4  # Axes whose ranges differ by more are taken to have different units.


class Drawing:
    """A view of the plane that is `WIDTH` units wide, whatever the unit of the positions.

    Attributes:
        height: In the drawing's units.
        box: The low and the high corner of what it shows, among the positions.
    """

    def __init__(self, plane: Plane, boxes: Iterable[Floats], margin: float = 0.02) -> None:
        """It holds all of the `boxes`, each of which is a low and a high corner."""
        corners = np.vstack(list(boxes))
        low, high = corners.min(axis=0), corners.max(axis=0)
        self.plane, self.box = plane, np.array([low, high]) + np.outer([-1, 1], high - low) * margin
        sides = self.box[1] - self.box[0]
        self.height = round(WIDTH * sides[1] / sides[0])
        if plane.is_table and sides.max() > _MOST_STRETCH * sides.min():
            self.height = 3 * WIDTH // 4
        # A table's y runs upwards, and a photo's downwards.
        self._scale = np.array([WIDTH, self.height]) / sides * [1, -1 if plane.is_table else 1]
        self._corner = np.array([self.box[0, 0], self.box[int(plane.is_table), 1]])

    def point(self, position: Floats) -> list[float]:
        return self._scaled(position).round(1).tolist()

    def ticks(self, axis: int) -> list[tuple[float, str]]:
        """Round values along an axis, each with its place in the drawing."""
        low, high = self.box[:, axis]
        values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
        return [
            (self.point(np.full(2, x))[axis], f"{x + 0:.10g}") for x in values if low <= x <= high
        ]

    def line(self, positions: Any) -> str:
        """The SVG path through some positions."""
        return "M" + " ".join(map(str, self._scaled(positions).round().astype(int).ravel()))

    def rectangle(self, box: Floats) -> dict[str, float]:
        """The attributes of an SVG element that fills the box."""
        low, high = np.sort(self._scaled(box), axis=0)
        values = np.r_[low, high - low].round(1).tolist()
        return dict(zip(("x", "y", "width", "height"), values, strict=True))

    def ellipse(self, ellipse: Ellipse) -> dict[str, object]:
        """The attributes of an SVG ellipse."""
        (x, y), (across, down) = self.point(np.array(ellipse.center)), self._scale
        turn = f"scale(1 {down / across:.4g}) rotate({ellipse.angle:.6g})"
        return {
            "rx": f"{ellipse.width / 2 * across:.4g}",
            "ry": f"{ellipse.height / 2 * across:.4g}",
            "transform": f"translate({x} {y}) {turn}",
        }

    def dots(self, positions: Floats, diameters: Floats | float) -> dict[float, str]:
        """One path per diameter, whose round line ends are the dots. Circles take far more text."""
        points = self._scaled(self.plane.of(positions)).round().astype(int).tolist()
        sizes = np.broadcast_to(np.round(2 * np.asarray(diameters)) / 2, len(points)).tolist()
        paths: dict[float, str] = defaultdict(str)
        for (x, y), size in zip(points, sizes, strict=True):
            paths[size] += f"M{x} {y}h0"
        return {size: path for size, path in paths.items() if size}

    def _scaled(self, positions: Floats) -> Floats:
        return (positions - self._corner) * self._scale


def bounds_of(ellipse: Ellipse) -> Floats:
    """The low and the high corner of the box around an ellipse."""
    cos, sin = np.cos(angle := np.radians(ellipse.angle)), np.sin(angle)
    half = np.hypot(ellipse.width * np.array([cos, sin]), ellipse.height * np.array([sin, cos])) / 2
    return np.array(ellipse.center) + np.array([-half, half])
