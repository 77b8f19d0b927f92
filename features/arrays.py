"""What the feature types share: array types, grey levels and resizing."""

from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Points = NDArray[np.float64]
Descriptors = NDArray[np.float32]
Floats = NDArray[np.floating]
# Points (n × 2: x and y, with pixel centres at whole numbers) and descriptors (n × d).
Described = tuple[Points, Descriptors]


class Tiling(NamedTuple):
    """How a large scene is cut into squares of side `core`, each with `margin` pixels around it."""

    core: int = 768
    margin: int = 96


def grey(image: Pixels) -> Pixels:
    return image if image.ndim == 2 else cast(Pixels, cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def resized(image: Pixels, factor: float) -> Pixels:
    """The image with each side multiplied by `factor`, and rounded to whole pixels."""
    size = [max(1, round(side * factor)) for side in image.shape[1::-1]]
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cast(Pixels, cv2.resize(image, size, interpolation=interpolation))


def square_rooted(histograms: cv2.typing.MatLike) -> Descriptors:
    """Unit vectors whose Euclidean distance is the histograms' Hellinger distance (RootSIFT)."""
    totals = np.maximum(histograms.sum(axis=1, keepdims=True), 1e-12)
    return np.sqrt(histograms / totals, dtype=np.float32)
