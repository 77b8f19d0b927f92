"""Extracting features from many photos in parallel, and reporting those that cannot be used."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from sharedparts.features.arrays import Described, Pixels, Points, resized
from sharedparts.features.descriptors.colour import Colour
from sharedparts.features.descriptors.dense import DenseSift
from sharedparts.features.descriptors.kinds import Describer
from sharedparts.features.listing import PhotoList
from sharedparts.features.names import printable
from sharedparts.features.photos import (
    SkippedPhotoWarning,
    UnusablePhotoError,
    check_sizes,
    read_photo,
)
from sharedparts.features.progress import progress_bar
from sharedparts.model import Corpus

Result = TypeVar("Result")


def resize_factor(features: Describer, width: float, height: float) -> float:
    return min(math.sqrt(features.area / (width * height)), features.max_enlargement)


def describe_photo(
    path: str, features: Describer, mirror: bool = False
) -> tuple[tuple[int, int], list[Described]]:
    """Return a photo's upright size, and its features' positions and descriptors.

    With `mirror`, the features of its reflection are returned too. Positions are relative to the
    photo's centre, in units of the square root of its area.
    """
    photo = read_photo(path)
    height, width = photo.shape[:2]
    image = resized(photo, resize_factor(features, width, height))
    sides = np.array(image.shape[1::-1])
    is_small = width * height * features.max_enlargement**2 < features.area
    views = []
    for view in [image, image[:, ::-1].copy()] if mirror else [image]:
        points, descriptors = features(view)
        if isinstance(features, Colour) or (isinstance(features, DenseSift) and is_small):
            points = _dithered(points, features.step, view)
        views.append(((points - (sides - 1) / 2) / np.sqrt(sides.prod()), descriptors))
    if len(views[0][0]) == 0:
        raise UnusablePhotoError(f"{path}: it has no features. It is too plain or too small.")
    return (width, height), views


def is_reflection(corpus: Corpus, image: int) -> bool:
    """Whether an image is a photo's reflection, and not the same photo listed again.

    A reflection follows its original under the same name, and has other features.
    """
    first = image
    while first > 0 and corpus.names[first - 1] == corpus.names[image]:
        first -= 1
    spans = [slice(*corpus.offsets[number : number + 2]) for number in (first, image)]
    arrays = (x for x in (corpus.positions, corpus.words, corpus.descriptors) if x is not None)
    return not all(np.array_equal(x[spans[0]], x[spans[1]]) for x in arrays)


def _dithered(points: Points, step: int, image: Pixels) -> Points:
    """Jitter grid points within their cells. The same pixels always give the same jitter.

    A small photo has few rows of grid points, and without jitter a Gaussian could gain density by
    collapsing onto one row.
    """
    rng = np.random.default_rng(zlib.crc32(image.tobytes()))
    return points + rng.uniform(-step / 2, step / 2, points.shape)


def for_each_photo(
    task: Callable[[str], Result], photos: PhotoList, *, strict: bool, progress: str | None
) -> Iterator[tuple[int, Result]]:
    """The index and `task(path)` of each usable photo, in order. `progress` titles the bar."""
    check_sizes(photos.paths)
    faults: dict[int, str] = {}
    # Threads are only a preference, so a user's `joblib.parallel_config` overrides them.
    backend, jobs = joblib.parallel.get_active_backend()
    return_as = "generator" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(jobs or -1, prefer="threads", return_as=return_as)
    bar = progress_bar(progress, len(photos), "photo")
    with threadpool_limits(1, "blas"), bar:  # The photos' own threads already use every core.
        # In strict mode, joblib stops the other tasks and raises the photo's error.
        results = parallel(joblib.delayed(_attempt)(task, path, strict) for path in photos.paths)
        for index, result in enumerate(results):
            bar.update()
            if isinstance(result, UnusablePhotoError):
                faults[index] = printable(result)
            else:
                yield index, result
    _report(photos, faults)


def _attempt(task: Callable[[str], Result], path: str, strict: bool) -> Result | UnusablePhotoError:
    try:
        return task(path)
    except UnusablePhotoError as error:
        if strict:
            raise
        return UnusablePhotoError(str(error))  # Without the traceback, which holds the pixels.


def _report(photos: PhotoList, faults: dict[int, str]) -> None:
    def listed(indices: Iterable[int]) -> str:
        return "".join(f"\n  {faults[index]}" for index in indices)

    if len(faults) == len(photos):
        raise ValueError(f"There is no usable photo.{listed(faults)}")
    labels = photos.labels or []
    usable = {label for index, label in enumerate(labels) if index not in faults}
    if emptied := sorted(set(labels) - usable):
        raise ValueError(
            f"No usable photo is left in the category {', '.join(map(repr, emptied))}. Replace "
            f"these, or remove the category:{listed(i for i in faults if labels[i] in emptied)}"
        )
    if faults:
        message = f"Skipped {len(faults)} of {len(photos)} photos:{listed(faults)}"
        warnings.warn(message, SkippedPhotoWarning, stacklevel=4)
