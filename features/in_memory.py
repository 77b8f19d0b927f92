"""Names for pictures that are not whole files, such as arrays in memory and boxes in a photo.

The rest of the package refers to a photo only by its name. `read_photo` accepts both these kinds of
name, as well as paths.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from sharedparts.features.arrays import Pixels
from sharedparts.features.decoding import pixels_of_array, upright_rgb

Picture = np.ndarray | Image.Image
Box = tuple[int, int, int, int]  # x, y, width and height.


class InMemory(str):
    """A photo's name that also carries its pixels. A run file stores only the name."""

    pixels: Pixels

    @classmethod
    def of(cls, picture: Picture, number: int) -> InMemory:
        name = cls(f"<photo {number}>")
        try:
            if isinstance(picture, np.ndarray):
                name.pixels = pixels_of_array(picture)
            else:
                name.pixels = upright_rgb(picture)
        except (ValueError, OSError) as error:
            raise ValueError(f"{name} cannot be used: {error}") from None
        return name


def is_one_picture(data: object) -> bool:
    """Return whether the data is a single picture, rather than a collection of them.

    A numeric array is a collection if it has four axes, or three of which none is for channels.
    """
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf":
        return data.ndim < 3 or (data.ndim == 3 and data.shape[-1] <= 4)
    return isinstance(data, Image.Image)


def box_name(path: str, box: Sequence[int]) -> str:
    """Name a box within a photo, in the syntax of the W3C's Media Fragments."""
    return "{}#xywh={},{},{},{}".format(path, *box)


def path_and_box(name: str) -> tuple[str, Box | None]:
    found = re.fullmatch(r"(.*)#xywh=(\d+),(\d+),(\d+),(\d+)", name, re.DOTALL)
    if found is None or os.path.exists(name):
        return name, None
    x, y, width, height = map(int, found.groups()[1:])
    return found[1], (x, y, width, height)
