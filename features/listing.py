"""Find photos and their labels in folders, lists and tables."""

import dataclasses
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from sharedparts.features import tables
from sharedparts.features.in_memory import InMemory, Picture, is_one_picture, path_and_box
from sharedparts.features.names import identity_of, printable
from sharedparts.features.photos import SkippedPhotoWarning, is_photo
from sharedparts.features.table_files import is_table_file

PathName = str | os.PathLike[str]

# Folders that archivers, file servers and Python leave behind, besides the hidden ones.
STRAY_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN"}
_HELD_OUT = "val|valid|validation|dev|test|testing|eval|holdout"
_SPLIT = rf"(train|training|trainval|{_HELD_OUT})([-_ ]?(set|data|dev|\d+))*"


@dataclass(frozen=True)
class PhotoList:
    """The paths of photos, a label for each if they have labels, and any splits, by path."""

    paths: list[str]
    labels: list[Any] | None = None
    split_of: dict[str, str] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self.paths):
            raise ValueError(f"There are {len(self.paths)} paths but {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.paths)

    def for_use(self, training: bool) -> Self:
        """Keep only the training photos, or only the held-out ones, if there are both kinds."""
        held_out = {x for x, split in self.split_of.items() if re.match(_HELD_OUT, split.lower())}
        if len(held_out) in (0, len({*self.split_of} | {path_and_box(x)[0] for x in self.paths})):
            return self
        splits = ", ".join(sorted({self.split_of[path] for path in held_out}))
        warnings.warn(
            f"The data has {len(held_out)} photos in held-out splits ({splits}). "
            + ("They are not trained on." if training else "Only they are scored."),
            stacklevel=3,
        )
        return self.only(lambda path: (path in held_out) != training)

    def only(self, is_kept: Callable[[str], bool]) -> Self:
        rows = [n for n, name in enumerate(self.paths) if is_kept(path_and_box(name)[0])]
        return dataclasses.replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=self.labels and [self.labels[row] for row in rows],
            split_of={path: split for path, split in self.split_of.items() if is_kept(path)},
        )


Photos: TypeAlias = PathName | Picture | Iterable[PathName | Picture] | pd.DataFrame
PhotoData: TypeAlias = Photos | PhotoList


def labelled_photos(data: PathName | pd.DataFrame, *, strict: bool = False) -> PhotoList:
    """The photos of a folder with one subfolder per category, or of a table of paths and labels.

    Photos that lie beside the category folders are left out with a warning, or refused if `strict`.
    """
    if isinstance(data, pd.DataFrame):
        return _of_frame(data, need_labels=True)
    source = existing(data)
    if source.is_dir():
        return _by_category(source, strict)
    if is_photo(source):
        raise ValueError(
            f"{source} is one photo with no label. Give a folder with one subfolder per category, "
            "or a CSV of paths and labels."
        )
    return _of_file(source, need_labels=True)


def training_photos(data: Photos, *, strict: bool = False) -> PhotoList:
    """As `labelled_photos`, but a list, a flat folder or a table of paths alone needs no labels."""
    if isinstance(data, pd.DataFrame):
        return _of_frame(data, need_labels=data.shape[1] > 1)
    if not isinstance(data, str | os.PathLike):
        return find_photos(data, strict=strict)
    source = existing(data)
    is_bare = source.is_dir() or (
        not is_photo(source) and tables.read_listing(source).shape[1] == 1
    )
    return (photo_list if is_bare else labelled_photos)(source, strict=strict)


def find_photos(paths: Photos, *, strict: bool = False) -> PhotoList:
    """The photos in some files, folders, tables, arrays and Pillow images, without labels.

    The order given is kept. Each folder is searched recursively, in order of name.
    """
    found: list[str] = []
    split_of: dict[str, str] = {}
    if isinstance(paths, pd.DataFrame):
        return _of_frame(paths, need_labels=False)
    for entry in _entries_of(paths):
        if isinstance(entry, Picture) or _needs_no_file(entry):
            found.append(_name_of(entry, len(found)))
        elif (source := existing(entry)).is_dir():
            if not (inside := list(photos_under(source, strict).values())):
                raise ValueError(f"There are no photos in {source} or its subfolders.")
            found += inside
            split_of |= _splits_under(source, inside)
        elif is_table_file(source):
            listed = _of_file(source, need_labels=False)
            found += listed.paths
            split_of |= listed.split_of
        else:
            found.append(str(source))
    if not found:
        raise ValueError("No photos were given.")
    return PhotoList(found, split_of=split_of)


