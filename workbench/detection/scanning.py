"""Search a photo over position and scale, for the peaks of each category's score."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from sharedparts.detection.targets import Target
from sharedparts.features import Vocabulary
from sharedparts.features.arrays import Pixels, Tiling, resized
from sharedparts.model.scoring.windows import ScoreMap, score_map

SCALE_STEP = 1.1  # The largest ratio between neighbouring scales.
TILE_SIDE = 2400  # In working pixels, which are those of the resized photo.


class Candidates(NamedTuple):
    """Scored boxes, in a photo's pixels. Centres and sizes are n × 2."""

    categories: NDArray[np.intp]
    scores: NDArray[np.float64]
    centres: NDArray[np.float64]
    sizes: NDArray[np.float64]

    def take(self, chosen: NDArray[Any]) -> "Candidates":
        return Candidates(*map(itemgetter(chosen), self))


def search(
    photo: Pixels, vocabulary: Vocabulary, targets: Sequence[Target], scales: ArrayLike
) -> Candidates:
    """Return every local maximum of the score, at every scale, whose box is centred in the photo.

    `scales` holds the smallest and largest scale, either for all targets or per target. The photo
    is resized rather than the templates, so that scores sum the same number of terms at every
    scale.
    """
    found = [Candidates(np.empty(0, np.intp), np.empty(0), np.empty((0, 2)), np.empty((0, 2)))]
    reach = getattr(vocabulary.features_, "tiling", Tiling()).margin
    for factor, scale_of in _levels(targets, scales):
        margin = max(targets[category].box[2:].max() for category in scale_of) / 2 + reach
        for core, corner, tile in _tiles(photo, TILE_SIDE / factor, margin / factor):
            image = resized(tile, factor)
            words, points = vocabulary.words_in(image)
            # The size of one resized pixel, in the photo's pixels.
            pixel = np.divide(tile.shape[1::-1], image.shape[1::-1])
            for category, scale in scale_of.items():
                target = targets[category]
                scores, cells = peaks(score_map(target.template, words, points))
                centres = corner + (cells + target.box[:2] + 0.5) * pixel
                sizes = np.broadcast_to(target.box[2:] * scale / target.factor, centres.shape)
                # Neighbouring tiles locate a peak slightly differently, so both keep any peak near
                # their boundary.
                slack = target.template.spacing * pixel
                low, high = np.clip([core[0] - slack, core[1] + slack], 0, photo.shape[1::-1])
                own = ((low <= centres) & (centres <= high)).all(axis=1)
                categories = np.full(len(scores), category)
                found.append(Candidates(categories, scores, centres, sizes).take(own))
    return Candidates(*map(np.concatenate, zip(*found, strict=True)))


def peaks(score_map: ScoreMap) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the local maxima's scores and positions, refined by a parabola along each axis."""
    if score_map.scores.size == 0:
        return np.empty(0), np.empty((0, 2))
    scores = np.pad(score_map.scores, 1, mode="edge")
    # A score of exactly zero is an empty window.
    is_peak = (scores == ndimage.maximum_filter(scores, 3)) & (scores != 0)
    y, x = np.argwhere(is_peak[1:-1, 1:-1]).T + 1
    top = scores[y, x].astype(float)
    before = top - [scores[y, x - 1], scores[y - 1, x]]
    after = top - [scores[y, x + 1], scores[y + 1, x]]
    shifts = (before - after) / np.maximum(2 * (before + after), 1e-9)
    return top, score_map.corner + score_map.spacing * (np.array([x, y]) - 1 + shifts).T


def _levels(
    targets: Sequence[Target], scales: ArrayLike
) -> Iterator[tuple[float, dict[int, float]]]:
    """Yield the image pyramid's resize factors, each with the scale that it represents per
    category.

    All categories share one pyramid, even if their training photos differ in size, so that features
    are extracted only once per level.
    """
    factors = np.array([target.factor for target in targets])
    smallest, largest = np.broadcast_to(scales, (len(targets), 2)).T
    low, high = (factors / largest).min(), (factors / smallest).max()
    ladder = np.geomspace(low, high, 1 + math.ceil(math.log(high / low, SCALE_STEP) - 1e-9))
    last, first = (
        np.abs(np.log(ladder[:, None] * scale / factors)).argmin(axis=0)
        for scale in (smallest, largest)
    )
    for rung, factor in enumerate(ladder):
        if len(needed := np.flatnonzero((first <= rung) & (rung <= last))):
            appearances_at = np.clip(factors[needed] / factor, smallest[needed], largest[needed])
            yield factor, dict(zip(needed.tolist(), appearances_at.tolist(), strict=True))


def _tiles(
    photo: Pixels, side: float, margin: float
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.intp], Pixels]]:
    """Each tile's core (two corners), and its top-left corner and pixels with the margin added."""
    cuts = [np.linspace(0, length, 1 + math.ceil(length / side)) for length in photo.shape[1::-1]]
    for column, row in product(*(range(len(along) - 1) for along in cuts)):
        core = np.column_stack([cuts[0][column : column + 2], cuts[1][row : row + 2]])
        corner = np.maximum(core[0] - margin, 0).astype(int)
        right, bottom = np.ceil(core[1] + margin).astype(int)
        yield core, corner, photo[corner[1] : bottom, corner[0] : right]
