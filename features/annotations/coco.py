"""The JSON formats: COCO, with one file for many photos, and LabelMe, with one per photo."""

import json
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from globox import BoundingBox, BoxFormat

from sharedparts.features.annotations.sheets import Mark, Sheet, marked, stated_size


def read_coco(file: Path) -> list[Sheet]:
    with _opened(file, "COCO") as content:
        if "annotations" not in content:  # Such a list of test photos does not say what they show.
            return []
        labels = _by_id(file, content["categories"], "name")
        sheets = {
            key: Sheet(file, name)
            for key, name in _by_id(file, content["images"], "file_name").items()
        }
        for image in content["images"]:
            sheets[str(image["id"])].size = stated_size(
                file, image.get("width"), image.get("height")
            )
        for number, each in enumerate(content["annotations"], 1):
            where = f"{file}, annotation {number}"
            for field, known in ("image_id", sheets), ("category_id", labels):
                if str(each[field]) not in known:
                    raise ValueError(
                        f"{where} has the {field} {each[field]!r}, which is not listed in the "
                        "file. Correct the id, or remove the annotation."
                    )
            parse = partial(_box, labels[str(each["category_id"])], each["bbox"] or (0,) * 4)
            more = each["attributes"] if isinstance(each.get("attributes"), dict) else {}
            difficult = each.get("difficult", more.get("difficult"))
            mark = marked(where, parse, more.get("rotation"), difficult, each.get("iscrowd"))
            sheets[str(each["image_id"])].marks.append(mark)
    return list(sheets.values())


def read_labelme(file: Path) -> list[Sheet]:
    """Rectangles, polygons and circles give boxes. Points and lines have no area."""
    with _opened(file, "LabelMe") as content:
        size = stated_size(file, content.get("imageWidth"), content.get("imageHeight"))
        sheet = Sheet(file, content.get("imagePath") or "", size=size)
        for number, shape in enumerate(content["shapes"], 1):
            where, kind = f"{file}, shape {number}", shape.get("shape_type") or "polygon"
            shape["label"] = shape["label"] or ""
            if kind == "circle":
                (x, y), radius = shape["points"][0], math.dist(*shape["points"])
                shape["points"] = [(x - radius, y - radius), (x + radius, y + radius)]
            if kind in ("point", "points", "line", "linestrip"):
                sheet.marks.append(Mark(where, None))
            else:
                parse = partial(BoundingBox.from_labelme, shape)
                sheet.marks.append(marked(where, parse, difficult=shape.get("difficult")))
    return [sheet]


def coco_ids(
    truth: Path, photos: Iterable[str], labels: Collection[Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The file's ids for these photos and labels. Photos are matched by the ends of their paths."""
    entries = defaultdict(list)
    with _opened(truth, "COCO") as content:
        named = {_parts(str(each["name"]).strip()): each["id"] for each in content["categories"]}
        for each in content["images"]:
            parts = _parts(each["file_name"])
            entries[parts[-1]].append((parts[::-1], each["id"]))

    def image_id(photo: str) -> Any:
        parts = _parts(os.path.abspath(photo))[::-1]
        depths = {id_: sum(takewhile(bool, map(eq, parts, x))) for x, id_ in entries[parts[0]]}
        best = [id_ for id_, depth in depths.items() if depth == max(depths.values())]
        if len(best) != 1:
            raise ValueError(
                f"{truth} has {len(best)} images that could be {photo}, but exactly one is needed "
                "to give the photo its id. Check the file_name entries."
            )
        return best[0]

    if unknown := [label for label in labels if _parts(str(label)) not in named]:
        raise ValueError(
            f"{truth} has no category {unknown[0]!r}. Give annotations whose category names "
            "include all of the run's labels."
        )
    return {x: image_id(x) for x in photos}, {x: named[_parts(str(x))] for x in labels}


def _parts(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[\\/]", unicodedata.normalize("NFC", name)))


@contextmanager
def _opened(file: Path, kind: str) -> Iterator[Any]:
    """The file's content. A field that is missing or of the wrong type is reported by its name."""
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error}).") from None
    try:
        yield content
    except KeyError as error:
        raise ValueError(
            f"{file} is not a whole {kind} file: it lacks {error}. Export the annotations again."
        ) from None
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{file} is not a valid {kind} file ({error}).") from None


def _by_id(file: Path, records: list[dict[str, Any]], field: str) -> dict[str, str]:
    """Map each record's id to its `field`. Ids become text, as files may mix text and numbers."""
    found: dict[str, str] = {}
    for record in records:
        key, value = str(record["id"]), record[field]
        if value is None or not str(value).strip():
            raise ValueError(f"{file} has no {field} for the id {key}. Add one.")
        if (earlier := found.setdefault(key, str(value))) != str(value):
            raise ValueError(
                f"{file} gives the id {key} to both {earlier!r} and {value!r}. Give each its own "
                "id."
            )
    return found


def _box(label: str, numbers: Iterable[Any]) -> BoundingBox:
    left, top, width, height = map(float, numbers)
    return BoundingBox.create(
        label=label, coords=(left, top, width, height), box_format=BoxFormat.LTWH
    )
