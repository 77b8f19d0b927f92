"""YOLO: a text file of boxes per photo, and a YAML file or a list that names their classes."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from globox import BoundingBox

from sharedparts.features.annotations.locating import readings
from sharedparts.features.annotations.sheets import Mark, Sheet, marked
from sharedparts.features.table_files import text_of
from sharedparts.features.tables import photo_path

_NULL = None, "", "null", "~"


class Classes(NamedTuple):
    """What a `file` says about the labels: each class's name, and how many numbers a pose adds."""

    file: Path | None = None
    names: dict[int, str] | None = None
    num_keypoint_values: int | None = None


def read_yolo(classes: Classes, file: Path) -> list[Sheet]:
    lines = enumerate((x.partition("#")[0].split() for x in text_of(file).splitlines()), 1)
    marks = [_mark(f"{file}, line {number}", words, classes) for number, words in lines if words]
    return [Sheet(file, marks=marks, relative=True)]


def is_list_of_names(file: Path) -> bool:
    return file.name.lower() in ("classes.txt", "_darknet.labels") or file.suffix == ".names"


def layout(file: Path) -> tuple[Path, list[tuple[str, Path]], list[str]]:
    """A YAML file's root folder, each split's folders or lists, and what could not be followed."""
    content, faults, entries = _content(file), [], []
    root, stated = _stated_root(file, content), content.get("path")
    if root is None and Path(str(stated)).name != file.parent.name:
        faults.append(f"{file}: there is no path {stated!r}, so its own folder is read.")
    root = root or file.parent
    for split in "train", "val", "valid", "test":
        names = content.get(split) or []
        for name in map(str, names if isinstance(names, list) else [names]):
            # Roboflow writes "../train/images" for a folder that lies beside the file.
            inside = photo_path(root, name.removeprefix("../"))
            stated_paths = (path for (path,) in readings([name.rstrip("/\\")], root))
            options = [path for path in (inside, *stated_paths) if path.exists()]
            if options:
                entries.append((split, Path(os.path.normpath(options[0]))))
            elif name not in _NULL:
                faults.append(f"{file}: there is no {name!r} for the split {split}.")
    return root, entries, faults


def listed_photos(file: Path, root: Path) -> list[Path]:
    """The photos in a split's list. CVAT puts a folder `data` before each, which does not exist."""
    names = [line.strip() for line in text_of(file).splitlines() if line.strip()]
    options = (x for folder in (file.parent, root) for x in readings(names, folder))
    found = max(options, key=lambda paths: sum(map(os.path.isfile, paths)), default=[])
    return [Path(os.path.normpath(path)) for path in found]


def classes_for(folder: Path, root: Path, given: Path | None) -> tuple[Classes, list[str]]:
    """The classes of a folder of labels, and the files near it that say otherwise.

    They come from the YAML file that was `given`, or else from the nearest description. If there
    is none, classes keep their numbers.
    """
    upwards = folder, *folder.parents
    labels = next((x for x in upwards if x.name.lower() == "labels"), folder)
    near = [x for x in upwards if x.is_relative_to(root) or x in labels.parents[:3]]
    levels = [[x for x in [_classes_in(given)] if x.names]] if given else []
    levels += [
        [x for x in _descriptions_in(home, folder) if not (given and _is_yaml(x.file))]
        for home in near
    ]
    if not any(levels):  # LabelImg leaves its list only among the labels that it has written.
        homes = {*labels.glob("**/"), *root.glob("*/"), *root.glob("*/labels/")}
        levels = [[x for home in sorted(homes) for x in _descriptions_in(home, folder)]]
    first, *rivals = next(filter(None, levels), [Classes()])
    for rival in (x for x in rivals if x.names != first.names):
        raise ValueError(
            f"{first.file} and {rival.file} name the classes differently. Give the right YAML file "
            "in place of the folder, or remove the other."
        )
    every = [each for level in levels for each in level]
    poses = next((x.num_keypoint_values for x in every if _is_yaml(x.file)), None)
    others = (x.file for x in every if x.names != first.names)
    faults = [
        f"{x}: it names the classes differently from {first.file}, which is used." for x in others
    ]
    return first._replace(num_keypoint_values=poses), faults