def photo_list(data: PhotoData, *, strict: bool = False) -> PhotoList:
    """Photos from anything that names some, with labels wherever the data has them."""
    if isinstance(data, PhotoList):
        return PhotoList([*map(os.fspath, data.paths)], data.labels, split_of=data.split_of)
    if isinstance(data, pd.DataFrame):
        return _of_frame(data, need_labels=None)
    if isinstance(data, str | os.PathLike) and not _needs_no_file(data):
        source = existing(data)
        if source.is_dir():
            with warnings.catch_warnings(action="ignore"):  # They come when it is listed.
                has_folders = any(entry.is_dir() for entry in entries_of_folder(source, strict))
            if has_folders:
                return _by_category(source, strict)
        elif is_table_file(source):
            return _of_file(source, need_labels=None)
    return find_photos(data, strict=strict)


def _entries_of(photos: Any) -> Iterable[Any]:
    if isinstance(photos, str | os.PathLike) or is_one_picture(photos):
        return [photos]
    is_column = isinstance(photos, np.ndarray) and photos.shape[1:] == (1,)
    return photos[:, 0] if is_column else photos


def _needs_no_file(entry: object) -> bool:
    return isinstance(entry, InMemory) or (isinstance(entry, str) and bool(path_and_box(entry)[1]))


def _name_of(entry: Any, number: int) -> str:
    if isinstance(entry, Picture):
        return InMemory.of(entry, number)
    if not isinstance(entry, str | os.PathLike):
        raise ValueError(f"Row {number} has {entry!r:.60} in place of a path or a picture.")
    return entry if isinstance(entry, InMemory) else os.path.expanduser(entry)


def _of_frame(frame: pd.DataFrame, need_labels: bool | None) -> PhotoList:
    """List a frame's photos, keeping every row in order so that results line up with the rows."""
    if need_labels is not False and tables.box_columns(tables.header_of(frame)):
        raise ValueError(
            "The frame has columns of boxes, but boxes are not read from a DataFrame. Save it as "
            "a CSV, and pass that file's path."
        )
    return _of_rows(tables.photo_columns(frame, need_labels))


def _of_file(table: Path, need_labels: bool | None) -> PhotoList:
    frame = tables.read_listing(table)
    if need_labels is not False and tables.hints_at_boxes(tables.header_of(frame)):
        warnings.warn(
            f"{table} seems to have boxes, which are not used, so each photo is used whole. To "
            "use the boxes, give them as the four columns xmin, ymin, xmax and ymax.",
            stacklevel=2,
        )
    return _of_rows(tables.with_files_found(table, tables.photo_columns(frame, need_labels)))


def _of_rows(rows: pd.DataFrame) -> PhotoList:
    paths = [_name_of(entry, number) for number, entry in enumerate(rows["path"])]
    splits = {
        x: y for x, y in zip(paths, map(str, rows.get("split", ())), strict=False) if is_split(y)
    }
    return PhotoList(paths, rows["label"].tolist() if "label" in rows else None, split_of=splits)


