"""Upright SIFT at interest points."""

from dataclasses import dataclass

import cv2
import numpy as np

from sharedparts.features.arrays import Described, Pixels, grey, square_rooted
from sharedparts.model.validation import check_settings


@dataclass(frozen=True)
class KeypointSift:
    """SIFT descriptors at interest points. Its name as a setting is `"keypoint-sift"`.

    The points are difference-of-Gaussian extrema. The descriptors are upright (not rotated to a
    dominant orientation) and square-rooted (RootSIFT).

    Attributes:
        min_contrast: OpenCV's `contrastThreshold`. A lower value finds more points.
        area: The number of pixels to which a photo is resized before it is described.
        max_enlargement: The largest factor by which that resizing may lengthen a photo's sides.
    """

    min_contrast: float = 0.02
    area: int = 200**2
    max_enlargement: float = 2.0

    def __post_init__(self) -> None:
        check_settings(0, min_contrast=self.min_contrast)
        check_settings(1, area=self.area, max_enlargement=self.max_enlargement)

    def __call__(self, image: Pixels) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB or grey array. It is not resized.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (one row per point).
        """
        pixels = grey(image)
        sift = cv2.SIFT.create(contrastThreshold=self.min_contrast)
        # The detector repeats a point for each dominant orientation; upright, those are one.
        found = {(point.pt, point.size): point for point in sift.detect(pixels)}
        if not found:
            return np.empty((0, 2)), np.empty((0, 128), np.float32)
        keypoints = [found[key] for key in sorted(found)]
        for point in keypoints:
            point.angle = 0
        described, histograms = sift.compute(pixels, keypoints)
        # OpenCV doubles the image first, in a way that moves every point by a quarter of a pixel.
        return np.array([point.pt for point in described]) - 0.25, square_rooted(histograms)
