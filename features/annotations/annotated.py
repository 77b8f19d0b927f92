"""Annotations of any format as one checked table of boxes, each of which is a training image."""

import dataclasses
import os
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from sharedparts.features.annotations.gathering import Gathered, gather_sheets
from sharedparts.features.annotations.survey import survey
from sharedparts.features.extraction import for_each_photo
from sharedparts.features.in_memory import box_name
from sharedparts.features.listing import PathName, PhotoList, existing, find_photos
from sharedparts.features.names import printable
from sharedparts.features.photos import SkippedPhotoWarning, UnusablePhotoError, read_photo

CORNERS = ["left", "top", "right", "bottom"]

_ANNOTATION_FILES = ".json", ".txt", ".xml", ".yaml", ".yml"
IMAGES_NEED_ANNOTATIONS = (
    "A folder of images goes only with annotations, but the data was not recognised as "
    "annotations. Leave out --images, or images= in Python."
)
_SMALLEST_SIDE = 2
_MOST_WINDOWS, _TRIES_A_WINDOW = 600, 20


@dataclass(frozen=True)
class AnnotatedPhotos(PhotoList):
    """The boxes to learn from, by name, and the scenes that they are in.

    Attributes:
        sizes: The width and height of each scene, by its path. A scene need not have a box.
        boxes: Every box as it was stated: `image`, `label`, its `CORNERS`, `difficult`, `crowd`.
        format: The name of the annotations' format.
    """

    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    boxes: pd.DataFrame = field(default_factory=pd.DataFrame)
    format: str = ""

    def only(self, is_kept: Callable[[str], bool]) -> Self:
        return dataclasses.replace(
            super().only(is_kept),
            sizes={path: size for path, size in self.sizes.items() if is_kept(path)},
            boxes=self.boxes[self.boxes["image"].map(is_kept)],
        )

    def summary(self) -> str:
        """Summarise the annotations that were read, so that the user can check them."""
        empty = len(self.sizes) - self.boxes["image"].nunique()
        lines = [
            f"Read {self.format} annotations of {len(self.sizes)} photos ({empty} without a box)."
        ]
        counts = {
            "Photos per split": Counter(self.split_of.values()),
            "Boxes per label": Counter(sorted(self.labels or ())),
        }
        for title, pairs in counts.items():
            lines += [f"{title}: {', '.join(f'{x} {n}' for x, n in pairs.items())}."] * bool(pairs)
        if ignored := (self.boxes["difficult"] | self.boxes["crowd"]).sum():
            lines.append(
                f"Another {ignored} boxes are difficult or crowds, and are not learned from."
            )
        return "\n".join(lines)

    def background(self) -> PhotoList | None:
        """Sample box-sized background windows that touch no box, or return None if none fit."""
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


def sheets_at(data: object, images: PathName | None = None) -> Gathered | None:
    """The sheets of these annotations, or None if `data` is something else."""
    folder = None if images is None else existing(images)
    is_path = (
        isinstance(data, str | os.PathLike) and data and os.path.exists(os.path.expanduser(data))
    )
    if is_path and (found := survey(source := existing(data), folder is not None)):  # type: ignore[arg-type]
        gathered = gather_sheets(found, folder and Path(os.path.abspath(folder)))
        if not any(sheet.path.is_file() for sheet in gathered.sheets):
            raise FileNotFoundError(
                f"None of the {len(gathered.sheets)} photos of {found.files[0]} was found. Give "
                "the folder that holds them with --images, or images= in Python."
            )
        for sheet in gathered.sheets if not (folder or source).is_absolute() else ():
            sheet.path = Path(os.path.relpath(sheet.path))
        return gathered
    if images is not None:
        raise ValueError(IMAGES_NEED_ANNOTATIONS)
    return None


def scenes_in(data: Any, images: PathName | None = None, *, strict: bool = False) -> PhotoList:
    """`find_photos`, where a file of annotations stands for its whole photos."""
    one = data[0] if isinstance(data, list) and len(data) == 1 else data
    is_file = isinstance(one, str | os.PathLike) and Path(one).suffix.lower() in _ANNOTATION_FILES
    if (is_file or images) and (gathered := sheets_at(one, images)):
        paths = list(dict.fromkeys(str(sheet.path) for sheet in gathered.sheets))
        return PhotoList(paths, split_of=_splits_of(gathered))
    return find_photos(data, strict=strict)


