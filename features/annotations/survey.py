"""Working out what a path is: which format of annotations, if any, and which files belong to it."""

import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from sharedparts.features import tables
from sharedparts.features.annotations import yolo
from sharedparts.features.annotations.locating import OF_ANNOTATIONS, OF_PHOTOS, mirrored, stem_of
from sharedparts.features.annotations.signatures import FORMATS, OTHER, format_of, is_damaged
from sharedparts.features.listing import entries_of_folder, is_split
from sharedparts.features.photos import SUFFIXES, UNREAD_SUFFIXES
from sharedparts.features.table_files import is_table_file, text_of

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
        if (found := format_of(source)) not in FORMATS:
            raise _unreadable([source])
        return Survey(found, source.parent, [source])
    if is_table_file(source):
        if tables.box_columns(header := tables.header_of(tables.read_listing(source))):
            return Survey("CSV", source.parent, [source])
        # A listing of photos that only hints at boxes is read as one, with a warning.
        if suffix != ".txt" and format_of(source) == OTHER and not tables.hints_at_boxes(header):
            raise _unreadable([source])
    return None


def _of_folder(root: Path, has_images: bool, is_yolo: bool = False) -> Survey | None:
    files = _files_under(root)
    # One split's folder of photos brings its YOLO labels along, and the other way round.
    for old, new, wanted in (["images"], ["labels"], False), (OF_ANNOTATIONS, OF_PHOTOS, True):
        if other := mirrored(root, old, new):
            files += [x for x in _files_under(other) if _is_photo(x) == wanted]
    photos, by_format = [*filter(_is_photo, files)], defaultdict(list)
    for file in (file for file in files if not yolo.is_list_of_names(file)):
        by_format[format_of(file)].append(file)
    labels, strays = _yolo_labels(root, photos, by_format, is_yolo or has_images)
    by_format["YOLO"] = labels
    present = ["YOLO"] if is_yolo else [name for name in FORMATS if by_format[name]]
    if 0 < len(by_format["Pascal VOC"]) < len(labels) and not is_yolo:
        present.remove("Pascal VOC")
    if not present:
        if by_format[OTHER]:
            raise _unreadable(by_format[OTHER])
        for file in filter(is_damaged, by_format[None]):
            message = f"{file} is damaged. If it held annotations, those are not used."
            warnings.warn(message, stacklevel=2)
        return None

    found = Survey(chosen := present[0], root, by_format.pop(chosen), photos)
    alike = [file for file in by_format.pop(None) if file.suffix.lower() in FORMATS[chosen][0]]
    by_format[OTHER] += strays if chosen == "YOLO" else alike
    for name, others in by_format.items():
        reason = (
            f"it is in the {name} format, and only the {chosen} files are read. To use it, give "
            "its own path as the data."
        )
        reason = f"it is not in the {chosen} format, or is damaged." if name == OTHER else reason
        found.unused += [f"{file}: {reason}" for file in others]
    lists = [x for x in files if x.parent.parts[-2:] == ("ImageSets", "Main") and is_split(x.stem)]
    for file in sorted(lists, key=lambda file: file.stem != "trainval"):  # That one is the union.
        found.splits |= dict.fromkeys(_listed_in(file, file.parents[2]), file.stem)
    return found


def _yolo_labels(
    root: Path, photos: list[Path], by_format: dict[str | None, list[Path]], is_expected: bool
) -> tuple[list[Path], list[Path]]:
    """The YOLO label files, even empty or damaged ones, and other text files that lie among them.

    Any table of numbers looks like YOLO, so at least one must also be named or placed as a label.
    """
    numeric, stems = by_format["YOLO"], {*map(stem_of, photos)}
    texts = [file for file in by_format[None] if file.suffix.lower() == ".txt"]
    folders = {home: _label_folders(home) for home in {photo.parent for photo in photos}}
    beside = {(photo.parent, stem_of(photo)) for photo in photos}
    apart = {(folders[photo.parent][0], stem_of(photo)) for photo in photos} - beside
    is_placed = any((file.parent, stem_of(file)) in apart for file in texts + numeric)
    # A folder named "labels" counts unless it lies above the folder that was given.
    is_named = any(
        stem_of(file) in stems
        or any(up.name == "labels" and up not in root.parents for up in file.parents[:2])
        for file in numeric
    )
    if not (is_expected or is_placed or is_named or (numeric and not photos)):
        return [], []
    homes, expected = {file.parent for file in numeric}, beside | apart
    paired = [
        file
        for file in texts
        if (file.parent, stem_of(file)) in expected
        or (file.parent in homes and stem_of(file) in stems)
    ]
    homes = (homes | {folder for folder, _ in apart}) - {root}
    return numeric + paired, sorted(x for x in {*texts} - {*paired} if x.parent in homes)


def _of_description(file: Path, has_images: bool) -> Survey:
    """The splits that a YOLO data set's YAML file names, or without any, its whole folder."""
    root, entries, unused = yolo.layout(file)
    found = Survey("YOLO", root, [], description=file, unused=[] if has_images else unused)
    for split, entry in entries or [("", root)]:
        if not (part := entry.is_dir() and _of_folder(entry, has_images, is_yolo=True)):
            part = Survey("YOLO", root, [], yolo.listed_photos(entry, root))
            folders = {home: _label_folders(home) for home in {x.parent for x in part.photos}}
            texts = (
                tables.photo_path(folder, f"{photo.stem}.txt")
                for photo in part.photos
                for folder in folders[photo.parent]
            )
            part.files = [*filter(Path.is_file, texts)]
        found.files += part.files
        found.photos += part.photos
        found.unused += part.unused
        found.splits = dict.fromkeys(part.files + part.photos, split) | found.splits
    found.files = [*dict.fromkeys(found.files)]
    others = {*_files_under(root), *_files_under(file.parent / "labels")} - {*found.files}
    found.unused += [
        f"{other}: no split in {file.name} has its photo."
        for other in sorted(others)
        if other.suffix.lower() == ".txt" and format_of(other) == "YOLO"
    ]
    return found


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
    names = (re.sub(r"\s+(-?1|0)$", "", x.strip()) for x in text_of(split).splitlines())
    return [tables.photo_path(folder, f"{name}.xml") for name in dict.fromkeys(names) if name]


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """List the files recursively, except in Ultralytics' folder `runs`, which holds no data."""
    with warnings.catch_warnings(action="ignore"):  # They come again if the photos are listed.
        entries = entries_of_folder(folder, False, above) if folder.is_dir() else []
    if above and folder.name == "runs" and any(x.name in _TASKS for x in entries):
        return []
    return [
        file
        for entry in entries
        for file in (_files_under(entry, (*above, folder)) if entry.is_dir() else [entry])
    ]


def _label_folders(folder: Path) -> list[Path]:
    """Where YOLO would keep the labels of a folder of photos: in a parallel one, or with them."""
    return [*filter(None, [mirrored(folder, OF_PHOTOS, ["labels"]), folder])]


def _is_photo(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES | UNREAD_SUFFIXES
