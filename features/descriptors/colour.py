"""Colours on a regular grid, with the pattern that they form around each point."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from sharedparts.features.arrays import Described, Pixels, Tiling
from sharedparts.model.validation import check_settings


@dataclass(frozen=True)
class Colour:
    """Colour descriptors on a regular grid. Its name as a setting is `"colour"`.

    A descriptor holds the CIELAB colour at a grid point, and the differences between that colour
    and those of eight neighbours. Flat patches are kept, since a plain colour is informative too.

    Attributes:
        step: The grid's spacing in pixels.
        reach: The distance to the neighbours in pixels, which is also the grid's distance from the
            image's edge.
        shape: The weight of the differences, relative to a weight of 1 for the colour.
        area: The number of pixels to which a photo is resized before it is described.
        max_enlargement: The largest factor by which that resizing may lengthen a photo's sides.
    """

    step: int = 4
    reach: int = 3
    shape: float = 1.0
    area: int = 52**2
    max_enlargement: float = 2.0

    def __post_init__(self) -> None:
        check_settings(1, whole=True, step=self.step, reach=self.reach, area=self.area)
        check_settings(0, shape=self.shape)
        check_settings(1, max_enlargement=self.max_enlargement)

    @property
    def tiling(self) -> Tiling:
        """The tile size and margin with which a large image is processed without seams.

        Both are whole numbers of grid steps, and the margin exceeds the reach of a descriptor.
        """
        return Tiling(*(self.step * math.ceil(x / self.step) for x in (480, 4 * self.reach + 1)))

    def __call__(self, image: Pixels) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB or grey array. It is not resized.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (one row per point).
        """
        levels = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)).astype(np.float32)
        lab = cv2.GaussianBlur(
            cv2.cvtColor(levels / 255, cv2.COLOR_RGB2Lab), (0, 0), self.reach / 2
        )
        ys, xs = (np.arange(self.reach, side - self.reach, self.step) for side in lab.shape[:2])
        x, y = (axis.reshape(-1, 1) for axis in np.meshgrid(xs, ys))
        down, across = np.delete(np.mgrid[-1:2, -1:2].reshape(2, -1), 4, axis=1) * self.reach
        centre = lab[y, x]
        gaps = lab[y + down, x + across] - centre
        # Square roots keep a strong outline from swamping a faint one.
        pattern = self.shape * np.sign(gaps) * np.sqrt(np.abs(gaps))
        descriptors = np.hstack([centre, pattern]).reshape(len(y), 27).astype(np.float32)
        return np.hstack([x, y]).astype(float), descriptors