def _splits_of(gathered: Gathered) -> dict[str, str]:
    return {str(sheet.path): sheet.split for sheet in gathered.sheets if sheet.split}


def annotated_photos(
    data: object, images: PathName | None = None, *, strict: bool = False
) -> AnnotatedPhotos | None:
    """Read and check annotations, or return None if `data` is something else.

    Difficult boxes and crowds are not learned from.
    """
    if (gathered := sheets_at(data, images)) is None:
        return None
    sheets, faults = gathered.sheets, defaultdict(list, gathered.faults)
    stated: dict[str, list[Any]] = defaultdict(list)
    for sheet in sheets:
        stated[str(sheet.path)] += [(sheet.size, sheet.source)]
    scenes = PhotoList(list(stated))
    measured = for_each_photo(_Measure(stated), scenes, strict=strict, progress=None)
    sizes = {scenes.paths[number]: size for number, size in measured}
    rows = []
    for sheet in (sheet for sheet in sheets if str(sheet.path) in sizes):
        path = str(sheet.path)
        for where, box, difficult, crowd in sheet.marks:
            limits = np.tile(sizes[path], 2)
            corners = np.multiply(
                box.ltrb if box else np.nan, limits if sheet.relative else [1] * 4
            )
            corners = corners.round(2)  # Relative coordinates are written with few digits.
            inside = corners.clip(0, limits).round()
            if box is None or not (inside[2:] - inside[:2] >= _SMALLEST_SIDE).all():
                faults["Skipped {} empty boxes"].append(f"{where}, in {path}")
                continue
            if (np.abs(inside - corners) > 1).any():
                faults["Cut {} boxes at their photo's edge"].append(f"{where}, in {path}")
            label = unicodedata.normalize("NFC", box.label)
            name = box_name(path, np.r_[inside[:2], inside[2:] - inside[:2]].astype(int).tolist())
            rows.append((path, label, *corners, difficult, crowd, name))
    _report(faults, strict)
    boxes = pd.DataFrame(
        rows, None, ["image", "label", *CORNERS, "difficult", "crowd", "name"], object
    )
    boxes = boxes.astype(dict.fromkeys(CORNERS, float) | {"difficult": bool, "crowd": bool})
    usable = boxes[~(boxes["difficult"] | boxes["crowd"])].drop_duplicates(["name", "label"])
    if usable.empty:
        raise ValueError(
            f"{data} has no box that can be used, in the {gathered.format} format. A box must be "
            f"at least {_SMALLEST_SIDE} pixels wide and high, and not be marked as difficult or "
            "as a crowd."
        )
    usable = usable.sort_values(["image", "name", "label"])
    splits = {path: split for path, split in _splits_of(gathered).items() if path in sizes}
    names, labels = usable["name"].tolist(), usable["label"].tolist()
    return AnnotatedPhotos(names, labels, sizes, boxes, gathered.format, split_of=splits)


@dataclass(frozen=True)
class _Measure:
    stated: dict[str, list[Any]]  # The sizes that are stated for each photo, each with its file.

    def __call__(self, path: str) -> tuple[int, int]:
        if not os.path.exists(path):
            raise UnusablePhotoError(
                f"{path}: it is missing, though {self.stated[path][0][1]} names it."
            )
        height, width, _ = read_photo(path).shape
        for size, source in self.stated[path]:
            if size and size != (width, height):
                raise UnusablePhotoError(
                    f"{path}: it is {width} × {height} pixels when upright, but the boxes in "
                    f"{source} were drawn on {size[0]:g} × {size[1]:g}. It has been resized or "
                    "rotated since. Use the photo that was annotated."
                )
        return width, height


def _report(faults: dict[str, list[str]], strict: bool) -> None:
    for title, boxes in faults.items():
        message = title.format(len(boxes)) + ":" + "".join(f"\n  {printable(x)}" for x in boxes)
        if strict and title.startswith("Skipped"):
            raise ValueError(message.replace("Skipped", "There are", 1))
        warnings.warn(message, SkippedPhotoWarning, stacklevel=2)
