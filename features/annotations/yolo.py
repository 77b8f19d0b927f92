"""YOLO: a text file for each photo, beside it or in a parallel folder `labels`."""

import re
from functools import partial
from pathlib import Path

import yaml
from globox import BoundingBox

from sharedparts.features.annotations.sheets import (
    Mark,
    Sheet,
    located,
    parsed,
    visible,
    with_any_suffix,
)
from sharedparts.features.listing import photos_under
from sharedparts.features.tables import text_of

_NAME_LISTS = "classes.txt", "obj.names", "classes.names", "_darknet.labels"


def read_yolo(source: Path, images: Path | None) -> list[Sheet] | None:
    """`source` is the data set's folder or YAML file, or one split's folder of photos or labels."""
    folder = source.parent if source.suffix in (".yaml", ".yml") else source
    if not folder.is_dir():
        return None
    of_labels = _swapped(folder, "images", "labels")
    is_whole = (
        any(folder.glob("labels")) or any(folder.glob("*/labels")) or any(folder.glob("*.names"))
    )
    texts = sorted(of_labels.rglob("*.txt")) if is_whole else visible(of_labels, ".txt")
    if not (files := [x for x in texts if not x.name.startswith(".") and _holds_boxes(x)]):
        return None
    names, of_photos = _class_names(of_labels), images or _swapped(folder, "labels", "images")
    # A photo without a file, or with an empty one, shows no object.
    photos = photos_under(of_photos, strict=False).values() if not images else ()
    sheets = {Path(path): Sheet(Path(path)) for path in photos}
    for file in files:
        homes = [images] if images else [_swapped(file.parent, "labels", "images"), file.parent]
        path = located(with_any_suffix(file.stem), homes)
        lines = enumerate(text_of(file).splitlines(), 1)
        marks = [
            _mark(f"{file}, line {number}", line, names) for number, line in lines if line.strip()
        ]
        sheets[path] = Sheet(path, marks, relative=True)
    return list(sheets.values())


def _swapped(folder: Path, old: str, new: str) -> Path:
    """With the nearest of its last two names that is `old` changed, if that leads anywhere."""
    whole = folder if len(folder.parts) > 1 else folder.absolute()
    for depth, above in enumerate((whole, whole.parent)):
        if above.name == old and (other := above.with_name(new) / (whole.name * depth)).is_dir():
            return other
    return folder


def _holds_boxes(file: Path) -> bool:
    start = file.read_bytes()[:200].replace(b"\0", b"")
    return bool(re.match(rb"\W*\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4}", start))


def _class_names(folder: Path) -> dict[int, str] | None:
    """From the nearest list of names or YAML file. Without one, classes keep their numbers."""
    for home in folder, folder / "labels", *folder.absolute().parents[:2]:
        for file in (*visible(home, ".yaml"), *visible(home, ".yml")):
            try:
                content = yaml.load(text_of(file), yaml.BaseLoader)  # Every name stays text.
            except yaml.YAMLError as error:
                raise ValueError(f"{file} is not valid YAML ({error}).") from None
            if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): name for number, name in pairs}
        for file in filter(Path.is_file, (home / name for name in _NAME_LISTS)):
            return dict(enumerate(text_of(file).strip().splitlines()))
    return None


def _mark(where: str, line: str, names: dict[int, str] | None) -> Mark:
    parse = BoundingBox.from_yolo_seg if len(line.split()) > 6 else BoundingBox.from_yolo_v5
    if box := parsed(where, partial(parse, line, image_size=(1, 1))):
        number = int(float(box.label))
        if names is not None and number not in names:
            raise ValueError(f"{where} has the class {number}, but only {len(names)} are named.")
        box.label = str(number) if names is None else names[number]
    return Mark(box)
