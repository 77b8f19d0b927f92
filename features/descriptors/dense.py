"""Upright SIFT on a regular grid.

A SIFT histogram weights pixels by a product of a function of x and a function of y. So a whole
grid of them is two one-dimensional filters over eight planes of gradient energy.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sharedparts.features.arrays import Described, Floats, Pixels, Tiling, grey, square_rooted
from sharedparts.model.validation import check_settings

ORIENTATIONS = 8
CELLS = 4  # Along each side of a descriptor.


@dataclass(frozen=True)
class DenseSift:
    """SIFT descriptors on a regular grid. Its name as a setting is `"dense-sift"`.

    The descriptors are upright (not rotated to a dominant orientation) and square-rooted
    (RootSIFT). Grid points whose patch is flat are left out.

    Attributes:
        step: The grid's spacing in pixels.
        sizes: The keypoint sizes, in OpenCV's convention, where a descriptor is six times as wide
            as its size. Each grid point gives one feature per size.
        blur: The standard deviation of the Gaussian smoothing before gradients are taken, as a
            fraction of the size.
        min_contrast: A patch is flat if its mean gradient is at most this many grey levels per
            pixel.
        border: The distance in pixels between the grid and the image's edge.
        area: The number of pixels to which a photo is resized before it is described.
        max_enlargement: The largest factor by which that resizing may lengthen a photo's sides.

    Example::

        run = SharedParts(features=DenseSift(step=4, sizes=(4, 6)))
    """

    step: int = 6
    sizes: tuple[float, ...] = (5,)
    blur: float = 0.25
    min_contrast: float = 1.5
    border: int = 14
    area: int = 200**2
    max_enlargement: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(map(float, np.atleast_1d(self.sizes))))
        check_settings(1, whole=True, step=self.step, area=self.area)
        check_settings(1, sizes=min(self.sizes, default=None), max_enlargement=self.max_enlargement)
        check_settings(0, whole=True, border=self.border)
        check_settings(0, blur=self.blur, min_contrast=self.min_contrast)

    @property
    def tiling(self) -> Tiling:
        """The tile size and margin with which a large image is processed without seams.

        Both are whole numbers of grid steps, and the margin exceeds the reach of a descriptor.
        """
        reach = max(max(self.sizes) * (3.75 + 4 * self.blur) + 3, self.border + 1)
        return Tiling(*(self.step * math.ceil(side / self.step) for side in (480, reach)))

    def __call__(self, image: Pixels) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB or grey array. It is not resized.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (one row per point).
        """
        pixels = grey(image).astype(np.float32)
        ys, xs = (range(self.border, side - self.border, self.step) for side in pixels.shape)
        if not (ys and xs):
            return np.empty((0, 2)), np.empty((0, CELLS**2 * ORIENTATIONS), np.float32)
        grid = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2).astype(float)

        points, descriptors = [], []
        for size in self.sizes:
            weights = _cell_weights(size)
            sums = _pool(_orientation_planes(pixels, self.blur * size), weights, ys)
            sums = _pool(sums.transpose(2, 0, 1, 3), weights, xs)  # x, column, y, row, orientation
            histograms = sums.transpose(2, 0, 3, 1, 4).reshape(len(grid), -1)
            textured = histograms.sum(axis=1) > self.min_contrast * weights.sum() ** 2
            points.append(grid[textured])
            descriptors.append(square_rooted(_clipped(histograms[textured])))
        return np.concatenate(points), np.concatenate(descriptors)


def _orientation_planes(pixels: cv2.typing.MatLike, sigma: float) -> Floats:
    """Each pixel's gradient magnitude, shared between the two nearest of eight orientations."""
    if sigma > 0:
        pixels = cv2.GaussianBlur(pixels, (0, 0), sigma)
    right = cv2.Sobel(pixels, cv2.CV_32F, 1, 0, ksize=1, scale=0.5).ravel()
    up = cv2.Sobel(pixels, cv2.CV_32F, 0, 1, ksize=1, scale=-0.5).ravel()
    magnitude = np.sqrt(right**2 + up**2)
    turn = np.arctan2(up, right) * np.float32(ORIENTATIONS / (2 * np.pi))
    below = np.floor(turn)
    upper_share = magnitude * (turn - below)

    planes = np.zeros(pixels.size * ORIENTATIONS, np.float32)
    first, bins = np.arange(0, planes.size, ORIENTATIONS), below.astype(np.int32)
    planes[first + bins % ORIENTATIONS] = magnitude - upper_share
    planes[first + (bins + 1) % ORIENTATIONS] = upper_share
    return planes.reshape(*pixels.shape, ORIENTATIONS)


def _cell_weights(size: float) -> Floats:
    """Cells × offsets along one axis: linear interpolation times SIFT's Gaussian window."""
    cell_width = 1.5 * size
    radius = int(cell_width * (CELLS + 1) / 2)
    offsets = np.arange(-radius, radius + 1) / cell_width
    centres = np.arange(CELLS)[:, None] - (CELLS - 1) / 2
    tents = np.maximum(1 - np.abs(offsets - centres), 0)
    return (tents * np.exp(-2 * (offsets / CELLS) ** 2)).astype(np.float32)


def _pool(values: Floats, weights: Floats, centres: range) -> Floats:
    """Weighted sums along the first axis around each centre: centres × cells × the other axes."""
    length, radius = len(values), weights.shape[1] // 2
    padded = np.zeros((length + 2 * radius, *values.shape[1:]), np.float32)
    padded[radius : radius + length] = values
    windows = sliding_window_view(padded.reshape(len(padded), -1), 2 * radius + 1, axis=0)
    sums = weights @ windows[centres.start : centres.stop : centres.step].swapaxes(1, 2)
    return sums.reshape(len(centres), CELLS, *values.shape[1:])


def _clipped(histograms: Floats) -> Floats:
    """SIFT's cap on any one bin, which keeps a single strong edge from ruling the descriptor."""
    return np.minimum(histograms, 0.2 * np.linalg.norm(histograms, axis=1, keepdims=True))
