"""Photos and patches of them, as data URIs for the report."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from sharedparts.features.arrays import Pixels, resized
from sharedparts.model import Corpus
from sharedparts.plots.framing import Floats
from sharedparts.plots.patches import patch_strips
from sharedparts.plots.pixels import photo_of

_PHOTO_SIDE, _THUMBNAIL_SIDE = 260, 64


class Backdrop(NamedTuple):
    """A photo, and its low and high corners among the positions."""

    source: str
    box: Floats


@dataclass
class Strip:
    """Patches side by side, or in a square of four. `source` is empty until they have been cut."""

    features: Sequence[int]
    is_square: bool = False
    source: str = ""


class Album:
    """Collects the patches that are wanted of a corpus, so that each photo is read only once."""

    def __init__(self, corpus: Corpus) -> None:
        self._photographed = corpus
        self._strips: list[Strip] = []

    def strip(self, features: Sequence[int], is_square: bool = False) -> Strip:
        self._strips.append(strip := Strip(features, is_square))
        return strip

    def cut(self) -> None:
        """Give every strip that has any features its `source`."""
        features = sorted({feature for strip in self._strips for feature in strip.features})
        patches = patch_strips(self._photographed, [[feature] for feature in features], 1)
        patch_of = dict(zip(features, patches, strict=True))
        for strip in (strip for strip in self._strips if strip.features):
            row = [patch_of[feature] for feature in strip.features]
            strip.source = _jpeg(_square(row) if strip.is_square else np.hstack(row))


def backdrop_of(corpus: Corpus, image: int, reference: Floats | float = 0.0) -> Backdrop:
    photo = photo_of(corpus, image)
    pixels = resized(photo.pixels, min(_PHOTO_SIDE / max(photo.pixels.shape), 1))
    return Backdrop(_jpeg(pixels), np.array([-photo.corner, photo.corner]) - reference)


def _square(patches: list[Pixels]) -> Pixels:
    four = [*patches, *[np.full_like(patches[0], 255)] * 3]
    square = np.vstack([np.hstack(four[:2]), np.hstack(four[2:4])])
    return np.asarray(
        cv2.resize(square, (_THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA), np.uint8
    )


def _jpeg(pixels: Pixels) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=70, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
