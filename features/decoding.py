"""Converting an image file or array to 8-bit RGB, including cases that Pillow mishandles."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from sharedparts.features.arrays import Pixels

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The optional chunks of a PNG that can bear on its picture: transparency and orientation.
_PNG_EXTRAS = b"tRNS", b"eXIf", b"iTXtXML:com.adobe.xmp\0\0"
_PNG_EXTRAS_AS_TEXT = b"Raw profile type exif\0"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[ImageFile.ImageFile]:
    """Open an image from a file object.

    If Pillow is given a file name instead, it maps the file into memory and scrambles rotated
    TIFFs.
    """
    with open(path, "rb") as file:
        is_png = file.peek(8).startswith(_PNG_SIGNATURE)
        with Image.open(_bare_png(file.read()) if is_png else file, formats=FORMATS) as image:
            yield image


def upright_rgb(image: Image.Image) -> Pixels:
    """Return the image as upright RGB, with any transparency composited on white."""
    _scale_colour_key(image)
    tags = getattr(image, "tag_v2", {})
    inverted = tags.get(Tag.PhotometricInterpretation) == 0
    sample_format = tags.get(Tag.SampleFormat)
    image.load()  # This turns a TIFF upright, and removes its tag.
    turn = _turn_of(image)
    picture: Image.Image = image
    if image.mode == "F" or image.mode.startswith("I") or sample_format == (2,):
        picture = _eight_bit(image, inverted, signed=sample_format == (2,))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    return np.array(picture if turn is None else picture.transpose(turn))


def pixels_of_array(array: np.ndarray) -> Pixels:
    """Convert a grey, RGB or RGBA array in the same way as a file with those values."""
    levels = np.atleast_3d(array)
    if array.ndim not in (2, 3) or levels.shape[2] > 4 or not array.size:
        raise ValueError(f"its shape is {array.shape}, not height × width with up to 4 channels.")
    if not np.isfinite(levels).all():
        raise ValueError("it holds NaN or infinite levels.")
    if levels.dtype == np.uint16 and levels.shape[2] > 1:
        levels = levels >> 8
    elif levels.dtype != np.uint8:
        levels = _scaled(levels.astype(float), levels.dtype.kind in "bf").clip(0, 255)
    levels = levels.astype(np.uint8)
    return upright_rgb(Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels))


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Read the orientation tag alone, since malformed tags beside it are common and harmless."""
    with suppress(Exception):  # Pillow raises many types of exception on damaged EXIF.
        return _TURNS.get(image.getexif().get(Tag.Orientation, 1))
    return None


def _bare_png(content: bytes) -> io.BytesIO:
    """Strip a PNG's colour profiles and comments, which Pillow refuses if large or damaged."""
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while start < len(content):
        chunk = content[start : (start := start + 12 + int.from_bytes(content[start : start + 4]))]
        needed = chunk[4:5].isupper() or chunk.startswith(_PNG_EXTRAS, 4)
        if needed or chunk.startswith(_PNG_EXTRAS_AS_TEXT, 8):
            kept.append(chunk)
        if chunk[4:8] in (b"IEND", bytes(4)):
            break
    return io.BytesIO(b"".join(kept))


def _scale_colour_key(image: Image.Image) -> None:
    """Scale a PNG's transparent colour to eight bits, which Pillow does only for the pixels."""
    tiles = getattr(image, "tile", [])  # An image that has been loaded has none.
    if image.format == "PNG" and tiles and (key := image.info.get("transparency")) is not None:
        stored_as = tiles[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(level >> 8 for level in key)
        elif stored_as in ("L;2", "L;4"):
            image.info["transparency"] = key * (85 if stored_as == "L;2" else 17)


def _eight_bit(image: Image.Image, inverted: bool, signed: bool) -> Image.Image:
    """Scale grey levels of more than eight bits to 0-255. Pillow would clip them."""
    levels = np.asarray(image)
    hidden = levels == image.info.get("transparency", np.nan)
    if image.mode in ("L", "I"):  # Pillow takes every byte as unsigned, and every word as signed.
        levels = levels.view(f"{'i' if signed else 'u'}{levels.itemsize}")
    levels = np.where(hidden, 0, np.nan_to_num(levels.astype(float), posinf=0, neginf=0))
    levels = _scaled(levels, image.mode == "F").clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.where(hidden, np.uint8(255), ~levels if inverted else levels))


def _scaled(levels: np.ndarray, is_float: bool) -> np.ndarray:
    """Scale levels to 0-255, inferring their range from the values and ignoring a few outliers."""
    (low, high), whole = np.quantile(levels, [0.002, 0.998]), not (levels % 1).any()
    if low < -0.1 * high:  # Signed, with zero as mid-grey.
        half = 2 ** np.ceil(np.log2(max(-low, high) / (1 if whole else 1.25)))
        return np.round((levels + half) * 255 / (2 * half - (whole and half > 1)))
    if (not whole and high < 32) or (is_float and high <= 1):
        # Fractions of white, which resampling can overshoot.
        return np.round(levels * 255 / 2 ** np.ceil(np.log2(max(high, 1) / 1.25)))
    brightest = levels.max() if whole else high / 1.1
    if not (levels % 257).any() and brightest < 2**16:  # Eight bits, each byte written twice.
        return levels // 257
    depth = int(brightest).bit_length()  # Cameras store 10, 12 or 14 bits in 16.
    return levels // 2 ** max(depth + depth % 2 - 8, 0)
