"""How the toys look. Each is a body with one of three bases below and one of three tops above."""

import colorsys
import copy
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
Point = tuple[float, float]

INK: Colour = (38, 42, 56)
WHITE: Colour = (252, 252, 248)
GLASS: Colour = (205, 234, 248)
STEEL: Colour = (150, 158, 172)


class Pen:
    """Outlined shapes on a transparent square, in pixels from its centre at scale 1."""

    _REACH = 72
    _OVERSAMPLING = 3  # Pillow does not smooth its edges.

    def __init__(self, scale: float) -> None:
        self._half = int(np.ceil(self._REACH * scale))
        self._zoom = scale * self._OVERSAMPLING
        self._centre = np.full(2, float(self._half * self._OVERSAMPLING))
        self._sheet = Image.new("RGBA", (2 * self._half * self._OVERSAMPLING,) * 2)
        self._draw = ImageDraw.Draw(self._sheet)
        self._outline = {"outline": INK, "width": max(1, round(1.6 * self._zoom))}

    def moved(self, offset: Point, shrink: float) -> "Pen":
        """A pen for the same sheet, that draws elsewhere and smaller."""
        pen = copy.copy(self)
        pen._centre, pen._zoom = self._centre + np.multiply(offset, self._zoom), self._zoom * shrink
        return pen

    def patch(self, width: float, height: float, fill: Colour) -> None:
        """A box at the centre, with no outline."""
        corners = self._pixels([(-width / 2, -height / 2), (width / 2, height / 2)])
        self._draw.rounded_rectangle(corners, 9 * self._zoom, fill)  # type: ignore[arg-type]

    def box(self, x: float, y: float, width: float, height: float, fill: Colour) -> None:
        corners = self._pixels([(x - width / 2, y - height / 2), (x + width / 2, y + height / 2)])
        radius = min(4, min(width, height) / 3) * self._zoom
        self._draw.rounded_rectangle(corners, radius, fill, **self._outline)  # type: ignore[arg-type]

    def disc(self, x: float, y: float, radius: float, fill: Colour) -> None:
        corners = self._pixels([(x - radius, y - radius), (x + radius, y + radius)])
        self._draw.ellipse(corners, fill, **self._outline)  # type: ignore[arg-type]

    def polygon(self, points: Sequence[Point], fill: Colour) -> None:
        self._draw.polygon(self._pixels(points), fill)
        self.line([*points, *points[:2]])

    def line(self, points: Sequence[Point], width: float = 1.6, fill: Colour = INK) -> None:
        self._draw.line(self._pixels(points), fill, max(1, round(width * self._zoom)), "curve")

    def stamp(self, image: Image.Image, centre: Point, tilt: float) -> tuple[int, int, int, int]:
        """Put the drawing on the image, turned by `tilt` degrees. Returns x, y, width, height."""
        sprite = self._sheet.rotate(tilt).reduce(self._OVERSAMPLING)
        x, y = (round(coordinate) - self._half for coordinate in centre)
        image.paste(sprite, (x, y), sprite)
        left, top, right, bottom = sprite.getbbox() or (0, 0, 0, 0)
        return x + left, y + top, right - left, bottom - top

    def _pixels(self, points: Sequence[Point]) -> list[tuple[int, int]]:
        left, top = self._centre
        return [(round(left + x * self._zoom), round(top + y * self._zoom)) for x, y in points]


def paint(rng: np.random.Generator) -> Colour:
    """Return a random bright colour, so that colour carries no information about the category."""
    red, green, blue = colorsys.hsv_to_rgb(*rng.uniform((0, 0.45, 0.75), (1, 0.7, 0.95)))
    return round(255 * red), round(255 * green), round(255 * blue)


def body(pen: Pen, rng: np.random.Generator) -> None:
    width = rng.uniform(78, 94)
    pen.box(0, 2, width, 28, paint(rng))
    if (trim := rng.integers(3)) == 0:
        pen.line([(8 - width / 2, 0), (width / 2 - 8, 0)], 3, WHITE)
    elif trim == 1:
        for x in (-16, 0, 16):
            pen.disc(x, 0, 3.5, WHITE)


def plain_body(pen: Pen, rng: np.random.Generator) -> None:
    """Large, and too pale for SIFT to find anything in it."""
    red, green, blue = colorsys.hsv_to_rgb(rng.uniform(0.1, 0.55), 0.28, 0.97)
    pen.patch(rng.uniform(118, 124), 58, (round(255 * red), round(255 * green), round(255 * blue)))


def wheels(pen: Pen, rng: np.random.Generator) -> None:
    radius, axle, spokes = rng.uniform(14, 17), rng.uniform(25, 30), rng.integers(4, 7)
    for x in (-axle, axle):
        pen.disc(x, 28, radius, INK)
        pen.disc(x, 28, radius - 4, WHITE)
        for angle in rng.uniform(0, np.pi) + 2 * np.pi * np.arange(spokes) / spokes:
            pen.line([(x, 28), (x + 11 * np.cos(angle), 28 + 11 * np.sin(angle))], 1.2)
        pen.disc(x, 28, 3.5, STEEL)


