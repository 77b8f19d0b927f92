"""Drawing the boxes that `detect` returns, and writing them in COCO's results format."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from sharedparts.features.annotations.coco import coco_ids
from sharedparts.features.arrays import resized
from sharedparts.features.photos import read_photo
from sharedparts.plots.canvas import colour_of, offscreen, single_axes
from sharedparts.plots.pixels import picture_paths
from sharedparts.plots.text import literal, shortened
from sharedparts.storage.files import PathName, check_all_writable, replacing, write_figure

_DRAWING = "drawing of boxes"
_BOX = ["x", "y", "width", "height"]
_LONGEST_SIDE, _INCHES = 1600, 8  # The size of a drawing, in pixels and in inches.


def plot_boxes(table: pd.DataFrame, image: PathName, ax: Axes | None = None) -> Axes:
    """Show the photo at the path `image` with its boxes, labels and any scores."""
    if os.fspath(image) not in _images(table):
        raise ValueError(
            f"{image} is not among the photos that were searched. Give its path exactly as it "
            "appears in the table's column 'image' or in attrs['images']."
        )
    photo = read_photo(image)
    height, width = photo.shape[:2]
    longest = max(width, height)
    ax = single_axes(ax, *np.maximum(np.array([width, height]) * _INCHES / longest, 1))
    ax.imshow(resized(photo, min(_LONGEST_SIDE / longest, 1)), extent=(0, width, height, 0))
    ax.set_axis_off()

    labels = list(dict.fromkeys([*table.attrs.get("thresholds", ()), *sorted(set(table["label"]))]))
    for box in table[table["image"] == os.fspath(image)][::-1].to_dict("records"):  # Best on top.
        colour = colour_of(labels.index(box["label"]))
        x, y, *size = (box[name] for name in _BOX)
        ax.add_artist(Rectangle((x, y), *size, fill=False, edgecolor=colour, linewidth=2))
        caption = shortened(box["label"]) + (f" {box['score']:.1f}" if "score" in box else "")
        backing = {"facecolor": "white", "edgecolor": colour, "pad": 1.5}
        text = ax.text(max(x, 0), max(y, 0), caption, size="small", va="center", bbox=backing)
        literal(text)
    return ax


def save_drawings(table: pd.DataFrame, folder: PathName, *, overwrite: bool = False) -> list[Path]:
    """Write each searched photo with its boxes, as `NAME.boxes.png`, and return the paths.

    Photos of one name are numbered. Without `overwrite`, only earlier drawings are replaced.
    """
    images = _images(table)
    paths = picture_paths(images, folder, "boxes")
    check_all_writable(paths, _DRAWING, overwrite)
    for image, path in zip(images, paths, strict=True):
        with offscreen():
            figure: Any = plot_boxes(table, image).figure
            dots = np.clip(max(figure.axes[0].images[0].get_size()), 800, _LONGEST_SIDE)
            write_figure(figure, path, _DRAWING, overwrite, dpi=dots / _INCHES)
    return paths


def write_coco(
    table: pd.DataFrame,
    classes: Iterable[Any],
    path: PathName,
    *,
    truth: PathName | None = None,
    overwrite: bool = False,
) -> None:
    """Write the boxes in COCO's results format: a list, with one object per box.

    The ids are those of `truth`, a COCO file of annotations, so that the results can be scored
    against it. Without it, `category_id` counts through `classes` from 1. If every photo is named
    by a number of its own, that is its `image_id`, and otherwise the photos count from 1 in the
    order searched. `file_name` and `category_name` are added. Without `overwrite`, only an
    earlier list of boxes is replaced.
    """
    images = _images(table)
    image_ids = dict(zip(images, _image_ids(images), strict=True))
    category_ids = {label: number for number, label in enumerate(classes, 1)}
    if unknown := set(table["label"]) - category_ids.keys():
        raise ValueError(
            f"The label {unknown.pop()!r} is not one of the classes. Pass the classes_ of the run "
            "that found these boxes."
        )
    if truth is not None:
        image_ids, category_ids = coco_ids(Path(truth).expanduser(), images, category_ids)
    results = [
        {
            "image_id": image_ids[box["image"]],
            "category_id": category_ids[box["label"]],
            "bbox": [round(box[name], 2) for name in _BOX],
            "score": box["score"],
            "file_name": box["image"],
            "category_name": str(box["label"]),
        }
        for box in table.to_dict("records")
    ]
    with replacing(path, "list of boxes", overwrite) as temporary:
        temporary.write_text(json.dumps(results) + "\n")


def _images(table: pd.DataFrame) -> list[str]:
    """List the searched photos. Those without a box are lost if pandas has dropped `attrs`."""
    return list(dict.fromkeys([*table.attrs.get("images", ()), *table["image"]]))


def _image_ids(images: list[str]) -> list[int]:
    numbers = [int(stem) for image in images if (stem := Path(image).stem).isdecimal()]
    return numbers if len(set(numbers)) == len(images) else list(range(1, len(images) + 1))
