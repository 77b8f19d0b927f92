"""The implementation of `SharedParts.detect`, which searches photos and tabulates the boxes."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sharedparts.detection.scanning import Candidates, search
from sharedparts.detection.search_settings import SearchSettings, learn_search_settings
from sharedparts.detection.suppression import suppress
from sharedparts.detection.targets import Target, targets_of
from sharedparts.detection.thresholds import default_thresholds
from sharedparts.features import Vocabulary
from sharedparts.features.annotations.annotated import scenes_in
from sharedparts.features.extraction import for_each_photo
from sharedparts.features.listing import PhotoData, PhotoList
from sharedparts.features.photos import read_photo
from sharedparts.model import Corpus
from sharedparts.runs.results import Results

_SMALLEST_BOX = 4  # In pixels. The cost grows with the inverse square of the scale.
_LARGEST_SCALE = 10_000


def detect(
    results: Results,
    photos: PhotoData,
    scales: tuple[float, float] | None = None,
    threshold: float | None = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Search photos for every category of a run, with the arguments of `SharedParts.detect`.

    Returns:
        One row per box, best first in each photo, with `image`, `label`, `score`, and `x`, `y`,
        `width`, `height` in the pixels of the upright photo. After a fit to crops, a box may
        reach past the photo's edge. `attrs["images"]` lists the photos searched, and
        `attrs["thresholds"]` maps each label to the threshold that was used.
    """
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise ValueError(f"threshold must be a number or None, not {threshold!r}.")
    targets = targets_of(results)
    search_settings, listed = learn_search_settings(results.task.corpus), _listed(photos)
    if scales is not None:
        search_settings = search_settings._replace(
            scales=np.array(_checked_scales(scales, targets))
        )
    thresholds = (
        default_thresholds(results) if threshold is None else np.full(len(targets), threshold)
    )

    vocabulary, classes = results.task.corpus.vocabulary, np.asarray(results.task.corpus.categories)
    task = partial(_boxes_in, vocabulary, targets, search_settings, thresholds)
    title = "Searching photos" if progress else None
    indices, found = zip(*for_each_photo(task, listed, strict=strict, progress=title), strict=True)
    images = [listed.paths[index] for index in indices]
    categories, scores, centres, sizes = map(np.concatenate, zip(*found, strict=True))
    (x, y), (width, height) = (centres - sizes / 2).T, sizes.T
    names = np.repeat(np.array(images, object), [len(boxes.scores) for boxes in found])
    # Use the object dtype, since pandas' strings cannot hold a file name that is not UTF-8.
    columns = {"image": pd.Series(names, dtype=object), "label": classes[categories]}
    table = pd.DataFrame(columns).assign(score=scores, x=x, y=y, width=width, height=height)
    table.attrs["images"] = images
    table.attrs["thresholds"] = dict(zip(classes.tolist(), thresholds.tolist(), strict=True))
    return table


def _boxes_in(
    vocabulary: Vocabulary,
    targets: Sequence[Target],
    search_settings: SearchSettings,
    thresholds: NDArray[np.float64],
    path: str,
) -> Candidates:
    photo = read_photo(path)
    peaks = search(photo, vocabulary, targets, search_settings.scales)
    boxes = suppress(
        peaks, thresholds.min(), search_settings.most_overlap, search_settings.size_power
    )
    if search_settings.annotated:
        ends = [boxes.centres + side * boxes.sizes / 2 for side in (-1, 1)]
        low, high = np.clip(ends, 0, photo.shape[1::-1])
        boxes = boxes._replace(centres=(low + high) / 2, sizes=high - low)
    return boxes.take(boxes.scores >= thresholds[boxes.categories])


def _listed(photos: PhotoData) -> PhotoList:
    if isinstance(photos, Corpus):
        raise ValueError(
            "Detection takes photos, not a corpus. Pass a photo, a folder or a list of paths."
        )
    paths = (photos if isinstance(photos, PhotoList) else scenes_in(photos)).paths
    return PhotoList(list(dict.fromkeys(paths)))


def _checked_scales(scales: Any, targets: Sequence[Target]) -> tuple[float, float]:
    try:
        smallest, largest = map(float, scales)
    except (TypeError, ValueError):
        smallest = largest = math.nan
    if not 0 < smallest <= largest < math.inf:
        raise ValueError(f"scales must be two positive numbers, the smaller first, not {scales}.")
    if largest > _LARGEST_SCALE:
        raise ValueError(
            f"The larger of the scales may be at most {_LARGEST_SCALE}, not {largest:g}."
        )
    least = _SMALLEST_BOX / min(target.box[2:].min() / target.factor for target in targets)
    if smallest < min(least, 1):
        raise ValueError(
            f"At scale {smallest:g} a box is under {_SMALLEST_BOX} pixels across. "
            "Raise the smaller of the scales."
        )
    return smallest, largest
