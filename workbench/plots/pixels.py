"""From a corpus's images and positions back to photos and their pixels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray

from sharedparts.features.arrays import Pixels, resized
from sharedparts.features.extraction import is_reflection
from sharedparts.features.in_memory import InMemory, path_and_box
from sharedparts.features.photos import UnusablePhotoError, read_photo
from sharedparts.model import Corpus
from sharedparts.plots.canvas import NothingToDrawError
from sharedparts.storage.files import PathName

_LARGEST_SIDE = 640


class MissingPhotoError(FileNotFoundError):
    """A training photo has moved or changed since the fit. A run stores only the paths."""


class Photo(NamedTuple):
    """A photo to draw. `pixels` may be downscaled, and `size` is the original width and height."""

    pixels: Pixels
    size: NDArray[np.float64]

    def to_pixels(self, positions: ArrayLike) -> NDArray[np.float64]:
        """Positions in the original's pixels, whose centres are at whole numbers."""
        return np.asarray(positions) * np.sqrt(self.size.prod()) + (self.size - 1) / 2

    @property
    def corner(self) -> NDArray[np.float64]:
        """The position of the bottom right corner. The top left is its negative."""
        return self.size / np.sqrt(self.size.prod()) / 2

    def show_faded(self, ax: Axes, low: ArrayLike, high: ArrayLike) -> None:
        """Draw the photo in pale grey between two corners, so that colour can indicate parts."""
        (left, top), (right, bottom) = np.asarray(low), np.asarray(high)
        grey = self.pixels @ np.array([0.3, 0.59, 0.11]) / 255
        extent = left, right, bottom, top
        ax.imshow(grey, cmap="gray", vmin=-0.7, vmax=0.92, extent=extent, origin="upper")


def has_photos(corpus: Corpus) -> bool:
    return corpus.vocabulary is not None and corpus.image_sizes is not None


def require_photos(corpus: Corpus) -> None:
    if not has_photos(corpus):
        raise NothingToDrawError("This corpus was not made from photos, so there are none to show.")


def photo_of(corpus: Corpus, image: int) -> Photo:
    """Read an image's photo, and reflect it if the image is the reflection of the previous one."""
    name, size = corpus.names[image], np.asarray(corpus.image_sizes[image], float)
    path = name if isinstance(name, InMemory) else os.path.join(corpus.folder, name)
    if not isinstance(name, InMemory) and not os.path.isfile(path_and_box(path)[0]):
        raise MissingPhotoError(
            f"The photo {corpus.names[image]} has moved, or was never a file. A run keeps only "
            "its photos' paths. Put the photos back where they were during the fit."
        )
    try:
        pixels = read_photo(path)
    except UnusablePhotoError as error:
        raise MissingPhotoError(f"A photo has changed since the fit. {error}") from None
    if pixels.shape[1::-1] != tuple(size):
        raise MissingPhotoError(
            f"The photo {name} has changed since the fit, when it was {size[0]:g} × {size[1]:g} "
            "pixels. Put the original back."
        )
    if size.max() > _LARGEST_SIDE:
        pixels = resized(pixels, _LARGEST_SIDE / size.max())
    return Photo(pixels[:, ::-1] if is_reflection(corpus, image) else pixels, size)


def picture_paths(photos: list[str], folder: PathName, kind: str) -> list[Path]:
    """Return `NAME.kind.png` for each photo. Names that would clash are numbered."""
    folder = Path(folder).expanduser()

    def identity(path: PathName) -> str:
        return os.path.realpath(path).casefold()  # Some file systems ignore case.

    taken, paths = set(map(identity, photos)), []
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
    for photo in photos:
        stem = os.fsencode(Path(photo).stem.strip("<>"))[:200].decode(
            errors="ignore"
        )  # File names are limited in length.
        names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.{kind}.png" for n in numbers[stem])
        paths.append(next(path for path in names if identity(path) not in taken))
        taken.add(identity(paths[-1]))
    return paths