def legs(pen: Pen, rng: np.random.Generator) -> None:
    hip, shoes = rng.uniform(20, 26), paint(rng)
    for side in (-1, 1):
        foot = side * hip + rng.uniform(-3, 3), rng.uniform(44, 48)
        leg = [(side * hip, 15), (side * (hip + rng.uniform(0, 6)), 30), foot]
        pen.line(leg, 9)
        pen.line(leg, 5.5, STEEL)
        pen.box(foot[0] + 4 * side, foot[1], 20, 9, shoes)


def hull(pen: Pen, rng: np.random.Generator) -> None:
    deck, keel = rng.uniform(52, 57), rng.uniform(32, 39)
    pen.polygon([(-deck, 14), (deck, 14), (keel, 40), (-keel, 40)], paint(rng))
    xs = np.linspace(-50, 50, 60)
    ys = 42 + 3 * np.sin(xs / rng.uniform(3, 4) + rng.uniform(0, 2 * np.pi))
    pen.line(list(zip(xs, ys, strict=True)), 4, (40, 100, 190))


def cabin(pen: Pen, rng: np.random.Generator) -> None:
    floor, roof, top = rng.uniform(34, 38), rng.uniform(20, 26), rng.uniform(-45, -40)
    pen.polygon([(-floor, -11), (-roof, top), (roof, top), (floor, -11)], paint(rng))
    for side in (-1, 1):
        pane = [(3, -16), (3, top + 6), (roof - 4, top + 6), (floor - 8, -16)]
        pen.polygon([(side * x, y) for x, y in pane], GLASS)


def face(pen: Pen, rng: np.random.Generator) -> None:
    x, width, eye = rng.uniform(-3, 3), rng.uniform(44, 52), rng.uniform(6, 7.5)
    for side in (-1, 1):
        pen.box(x + side * (width / 2 + 2), -32, 7, 14, STEEL)
    pen.box(x, -31, width, 40, paint(rng))
    gaze = rng.uniform(-2, 2, 2)
    for side in (-1, 1):
        pen.disc(x + 11 * side, -37, eye, WHITE)
        pen.disc(x + 11 * side + gaze[0], -37 + gaze[1], 2.8, INK)
    smile = rng.uniform(0, 5)
    pen.line([(x + 11 * t, -19 - smile * t * t) for t in np.linspace(-1, 1, 9)], 2.6)


def funnels(pen: Pen, rng: np.random.Generator) -> None:
    gap, colour = rng.uniform(13, 17), paint(rng)
    for x in (-gap, gap):
        top = rng.uniform(-50, -42)
        pen.polygon([(x - 6, -11), (x - 8, top), (x + 8, top), (x + 6, -11)], colour)
        pen.line([(x - 6, top + 12), (x + 6, top + 12)], 4, WHITE)
        pen.box(x, top, 21, 7, INK)


def scrap(pen: Pen, rng: np.random.Generator) -> None:
    """A block, ball, shard, bush or zigzag: the toys' edges and curves, but none of their parts."""
    kind, size, colour = rng.integers(5), rng.uniform(9, 22), paint(rng)
    if kind == 0:
        pen.box(0, 0, 2 * size, rng.uniform(10, 30), colour)
    elif kind == 1:
        pen.disc(0, 0, 0.8 * size, colour)
    elif kind == 2:
        angles = 2 * np.pi * (np.arange(3) + rng.uniform(0, 0.4, 3)) / 3
        pen.polygon([(1.3 * size * np.cos(a), 1.3 * size * np.sin(a)) for a in angles], colour)
    elif kind == 3:
        for x, y in rng.uniform(-0.6 * size, 0.6 * size, (4, 2)):
            pen.disc(x, y, 0.5 * size, colour)
    else:
        pen.line([(size * step / 2, 7 * (-1) ** step) for step in range(-2, 4)], 3.5, colour)


Shape = Callable[[Pen, np.random.Generator], None]

# Where each piece sits on a plain body. Separate positions make them six distinct parts.
PLAIN_PLACES: dict[Shape, Point] = {cabin: (-36, -22), face: (2, -22), funnels: (40, -22)}
PLAIN_PLACES |= {wheels: (0, 21), legs: (-36, 21), hull: (32, 21)}

# Each base and each top belongs to two categories, so no one part gives a category away.
RECIPES: dict[str, tuple[Shape, Shape]] = {
    "car": (wheels, cabin),
    "ferry": (hull, cabin),
    "robot": (legs, face),
    "rover": (wheels, face),
    "steamer": (hull, funnels),
    "stove": (legs, funnels),
}
