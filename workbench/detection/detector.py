"""Boxes around the objects in cluttered photos."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sharedparts.detection.scanning import Candidates, search
from sharedparts.detection.suppression import suppress
from sharedparts.detection.targets import Target, targets_of
from sharedparts.detection.thresholds import default_thresholds
from sharedparts.features import Vocabulary
from sharedparts.features.extraction import for_each_photo
from sharedparts.features.listing import PhotoData, PhotoList, find_photos
from sharedparts.features.photos import read_photo
from sharedparts.model import Corpus

_SMALLEST_BOX = 4  # In pixels. The cost grows with the inverse square of the scale.


def detect(
    run: Any,
    photos: PhotoData,
    *,
    scales: tuple[float, float] = (1, 1),
    threshold: float | None = None,
    strict: bool = False,
) -> pd.DataFrame:
    """Search photos for every category of a fitted run.

    Args:
        run: A `SharedParts` that was fitted to photos cropped to the objects.
        photos: A photo, folder or CSV, or a list of them.
        scales: The smallest and largest size to look for. 1 is the training size in pixels.
        threshold: The lowest score to report. None takes one for each category from the training
            data, and `-inf` lists every candidate.
        strict: Whether an unreadable photo is an error, rather than skipped with a warning.

    Returns:
        One row a box, best first within each photo: `image`, `label`, `score`, and `x`, `y`,
        `width`, `height` in the pixels of the upright photo. A box may reach past the photo's
        edge. `attrs["images"]` lists the photos searched, and `attrs["thresholds"]` maps each
        label to the threshold that was used.
    """
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise ValueError(f"threshold must be a number or None, not {threshold!r}.")
    targets = targets_of(run)
    scales = _checked_scales(scales, targets)
    listed = _listed(photos)
    thresholds = default_thresholds(run) if threshold is None else np.full(len(targets), threshold)

    task = partial(_boxes_in, run.vocabulary_, targets, scales, thresholds)
    progress = "Searching photos" if run.progress else None
    indices, found = zip(
        *for_each_photo(task, listed, strict=strict, progress=progress), strict=True
    )
    images = [listed.paths[index] for index in indices]
    categories, scores, centres, sizes = map(np.concatenate, zip(*found, strict=True))
    (x, y), (width, height) = (centres - sizes / 2).T, sizes.T
    names = np.repeat(np.array(images, object), [len(boxes.scores) for boxes in found])
    # Not pandas' own strings, which cannot hold a file name that is not UTF-8.
    columns = {"image": pd.Series(names, dtype=object), "label": run.classes_[categories]}
    table = pd.DataFrame(columns).assign(score=scores, x=x, y=y, width=width, height=height)
    table.attrs["images"] = images
    table.attrs["thresholds"] = dict(zip(run.classes_.tolist(), thresholds.tolist(), strict=True))
    return table


def _boxes_in(
    vocabulary: Vocabulary,
    targets: Sequence[Target],
    scales: tuple[float, float],
    thresholds: NDArray[np.float64],
    path: str,
) -> Candidates:
    boxes = suppress(search(read_photo(path), vocabulary, targets, scales), thresholds.min())
    return boxes.take(boxes.scores >= thresholds[boxes.categories])


def _listed(photos: PhotoData) -> PhotoList:
    if isinstance(photos, Corpus) or getattr(photos, "ndim", 0) > 1:
        raise ValueError("Detection takes the paths of photos or folders, not pixels or a corpus.")
    paths = (photos if isinstance(photos, PhotoList) else find_photos(photos)).paths
    return PhotoList(list(dict.fromkeys(paths)))


def _checked_scales(scales: Any, targets: Sequence[Target]) -> tuple[float, float]:
    try:
        smallest, largest = map(float, scales)
    except (TypeError, ValueError):
        smallest = largest = math.nan
    if not 0 < smallest <= largest < math.inf:
        raise ValueError(f"scales must be two positive numbers, the smaller first, not {scales}.")
    least = _SMALLEST_BOX / min(target.box[2:].min() / target.factor for target in targets)
    if smallest < min(least, 1):
        raise ValueError(
            f"At scale {smallest:g} a box is under {_SMALLEST_BOX} pixels across. "
            "Raise the smaller of the scales."
        )
    return smallest, largest
