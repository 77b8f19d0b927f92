"""Working out what a path is: which format of annotations, if any, and which files belong to it."""

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from sharedparts.features import tables
from sharedparts.features.annotations import yolo
from sharedparts.features.annotations.locating import OF_ANNOTATIONS, OF_PHOTOS, mirrored, stem_of
from sharedparts.features.listing import entries_of_folder
from sharedparts.features.photos import SUFFIXES, UNREAD_SUFFIXES

# Each format's suffixes, and a pattern that only its files have. If a folder has several formats,
# the first is read.
FORMATS = {
    "Pascal VOC": ((".xml",), rb"<annotation[\s>]"),
    "COCO": ((".json",), rb'"images"\s*:\s*\[(?s:.*)"categories"|"categories"(?s:.*)"images"\s*:'),
    "YOLO": ((".txt",), rb"(?m)^\W*\d[\d.,eE+-]*([ \t,;]+-?[\d.][\d.,eE+-]*){4}"),
    "CVAT": ((".xml",), rb"<annotations[\s>]"),
    "LabelMe": ((".json",), rb'"shapes"\s*:\s*\['),
    "CSV": ((".csv", ".tsv"), None),
}
_OTHER = "other"  # These look like annotations, but are damaged or in a format that is not read.
_LIKE_BOXES = rb'"(b?box|bounding_?box|box2d|coordinates|regions|rectanglelabels|annotations)"\s*:'
_LIKE_ANNOTATIONS = r"annotations?(?![a-z])|^instances_|(?<![a-z])b?boxes"
_TASKS = {"detect", "segment", "pose", "obb", "classify", "train", "val", "track"}


@dataclass
class Survey:
    """What has been found at a path, before any box is read.

    Attributes:
        format: One of the `FORMATS`.
        root: The data set's folder.
        files: The annotation files to read.
        photos: The photos that the data set has, whether or not a file describes them.
        splits: The split of each photo or annotation file, where the data set states it.
        description: The YAML file that was given, if any.
        unused: Files that seem to be annotations and will not be read, each with the reason.
    """

    format: str
    root: Path
    files: list[Path]
    photos: list[Path] = field(default_factory=list)
    splits: dict[Path, str] = field(default_factory=dict)
    description: Path | None = None
    unused: list[str] = field(default_factory=list)


def survey(source: Path, has_images: bool) -> Survey | None:
    """What this file or folder is, or None if it neither is nor holds annotations."""
    source = Path(os.path.abspath(source))
    suffix = source.suffix.lower()
    if source.is_dir():
        return _of_folder(source, has_images)
    if suffix in (".yaml", ".yml"):
        return _of_description(source, has_images)
    if suffix == ".txt" and source.parent.parent.name.lower() == "imagesets":
        root = source.parents[2]
        return Survey("Pascal VOC", root, _listed_in(source, root))
    if suffix in (".json", ".xml"):
        if (found := _format_of(source)) not in FORMATS:
            raise _unreadable([source])
        return Survey(found, source.parent, [source])
    if suffix in tables.TABLE_SUFFIXES and tables.box_columns(tables.header_of(source)):
        return Survey("CSV", source.parent, [source])
    return None


def _of_folder(root: Path, has_images: bool, is_yolo: bool = False) -> Survey | None:
    files = _files_under(root)
    # One split's folder of photos brings its YOLO labels along, and the other way round.
    for old, new, wanted in (["images"], ["labels"], False), (OF_ANNOTATIONS, OF_PHOTOS, True):
        if other := mirrored(root, old, new):
            files += [x for x in _files_under(other) if _is_photo(x) == wanted]
    photos, by_format = [*filter(_is_photo, files)], defaultdict(list)
    labels = {x for photo in photos for x in _possible_labels(photo)}
    for file in (file for file in files if file.name.lower() not in yolo.NAME_LISTS):
        by_format[_format_of(file)].append(file)
    texts = [x for x in by_format[None] if x.suffix.lower() == ".txt"]
    paired = {x for x in texts + by_format["YOLO"] if (x.parent, stem_of(x)) in labels}
    # Any table of numbers looks like YOLO, so one must also lie where labels do.
    placed = (
        x in paired or has_images or x.parent == root or _is_apart(x) for x in by_format["YOLO"]
    )
    has_yolo = is_yolo or any(placed) or any(map(_is_apart, paired))
    present = [x for x in FORMATS if (has_yolo if x == "YOLO" else by_format[x] and not is_yolo)]
    if not present:
        if by_format[_OTHER]:
            raise _unreadable(by_format[_OTHER])
        for file in filter(_is_damaged, by_format[None]):
            message = f"{file} is damaged. If it held annotations, those are not used."
            warnings.warn(message, stacklevel=2)
        return None

    found = Survey(chosen := present[0], root, by_format.pop(chosen), photos)
    homes = {file.parent for file in found.files} - {root}
    for file in (x for x in by_format.pop(None) if x.suffix.lower() in FORMATS[chosen][0]):
        if file in paired:
            found.files.append(file)
        elif chosen != "YOLO" or _is_apart(file) or file.parent in homes:
            by_format[_OTHER].append(file)
    by_format["YOLO"] *= has_yolo
    for name, others in by_format.items():
        reason = f"it is in the {name} format, and {chosen} is read. To use it, give it alone."
        reason = f"it is not in the {chosen} format, or is damaged." if name == _OTHER else reason
        found.unused += [f"{file}: {reason}" for file in others]
    for name in ("trainval", "train", "val", "test") if chosen == "Pascal VOC" else ():
        if (file := root / "ImageSets" / "Main" / f"{name}.txt").is_file():
            found.splits |= dict.fromkeys(_listed_in(file, root), name)
    return found


