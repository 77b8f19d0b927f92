"""COCO: one JSON file of images, categories and annotations."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from globox import BoundingBox, BoxFormat

from sharedparts.features.annotations.sheets import Mark, Sheet, located, parsed, visible


def read_coco(source: Path, images: Path | None) -> list[Sheet] | None:
    """`source` is the file, or a folder whose one JSON file it is."""
    if source.is_dir():
        files = visible(source, ".json")
        if len(files) != 1 or b'"bbox"' not in files[0].read_bytes():
            return None
        source = files[0]
    if source.suffix.lower() != ".json":
        return None
    content, home = _content(source), source.parent
    split, above = source.stem.rpartition("_")[2], home.absolute().parent
    folders = [
        x / y for x in (home, above) for y in ("", "images", f"images/{split}", split, "data")
    ]
    folders = [images] if images else [each for each in folders if each.is_dir()]
    try:
        labels = {each["id"]: str(each["name"]) for each in content["categories"]}
        sheets = {
            each["id"]: Sheet(located([each["file_name"]], folders), size=_size(each))
            for each in content["images"]
        }
        for each in content.get("annotations", ()):
            stated = {"label": labels[each["category_id"]], "coords": each["bbox"] or (0,) * 4}
            box = parsed(source, partial(BoundingBox.create, **stated, box_format=BoxFormat.LTWH))
            flags = (
                str(each.get(name)).lower() in ("1", "true") for name in ("difficult", "iscrowd")
            )
            sheets[each["image_id"]].marks.append(Mark(box, *flags))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{source} is not a whole COCO file: it lacks {error}.") from None
    return list(sheets.values())


def coco_ids(
    truth: Path, photos: Iterable[str], labels: Collection[Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The file's ids for these photos and labels. Photos are matched by the ends of their paths."""
    content, entries = _content(truth), defaultdict(list)
    for each in content["images"]:
        parts = _parts(each["file_name"])
        entries[parts[-1]].append((parts[::-1], each["id"]))

    def image_id(photo: str) -> Any:
        parts = _parts(os.path.abspath(photo))[::-1]
        depths = {id_: sum(takewhile(bool, map(eq, parts, x))) for x, id_ in entries[parts[0]]}
        best = [id_ for id_, depth in depths.items() if depth == max(depths.values())]
        if len(best) != 1:
            raise ValueError(f"{truth} has {len(best)} images that could be {photo}.")
        return best[0]

    named = {_parts(str(each["name"]).strip()): each["id"] for each in content["categories"]}
    if unknown := [label for label in labels if _parts(str(label)) not in named]:
        raise ValueError(f"{truth} has no category {unknown[0]!r}.")
    return {x: image_id(x) for x in photos}, {x: named[_parts(str(x))] for x in labels}


def _parts(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[\\/]", unicodedata.normalize("NFC", name)))


def _content(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error}).") from None
    if not (isinstance(content, dict) and content.keys() >= {"images", "categories"}):
        raise ValueError(f"{file} is not a COCO file of annotations, with images and categories.")
    return content


def _size(image: dict[str, Any]) -> tuple[float, float] | None:
    width, height = (float(image.get(side) or 0) for side in ("width", "height"))
    return (width, height) if width * height else None
