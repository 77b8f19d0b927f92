"""Colours on a regular grid, with the pattern that they form around each point."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from sharedparts.features.arrays import Described, Pixels, Tiling, check_settings


@dataclass(frozen=True)
class Colour:
    """The CIELAB colour at each grid point, and how eight neighbours differ from it: `"colour"`.

    Flat patches are kept, since a plain colour tells something too.

    Attributes:
        step: The grid's spacing in pixels.
        reach: The neighbours' distance in pixels. The grid keeps so far from the edge.
        shape: The weight of the differences, against 1 for the colour.
        area: Photos are resized to so many pixels,
        max_enlargement: but their sides grow by at most this factor.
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
        """Whole steps, and margins beyond any pixel's influence, so that tiles leave no seams."""
        return Tiling(*(self.step * math.ceil(x / self.step) for x in (480, 4 * self.reach + 1)))

    def __call__(self, image: Pixels) -> Described:
        levels = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)).astype(np.float32)
        lab = cv2.GaussianBlur(
            cv2.cvtColor(levels / 255, cv2.COLOR_RGB2Lab), (0, 0), self.reach / 2
        )
        ys, xs = (np.arange(self.reach, side - self.reach, self.step) for side in lab.shape[:2])
        x, y = (axis.reshape(-1, 1) for axis in np.meshgrid(xs, ys))
        down, across = np.delete(np.mgrid[-1:2, -1:2].reshape(2, -1), 4, axis=1) * self.reach
        centre = lab[y, x]
        gaps = lab[y + down, x + across] - centre
        # Roots let a faint outline count, beside a strong one.
        pattern = self.shape * np.sign(gaps) * np.sqrt(np.abs(gaps))
        descriptors = np.hstack([centre, pattern]).reshape(len(y), 27).astype(np.float32)
        return np.hstack([x, y]).astype(float), descriptors
