"""Figures, grids and colours that the plots have in common."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import ArrayLike, NDArray

AxesArray = NDArray[Any]  # An array of Axes, which no dtype can express.
GivenAxes = Axes | Iterable[Axes] | Iterable[Iterable[Axes]] | None

_offscreen = ContextVar("offscreen", default=False)

# Grey is left out, because it marks photos and observations.
_PALETTE = to_rgba_array(
    [
        *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2"),
        *("#bcbd22", "#17becf", "#1a237e", "#f2c200", "#00695c", "#d500c8", "#7ed957"),
        *("#880e2f", "#7fb2ff", "#ff9d8a", "#5b16c9", "#5f6b00", "#2be0b0", "#c99a5b"),
    ]
)[:, :3]


class NothingToDrawError(ValueError):
    """The plot does not apply to this model or data. The message says why."""


class MissingModelError(NothingToDrawError):
    """The plot needs the user's model function, which a loaded run does not have."""


@contextmanager
def offscreen() -> Iterator[None]:
    """Hide new figures from pyplot, so that they open no window and need no closing."""
    token = _offscreen.set(True)
    try:
        yield
    finally:
        _offscreen.reset(token)


def new_figure(width: float, height: float) -> Figure:
    layout = ConstrainedLayoutEngine(compress=True, h_pad=0.08, w_pad=0.06)
    if _offscreen.get():
        return Figure(figsize=(width, height), layout=layout)
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout=layout)


def single_axes(ax: Axes | None, width: float, height: float) -> Axes:
    return new_figure(width, height).subplots() if ax is None else ax


def grid_axes(axes: GivenAxes, count: int, width: float, height: float) -> AxesArray:
    """A flat array of `count` axes: the given ones, or a new grid of panels of that size."""
    if axes is not None:
        given = np.ravel(np.array(axes, dtype=object))
        if len(given) < count:
            raise ValueError(
                f"This plot has {count} panels, but was given {len(given)} axes. Pass one per "
                "panel, or leave axes out."
            )
        return given[:count]
    columns = count if count <= 3 else min(max(3, math.ceil(math.sqrt(count))), 6)
    rows = math.ceil(count / columns)
    figure = new_figure(columns * width, rows * height)
    return np.array([figure.add_subplot(rows, columns, index + 1) for index in range(count)])


def colour_of(number: ArrayLike) -> NDArray[np.float64]:
    """The colour of a line, a label or a part. They repeat after 21."""
    return _PALETTE[np.asarray(number) % len(_PALETTE)]


def distinct_colours(parts: Iterable[int]) -> dict[int, NDArray[np.float64]]:
    """Choose different colours for parts that are shown together, given most important first.

    Each part keeps its usual colour if that is free, and otherwise takes the next free one. Only
    the first 21 parts get a colour.
    """
    shown, size = list(dict.fromkeys(parts))[: len(_PALETTE)], len(_PALETTE)
    holders = {part % size: part for part in reversed(shown)}
    for part in [part for part in shown if part not in holders.values()]:
        holders[next(n % size for n in range(part, part + size) if n % size not in holders)] = part
    return {part: _PALETTE[number] for number, part in holders.items()}


def open_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def picture_frame(ax: Axes, low: ArrayLike, high: ArrayLike) -> None:
    """Show that box of positions as a photo would: undistorted, with y running down."""
    (left, top), (right, bottom) = np.asarray(low), np.asarray(high)
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.tick_params(labelsize="x-small", color="0.7", labelcolor="0.4")
    ax.spines[:].set_color("0.8")
    ax.locator_params(nbins=4)