def _descriptions_in(folder: Path, labels: Path) -> Iterator[Classes]:
    """What may describe these labels. A YAML file's `path` can show that it is for others."""
    files = sorted(x for x in folder.iterdir() if x.is_file() and not x.name.startswith("."))
    roots = {
        file: _stated_root(file, _content(file))
        for file in filter(_is_yaml, files)
        if re.search(rb"\bnames\W*:", file.read_bytes().replace(b"\0", b""))
    }
    rooted = [file for file, root in roots.items() if root and labels.is_relative_to(root)]
    # A data set that has been moved or copied still has its old path.
    described = [file for file, root in roots.items() if not root or folder not in root.parents]
    lists = [x for x in files if is_list_of_names(x)]
    yield from (x for x in map(_classes_in, (rooted or described) + lists) if x.names is not None)


def _classes_in(file: Path) -> Classes:
    if not _is_yaml(file):
        return Classes(file, dict(enumerate(map(str.strip, text_of(file).strip().splitlines()))))
    content = _content(file)
    if not isinstance(names := content.get("names"), list | dict):
        return Classes(file)
    try:
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        points, values = map(int, content.get("kpt_shape") or (0, 0))
        return Classes(file, {int(number): name.strip() for number, name in pairs}, points * values)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f"{file} has names or a kpt_shape that cannot be read. names must list the class "
            "names or map class numbers to them, and kpt_shape must be two whole numbers."
        ) from None


def _is_yaml(file: Path | None) -> bool:
    return file is not None and file.suffix.lower() in (".yaml", ".yml")


def _content(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(text_of(file), yaml.BaseLoader)  # Every name stays text.
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML ({error}).") from None
    return content if isinstance(content, dict) else {}


def _stated_root(file: Path, content: dict[str, Any]) -> Path | None:
    """Ultralytics reads a relative `path` from the working folder, or from a folder `datasets`."""
    home, path = file.parent, "." if content.get("path") in _NULL else str(content["path"])
    bases = home, home.parent, Path.cwd(), home / "datasets", home.parent / "datasets"
    options = (Path(os.path.normpath(photo_path(base, path))) for base in bases)
    return next(filter(Path.is_dir, options), None)


def _mark(where: str, words: list[str], classes: Classes) -> Mark:
    """Keypoints may follow a box, and a confidence or a track's id may end any line."""
    try:
        number, *values = (float(re.sub(r"(?<=\d),(?=\d)", ".", word)) for word in words)
        if not number.is_integer() or len(values) < 4:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"{where} is not a class's number and a box: {' '.join(words)[:60]!r}. Each line must "
            "start with: class x_centre y_centre width height."
        ) from None
    if not (label := f"{number:.0f}" if classes.names is None else classes.names.get(int(number))):
        raise ValueError(
            f"{where} has the class {number:.0f}, which {classes.file} does not name. Add its "
            "name there, or correct the line. Classes are numbered from 0."
        )
    extra, expected = len(values) - 4, classes.num_keypoint_values
    if expected and extra not in (0, expected, expected + 1):
        raise ValueError(
            f"{where} does not have the {expected} keypoint values that kpt_shape asks for. "
            "Correct the line, or kpt_shape in the YAML file."
        )
    # Keypoints show themselves by their visibility flags, of which 2 is no coordinate.
    has_flags = extra % 3 == 0 and {2.0} <= {*values[6::3]} <= {0, 1, 2}
    is_box = extra <= 1 or expected or has_flags
    line = " ".join(map(str, [0, *values[: 4 if is_box else len(values) // 2 * 2]]))
    parse = BoundingBox.from_yolo_v5 if is_box else BoundingBox.from_yolo_seg
    if (mark := marked(where, partial(parse, line, image_size=(1, 1)))).box:
        mark.box.label = label
    return mark
