"""What the feature types share: array types, grey levels, resizing and checks on settings."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
# Points (n × 2: x and y, with pixel centres at whole numbers) and descriptors (n × d).
Described = tuple[NDArray[np.float64], NDArray[np.float32]]


class Tiling(NamedTuple):
    """How to cut a large scene: squares of side `core`, each seen with `margin` pixels around."""

    core: int = 768
    margin: int = 96


def grey(image: Pixels) -> Any:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def resized(image: Pixels, factor: float) -> Any:
    """The image with each side multiplied by `factor`, and rounded to whole pixels."""
    size = [max(1, round(side * factor)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)


def square_rooted(histograms: Any) -> NDArray[np.float32]:
    """Unit vectors whose Euclidean distance is the histograms' Hellinger distance (RootSIFT)."""
    totals = np.maximum(histograms.sum(axis=1, keepdims=True), 1e-12)
    return np.sqrt(histograms / totals, dtype=np.float32)


def check_settings(minimum: float, *, whole: bool = False, **settings: Any) -> None:
    """Refuse any setting that is not a finite number of at least `minimum`."""
    for name, value in settings.items():
        is_number = isinstance(value, Integral if whole else Real)
        if not (is_number and minimum <= value < np.inf):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{name} must be {kind} of at least {minimum}, not {value!r}.")