def _by_category(folder: Path, strict: bool) -> PhotoList:
    entries = entries_of_folder(folder, strict)
    categories = [entry for entry in entries if entry.is_dir()]
    if not categories:
        raise ValueError(
            f"{folder} has no category subfolders. Put each category's photos in a subfolder "
            "named after it, or give a CSV with the columns path and label."
        )
    categories = _within_splits(folder, categories, strict)
    found: dict[object, tuple[str, str]] = {}
    for category in categories:
        if not (photos := photos_under(category, strict, (folder,))):
            raise ValueError(
                f"The category folder {category} has no photos. Add some, or remove the folder."
            )
        # macOS spells accents in file names differently from a keyboard.
        label = unicodedata.normalize("NFC", category.name)
        for identity, path in photos.items():
            earlier, its_label = found.setdefault(identity, (path, label))
            if its_label != label:
                raise ValueError(
                    f"{path} and {earlier} are one photo in two categories, because they are "
                    "linked to the same file. Remove one of them."
                )
    paths, labels = map(list, zip(*found.values(), strict=True))
    homes = dict.fromkeys(x.parent for x in categories if x.parent != folder)
    entries += [entry for home in homes for entry in entries_of_folder(home, strict)]
    if loose := [str(entry) for entry in entries if is_photo(entry)]:
        share = f"{len(loose)} of {len(loose) + len(paths)} photos"
        causes = "".join(
            f"\n  {printable(path)}: it lies beside the category folders. Move it into one."
            for path in loose
        )
        if strict:
            raise ValueError(f"There is no label for {share}:{causes}")
        warnings.warn(f"Skipped {share}:{causes}", SkippedPhotoWarning, stacklevel=3)
    return PhotoList(paths, labels, split_of=_splits_under(folder, paths))


def is_split(name: str) -> bool:
    """Whether a folder or file of this name would hold one split of a data set."""
    return bool(re.fullmatch(_SPLIT, name.lower()))


def _splits_under(root: Path, paths: list[str]) -> dict[str, str]:
    """Find each photo's split, which is a folder so named that has another such beside it."""
    homes = {path: Path(path).relative_to(root).parents for path in paths}
    named = {folder for each in homes.values() for folder in each if is_split(folder.name)}
    counts = Counter(folder.parent for folder in named)
    splits = {folder for folder in named if counts[folder.parent] > 1}
    return {
        path: folder.name for path, each in homes.items() for folder in each if folder in splits
    }


def _within_splits(root: Path, folders: list[Path], strict: bool) -> list[Path]:
    """The category folders, which lie one level further down if these are all splits."""
    splits = [folder for folder in folders if is_split(folder.name)]
    if len(splits) < min(2, len(folders)):  # One category among others may well be "train".
        return folders
    inside = [
        [x for x in entries_of_folder(each, strict, (root,)) if x.is_dir()] for each in splits
    ]
    if splits == folders and all(inside):
        return [folder for each in inside for folder in each]
    if len(splits) == 1:
        return folders
    raise ValueError(
        f"{root} holds the splits {', '.join(x.name for x in splits)}, which are not categories. "
        f"Give one of their folders, such as {splits[-1]}, or list the photos in a table."
    )


def photos_under(folder: Path, strict: bool, above: tuple[Path, ...] = ()) -> dict[object, str]:
    """Find photos recursively, keyed by file identity so that a photo and its link count once."""
    found: dict[object, str] = {}
    for entry in entries_of_folder(folder, strict, above):
        inside = {identity_of(str(entry)): str(entry)} if is_photo(entry) else {}
        if entry.is_dir():
            inside = photos_under(entry, strict, (*above, folder))
        found |= {identity: path for identity, path in inside.items() if identity not in found}
    return found


def entries_of_folder(folder: Path, strict: bool, above: tuple[Path, ...] = ()) -> list[Path]:
    """List a folder, skipping hidden entries, `STRAY_FOLDERS` and links back up the tree."""
    entries, walked = [], [each.resolve() for each in (*above, folder)]
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in STRAY_FOLDERS:
            continue
        if not (os.path.exists(entry) or is_photo(entry)):  # A missing photo is reported later.
            message = f"The link {printable(entry)} leads nowhere. Mend or remove it."
            if strict:
                raise FileNotFoundError(message)
            warnings.warn(message, SkippedPhotoWarning, stacklevel=2)
        elif not (entry.is_dir() and any(x.is_relative_to(entry.resolve()) for x in walked)):
            entries.append(entry)
    return entries


def existing(name: PathName) -> Path:
    if not isinstance(name, str | os.PathLike) or name == "":
        raise ValueError(f"Expected the path of a photo, folder or CSV, not {name!r:.60}.")
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
    return path