def _of_description(file: Path, has_images: bool) -> Survey:
    """The splits that a YOLO data set's YAML file names, or without any, its whole folder."""
    root, entries, unused = yolo.layout(file)
    entries = entries or [("", root)]
    found = Survey("YOLO", root, [], description=file, unused=unused)
    for split, entry in entries:
        if not (part := entry.is_dir() and _of_folder(entry, has_images, is_yolo=True)):
            part = Survey("YOLO", root, [], yolo.listed_photos(entry, root))
            places = (x for photo in part.photos for x in _possible_labels(photo))
            texts = (tables.photo_path(folder, f"{stem}.txt") for folder, stem in places)
            part.files = [*filter(Path.is_file, texts)]
        found.files += part.files
        found.photos += part.photos
        found.unused += part.unused
        found.splits = dict.fromkeys(part.files + part.photos, split) | found.splits
    found.files = [*dict.fromkeys(found.files)]
    others = (x for x in {*_files_under(root)} - {*found.files} if _is_apart(x))
    found.unused += [
        f"{x}: no split in {file.name} has its photo."
        for x in sorted(others)
        if _format_of(x) == "YOLO"
    ]
    return found


def _format_of(file: Path) -> str | None:
    suffix = file.suffix.lower()
    if suffix not in (".xml", ".json", ".txt", ".csv", ".tsv") or not file.is_file():
        return None
    content = file.read_bytes().replace(b"\0", b"")  # The patterns then suit UTF-16 too.
    for name, (suffixes, pattern) in FORMATS.items():
        if suffix in suffixes and pattern and re.search(pattern, content):
            return name
    is_named_so = re.search(_LIKE_ANNOTATIONS, file.stem.lower())
    if suffix in (".xml", ".json"):
        is_filed_so = file.parent.name.lower() == "annotations"
        return _OTHER if is_named_so or is_filed_so or re.search(_LIKE_BOXES, content) else None
    try:
        header = tables.header_of(file) if suffix != ".txt" or is_named_so else []
    except ValueError:
        if suffix != ".txt" and re.search(rb"(?i)x_?(min|tl|cent)|bbox|x1\b", content[:1000]):
            return "CSV"  # Its reader says what is wrong with it.
        return _OTHER if is_named_so else None
    return (
        "CSV" if tables.box_columns(header) else _OTHER if tables.hints_at_boxes(header) else None
    )


def _is_damaged(file: Path) -> bool:
    readers: dict[str, Callable[[Path], object]] = {
        ".json": lambda path: json.loads(path.read_bytes()),
        ".xml": ElementTree.parse,
        ".csv": tables.text_of,
    }
    try:
        readers.get(file.suffix.lower(), str)(file)
    except (ValueError, ElementTree.ParseError):
        return True
    return False


def _unreadable(files: list[Path]) -> ValueError:
    others = f", like {len(files) - 1} more," * (len(files) > 1)
    return ValueError(
        f"{files[0]}{others} is damaged, or holds annotations in another format than "
        f"{', '.join(FORMATS)}. Export them as one of those. To learn from whole photos instead, "
        "move such files away, or list the photos in a CSV."
    )


def _listed_in(split: Path, root: Path) -> list[Path]:
    """The files of a VOC split. That of a single class has 1, 0 or -1 after each name."""
    folder = mirrored(root / "ImageSets", ["imagesets"], ["annotations"]) or root
    names = (re.sub(r"\s+(-?1|0)$", "", x.strip()) for x in tables.text_of(split).splitlines())
    return [tables.photo_path(folder, f"{name}.xml") for name in dict.fromkeys(names) if name]


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Without the folder `runs` that Ultralytics writes, whose plots and labels are not data."""
    with warnings.catch_warnings(action="ignore"):  # They come again if the photos are listed.
        entries = entries_of_folder(folder, False, above) if folder.is_dir() else []
    if above and folder.name == "runs" and any(x.name in _TASKS for x in entries):
        return []
    return [
        file
        for entry in entries
        for file in (_files_under(entry, (*above, folder)) if entry.is_dir() else [entry])
    ]


def _possible_labels(photo: Path) -> list[tuple[Path, str]]:
    """Where YOLO would keep a photo's label: beside it, or in the parallel folder."""
    parts = photo.parent.parts
    places = [place for place, part in enumerate(parts) if part.lower() in OF_PHOTOS]
    parallel = [Path(*parts[:place], "labels", *parts[place + 1 :]) for place in places[-1:]]
    return [(folder, stem_of(photo)) for folder in (*parallel, photo.parent)]


def _is_apart(file: Path) -> bool:
    return "labels" in map(str.lower, file.parent.parts)


def _is_photo(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES | UNREAD_SUFFIXES
