"""Read a photo file as the upright picture that a viewer shows."""

import os
import warnings
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from sharedparts.features.arrays import Pixels
from sharedparts.features.decoding import FORMATS, open_image, upright_rgb
from sharedparts.features.in_memory import InMemory, path_and_box
from sharedparts.features.names import identity_of

MAX_PIXELS = 80_000_000  # Just under the size at which Pillow starts to object.

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .tif .tiff .bmp .gif .pgm .ppm .pbm .pnm".split()  # noqa: SIM905
)
# These are listed like any photo, so that the user is told why they were left out.
UNREAD_SUFFIXES = frozenset(
    ".heic .heif .hif .avif .jxl .jp2 .j2k .psd .xcf .svg .tga .pcx .exr .hdr .dcm .raw .dng .cr2 "  # noqa: SIM905
    ".cr3 .crw .nef .nrw .arw .orf .raf .rw2 .pef .srw".split()
)


class SkippedPhotoWarning(UserWarning):
    """Warns that some photos could not be used and were left out.

    The message counts the photos, and names each with its cause. Set `strict=True` on the estimator
    or vocabulary to get an error instead.
    """


class UnusablePhotoError(ValueError):
    """One photo cannot be used, though others may be. The message is its path and the cause."""


def read_photo(path: str | os.PathLike[str]) -> Pixels:
    """The photo as an upright uint8 RGB array, height × width × 3, with transparency on white."""
    if isinstance(path, InMemory):
        return path.pixels
    file, box = path_and_box(os.fspath(path))
    if box is None or not os.path.isfile(file):
        return _read_file(file)
    x, y, width, height = box
    pixels = _read_again(file, identity_of(file), os.path.getmtime(file))
    if x + width > pixels.shape[1] or y + height > pixels.shape[0] or not width * height:
        raise UnusablePhotoError(f"{path}: the box is not within the photo.")
    return pixels[y : y + height, x : x + width].copy()


@lru_cache(maxsize=2)
def _read_again(path: str, *version: object) -> Pixels:
    """Read a photo through a cache, since the boxes of one photo are read consecutively."""
    return _read_file(path)


def _read_file(path: str) -> Pixels:
    suffix = Path(path).suffix.lower()
    # A camera's raw file would open as a TIFF, and give its thumbnail.
    if suffix in UNREAD_SUFFIXES:
        raise UnusablePhotoError(
            f"{path}: the {suffix[1:].upper()} format is not read. Convert it to JPEG or PNG."
        )
    try:
        with open_image(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(path) from None
    except UnidentifiedImageError:
        raise UnusablePhotoError(
            f"{path}: it is empty, damaged or not a photo in a format that is read "
            f"({', '.join(FORMATS)})."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types of exception on damaged data.
        cause = getattr(error, "strerror", None) or error
        raise UnusablePhotoError(f"{path}: it cannot be read ({cause}).") from error


def is_photo(path: Path) -> bool:
    """Return whether a file has a photo's suffix or, since downloads may lack one, opens as one."""
    if path.suffix.lower() in SUFFIXES | UNREAD_SUFFIXES:
        return path.is_file() or not path.exists()
    return path.is_file() and _num_pixels(path) > 0


def check_sizes(paths: Iterable[str]) -> None:
    """Refuse any photo over the pixel limit, reading only headers."""
    for path in paths:
        if _num_pixels(path) > MAX_PIXELS:
            raise _too_large(path)


def _num_pixels(path: str | Path) -> float:
    """The size that the file's header states, or 0. Faults are reported when a photo is read."""
    try:
        with warnings.catch_warnings(action="ignore"), open_image(path) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return np.inf
    except Exception:
        return 0


def _too_large(path: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"{path} is over the limit of {MAX_PIXELS / 1e6:g} megapixels per photo. Scale it down."
    )
