"""SIFT on affine-normalised regions, which tolerates a change of viewpoint."""

from dataclasses import dataclass

import cv2
import numpy as np
from cv2.typing import MatLike

from sharedparts.features.arrays import Described, Floats, Pixels, Points, grey
from sharedparts.features.descriptors.dense import DenseSift
from sharedparts.model.validation import check_settings

# Patches are stacked in a column, with one grid point of dense SIFT at the centre of each.
PATCH, DESCRIPTOR_RADIUS, BATCH = 21, 8, 128
PATCH_SIFT = DenseSift(PATCH, sizes=(DESCRIPTOR_RADIUS / 3,), min_contrast=0, border=PATCH // 2)
MAX_ELONGATION = 6  # A thinner region is an edge, with no definite position along it.


@dataclass(frozen=True)
class AffineSift:
    """SIFT descriptors that tolerate a change of viewpoint. Its name as a setting is
    `"affine-sift"`.

    The features are maximally stable extremal regions (MSER). Each region's ellipse is warped to a
    circle, keeping the vertical direction, and is then described by square-rooted SIFT.

    Attributes:
        delta: The number of grey levels over which a region must be stable. A smaller value gives
            more regions.
        min_pixels: The area of the smallest region, in pixels.
        max_pixels: The area of the largest region, in pixels.
        magnification: The descriptor covers the ellipse enlarged by this factor.
        area: The number of pixels to which a photo is resized before it is described.
        max_enlargement: The largest factor by which that resizing may lengthen a photo's sides.
    """

    delta: int = 2
    min_pixels: int = 10
    max_pixels: int = 2000
    magnification: float = 3.0
    area: int = 200**2
    max_enlargement: float = 2.0

    def __post_init__(self) -> None:
        check_settings(1, whole=True, delta=self.delta, min_pixels=self.min_pixels)
        check_settings(self.min_pixels, whole=True, max_pixels=self.max_pixels)
        check_settings(1, magnification=self.magnification)
        check_settings(1, area=self.area, max_enlargement=self.max_enlargement)

    def __call__(self, image: Pixels) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB or grey array. It is not resized.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (one row per point).
        """
        pixels = grey(image)
        points, descriptors = [np.empty((0, 2))], [np.empty((0, 128), np.float32)]
        blurred = _blurred_by_octave(pixels)
        centres, shapes = self._ellipses(pixels)
        shapes = shapes * self.magnification / DESCRIPTOR_RADIUS
        for start in range(0, len(centres), BATCH):
            batch = range(len(centres))[start : start + BATCH]
            column = np.vstack([_normalised(blurred, centres[n], shapes[n]) for n in batch])
            centres_in_column, found = PATCH_SIFT(column)  # type: ignore[arg-type]  # Unrounded levels.
            points.append(centres[start + centres_in_column[:, 1].astype(int) // PATCH])
            descriptors.append(found)
        return np.concatenate(points), np.concatenate(descriptors)

    def _ellipses(self, pixels: Pixels) -> tuple[Points, Floats]:
        """The regions' centres, and matrices that map the unit circle to their ellipses."""
        detector = cv2.MSER.create(
            self.delta, self.min_pixels, self.max_pixels, max_variation=0.5, min_diversity=0.2
        )
        # OpenCV refuses an image with a side under three pixels.
        regions = detector.detectRegions(pixels)[0] if min(pixels.shape) >= 3 else []
        centres, covariances = np.empty((len(regions), 2)), np.empty((len(regions), 2, 2))
        for n, region in enumerate(regions):
            centres[n] = np.mean(region, axis=0)
            offsets = region - centres[n]
            covariances[n] = offsets.T @ offsets / len(region)
        covariances += np.eye(2) / 12  # The variance within one pixel.
        narrow, wide = np.linalg.eigvalsh(covariances).T
        compact = wide <= MAX_ELONGATION**2 * narrow
        # Of all square roots, the lower triangular one keeps vertical lines vertical.
        return centres[compact], 2 * np.linalg.cholesky(covariances[compact])


def _blurred_by_octave(pixels: Pixels) -> list[MatLike]:
    """Copies smoothed for sampling at every 1, 2, 4 and 8 pixels without aliasing."""
    levels = pixels.astype(np.float32)
    return [levels, *(cv2.GaussianBlur(levels, (0, 0), sigma) for sigma in (1, 2, 4))]


def _normalised(blurred: list[MatLike], centre: Floats, to_image: Floats) -> MatLike:
    """The patch around `centre` in which an offset u shows the image at the offset `to_image` u."""
    octave = round(np.log2(to_image[0, 0] * to_image[1, 1]) / 2)
    return cv2.warpAffine(
        blurred[min(max(octave, 0), len(blurred) - 1)],
        np.column_stack([to_image, centre - to_image.sum(axis=1) * (PATCH // 2)]),
        (PATCH, PATCH),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
