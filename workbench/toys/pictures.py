"""Drawn toys that share parts: a small data set that needs no download.

| Top \\ base | wheels | hull    | legs  |
|------------|--------|---------|-------|
| cabin      | car    | ferry   |       |
| face       | rover  |         | robot |
| funnels    |        | steamer | stove |
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from sharedparts.storage.files import PathName, write_png
from sharedparts.toys import shapes

CATEGORIES = tuple(shapes.RECIPES)
SIDE = 200  # Of a picture, in pixels. A toy at scale 1 is about half as wide and tall.
_MOST_SHIFT = 34
_SCRAPS_IN_BACKGROUND = 7


def draw_toys(
    folder: PathName,
    *,
    num_train: int = 12,
    num_test: int = 8,
    clutter: int = 0,
    seed: int = 0,
    plain: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Draw a small synthetic data set, for trying the library without a download.

    The pictures show six kinds of toy, each at a random position, or clutter alone. They are
    written to `train/<category>`, `test/<category>`, `background/train` and `background/test` under
    `folder`.

    Args:
        folder: The folder to write to.
        num_train: The number of training pictures per category. The background gets twice as many.
        num_test: The number of test pictures per category. The background gets twice as many.
        clutter: The number of scraps to scatter behind each toy, which makes the task harder.
        seed: The random seed. The same seed gives the same pictures.
        plain: Whether a pale, featureless body separates each toy's top from its base. The toys
            then have exactly six parts. Otherwise they can be divided into parts in many ways.
        overwrite: Whether to replace files that are not earlier drawings.

    Returns:
        A table with one row per picture of a toy. Its columns are `path`, `split`, `label`, the
        centre `x`, `y` of the toy's body, and its box `left`, `top`, `width`, `height`, in pixels.

    Example::

        sharedparts.draw_toys("toys")
        run = SharedParts().fit("toys/train")
    """
    rows: list[tuple[str | int, ...]] = []
    for split_number, (split, count) in enumerate({"train": num_train, "test": num_test}.items()):
        for label_number, label in enumerate(CATEGORIES):
            for number in range(count):
                rng = np.random.default_rng([seed, split_number, label_number, number])
                image = blank((SIDE, SIDE), rng)
                draw_clutter(image, clutter, rng)
                x, y = (SIDE // 2 + rng.integers(-_MOST_SHIFT, _MOST_SHIFT + 1, 2)).tolist()
                box = draw_object(image, label, (x, y), rng.uniform(0.94, 1.06), rng, plain)
                path = save_toy(
                    image, Path(folder, split, label, f"{label}_{number:03}.png"), overwrite
                )
                rows.append((path, split, label, x, y, *box))
        for number in range(2 * count):
            rng = np.random.default_rng([seed, split_number, len(CATEGORIES), number])
            image = blank((SIDE, SIDE), rng)
            draw_clutter(image, _SCRAPS_IN_BACKGROUND + clutter, rng)
            path_of_clutter = Path(folder, "background", split, f"clutter_{number:03}.png")
            save_toy(image, path_of_clutter, overwrite)
    columns = ["path", "split", "label", "x", "y", "left", "top", "width", "height"]
    return pd.DataFrame(rows, columns=columns)


def blank(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """A pale, flat picture of that width and height, in which SIFT finds nothing."""
    return Image.new("RGB", size, tuple(rng.integers(232, 250, 3).tolist()))


def draw_object(
    image: Image.Image,
    category: str,
    centre: tuple[float, float],
    scale: float,
    rng: np.random.Generator,
    plain: bool = False,
) -> tuple[int, int, int, int]:
    """Draw one toy with its body at `centre`, and return its box: x, y, width and height."""
    if category not in CATEGORIES:
        raise ValueError(f"There is no toy called {category!r}. Choose from {CATEGORIES}.")
    pen = shapes.Pen(scale)
    base, top = shapes.RECIPES[category]
    top(pen.moved(shapes.PLAIN_PLACES[top], 0.66) if plain else pen, rng)
    (shapes.plain_body if plain else shapes.body)(pen, rng)
    base(pen.moved(shapes.PLAIN_PLACES[base], 0.5) if plain else pen, rng)
    return pen.stamp(image, centre, tilt=rng.uniform(-5, 5))


def draw_clutter(image: Image.Image, count: int, rng: np.random.Generator) -> None:
    """Scatter `count` scraps over the picture."""
    for _ in range(count):
        pen = shapes.Pen(1.0)
        shapes.scrap(pen, rng)
        x, y = rng.uniform(0, image.size)
        pen.stamp(image, (x, y), tilt=rng.uniform(0, 360))


def save_toy(image: Image.Image, path: Path, overwrite: bool) -> str:
    path.expanduser().parent.mkdir(parents=True, exist_ok=True)
    write_png(image, path, "toy picture", overwrite)
    return str(path)
