"""Annotations of any format as one checked table of boxes, each of which is a training image."""

import os
import unicodedata
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sharedparts.features.annotations.box_table import read_box_table
from sharedparts.features.annotations.coco import read_coco
from sharedparts.features.annotations.sheets import Sheet
from sharedparts.features.annotations.voc import read_voc
from sharedparts.features.annotations.yolo import read_yolo
from sharedparts.features.extraction import for_each_photo
from sharedparts.features.in_memory import box_name
from sharedparts.features.listing import PathName, PhotoList, existing, find_photos
from sharedparts.features.names import printable
from sharedparts.features.photos import SkippedPhotoWarning, UnusablePhotoError, read_photo

CORNERS = ["left", "top", "right", "bottom"]

_ANNOTATION_FILES = ".json", ".txt", ".yaml", ".yml"
_SMALLEST_SIDE = 2
_MOST_WINDOWS, _TRIES_A_WINDOW = 600, 20


@dataclass(frozen=True)
class AnnotatedPhotos(PhotoList):
    """The boxes to learn from, by name, and the scenes that they are in.

    Attributes:
        sizes: The width and height of each scene, by its path. A scene need not have a box.
        boxes: Every box as it was stated: `image`, `label`, its `CORNERS`, `difficult`, `crowd`.
    """

    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    boxes: pd.DataFrame = field(default_factory=pd.DataFrame)

    def background(self) -> PhotoList | None:
        """Windows that touch no box, of the boxes' own sizes, if there is room for any."""
        rng, scenes = np.random.default_rng(0), dict(list(self.boxes.groupby("image")))
        found: list[str] = []
        shapes = np.diff(self.boxes[CORNERS].to_numpy().reshape(-1, 2, 2), axis=1)[:, 0]
        count = -(-_MOST_WINDOWS // len(self.sizes))
        for path, size in self.sizes.items():
            taken = scenes.get(path, self.boxes[:0])[CORNERS].to_numpy()
            sides = (
                rng.choice(shapes, count * _TRIES_A_WINDOW).clip(_SMALLEST_SIDE, size).astype(int)
            )
            low = rng.integers(size - sides, endpoint=True)[:, None]
            touch = ((low < taken[:, 2:]) & (low + sides[:, None] > taken[:, :2])).all(axis=-1)
            free = np.c_[low[:, 0], sides][~touch.any(axis=1)][:count]
            found += dict.fromkeys(box_name(path, window) for window in free.tolist())
        chosen = np.sort(rng.permutation(len(found))[:_MOST_WINDOWS])
        return PhotoList([found[number] for number in chosen]) if found else None


def sheets_at(data: object, images: PathName | None = None) -> list[Sheet] | None:
    """The sheets of these annotations, or None if `data` is something else."""
    folder = None if images is None else existing(images)
    if isinstance(data, str | os.PathLike) and data and os.path.exists(os.path.expanduser(data)):
        for read in read_voc, read_coco, read_yolo, read_box_table:
            if (sheets := read(Path(data).expanduser(), folder)) is not None:
                if not any(os.path.isfile(sheet.path) for sheet in sheets):
                    raise FileNotFoundError(
                        f"None of the {len(sheets)} photos of {data} was found. Name their folder "
                        "with --images, or images= in Python."
                    )
                return sorted(sheets, key=lambda sheet: sheet.path.parts)
    if images is not None:
        raise ValueError("A folder of images goes only with annotations, and these are none.")
    return None


def scenes_in(data: Any, images: PathName | None = None, *, strict: bool = False) -> PhotoList:
    """`find_photos`, where a file of annotations stands for its whole photos."""
    one = data[0] if isinstance(data, list) and len(data) == 1 else data
    is_file = isinstance(one, str | os.PathLike) and Path(one).suffix in _ANNOTATION_FILES
    if (is_file or images) and (sheets := sheets_at(one, images)):
        return PhotoList(list(dict.fromkeys(str(sheet.path) for sheet in sheets)))
    return find_photos(data, strict=strict)


def annotated_photos(
    data: object, images: PathName | None = None, *, strict: bool = False
) -> AnnotatedPhotos | None:
    """None if `data` is not annotations. Difficult boxes and crowds are not learned from."""
    if (sheets := sheets_at(data, images)) is None:
        return None
    stated = {str(sheet.path): sheet.size for sheet in sheets}
    scenes = PhotoList(list(stated))
    measured = for_each_photo(_Measure(stated), scenes, strict=strict, progress=None)
    sizes = {scenes.paths[number]: size for number, size in measured}
    rows, faults = [], defaultdict(list)
    for sheet in (sheet for sheet in sheets if str(sheet.path) in sizes):
        path = str(sheet.path)
        for number, (box, difficult, crowd) in enumerate(sheet.marks, 1):
            limits = np.tile(sizes[path], 2)
            corners = np.multiply(
                box.ltrb if box else np.nan, limits if sheet.relative else [1] * 4
            )
            corners = corners.round(2)  # Shares are written with few digits.
            inside = corners.clip(0, limits).round()
            if box is None or not (inside[2:] - inside[:2] >= _SMALLEST_SIDE).all():
                faults["Skipped {} empty boxes"].append(f"{path}, box {number}")
                continue
            if (np.abs(inside - corners) > 1).any():
                faults["Cut {} boxes at their photo's edge"].append(f"{path}, box {number}")
            label = unicodedata.normalize("NFC", box.label.strip())
            name = box_name(path, np.r_[inside[:2], inside[2:] - inside[:2]].astype(int).tolist())
            rows.append((path, label, *corners, difficult, crowd, name))
    _report(faults, strict)
    boxes = pd.DataFrame(
        rows, None, ["image", "label", *CORNERS, "difficult", "crowd", "name"], object
    )
    boxes = boxes.astype(dict.fromkeys(CORNERS, float) | {"difficult": bool, "crowd": bool})
    usable = boxes[~(boxes["difficult"] | boxes["crowd"])].drop_duplicates(["name", "label"])
    if usable.empty:
        raise ValueError(f"{data} has no box that can be used.")
    usable = usable.sort_values(["image", "name", "label"])
    return AnnotatedPhotos(usable["name"].tolist(), usable["label"].tolist(), sizes, boxes)


@dataclass(frozen=True)
class _Measure:
    stated: dict[str, tuple[float, float] | None]

    def __call__(self, path: str) -> tuple[int, int]:
        height, width, _ = read_photo(path).shape
        if (stated := self.stated[path]) and stated != (width, height):
            raise UnusablePhotoError(
                f"{path}: upright it is {width} × {height}, but its boxes were drawn on "
                f"{stated[0]:g} × {stated[1]:g}. It has been resized or turned since."
            )
        return width, height


def _report(faults: dict[str, list[str]], strict: bool) -> None:
    for title, boxes in faults.items():
        message = title.format(len(boxes)) + ":" + "".join(f"\n  {printable(x)}" for x in boxes)
        if strict and title.startswith("Skipped"):
            raise ValueError(message.replace("Skipped", "There are", 1))
        warnings.warn(message, SkippedPhotoWarning, stacklevel=2)
