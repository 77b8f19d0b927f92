"""Find photos and their labels in folders and CSV files."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sharedparts.features.photos import SkippedPhotoWarning, is_photo
from sharedparts.features.tables import TABLE_SUFFIXES, read_table

PathName = str | os.PathLike[str]

# Folders that archivers, file servers and Python leave behind, besides the hidden ones.
STRAY_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN"}


@dataclass(frozen=True)
class PhotoList:
    """The paths of photos, and a label for each if they have labels."""

    paths: list[str]
    labels: list[str] | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self.paths):
            raise ValueError(f"There are {len(self.paths)} paths but {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.paths)


PhotoData = PathName | Iterable[PathName] | PhotoList


def labelled_photos(data: PathName, *, strict: bool = False) -> PhotoList:
    """The photos of a folder with one subfolder a category, or of a CSV of paths and labels.

    Photos that lie beside the category folders are left out with a warning, or refused if `strict`.
    """
    source = _existing(data)
    if source.is_dir():
        return _by_category(source, strict)
    if is_photo(source):
        raise ValueError(
            f"{source} is one photo with no label. Give a folder with one subfolder a category, "
            "or a CSV of paths and labels."
        )
    return PhotoList(*read_table(source, need_labels=True))


def find_photos(paths: PathName | Iterable[PathName]) -> PhotoList:
    """The photos in some files, folders and CSVs, without labels.

    The order given is kept. Each folder is searched recursively, in order of name.
    """
    found: list[str] = []
    for source in map(_existing, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if source.is_dir():
            if not (inside := list(_photos_under(source))):
                raise ValueError(f"There are no photos in {source} or its subfolders.")
            found += inside
        elif source.suffix.lower() in TABLE_SUFFIXES:
            found += read_table(source, need_labels=False)[0]
        else:
            found.append(str(source))
    if not found:
        raise ValueError("No photos were given.")
    return PhotoList(found)


def photo_list(data: PhotoData, *, strict: bool = False) -> PhotoList:
    """Photos from anything that names some, with labels wherever the data has them."""
    if isinstance(data, PhotoList):
        return PhotoList([os.fspath(path) for path in data.paths], data.labels)
    if isinstance(data, str | os.PathLike):
        source = _existing(data)
        if source.is_dir():
            if any(entry.is_dir() for entry in _entries(source)):
                return _by_category(source, strict)
        elif source.suffix.lower() in TABLE_SUFFIXES:
            return PhotoList(*read_table(source, need_labels=None))
    return find_photos(data)


def _by_category(folder: Path, strict: bool) -> PhotoList:
    entries = _entries(folder)
    categories = [entry for entry in entries if entry.is_dir()]
    if not categories:
        raise ValueError(
            f"{folder} has no category subfolders. Put each category's photos in a subfolder "
            "named after it, or give a CSV with the columns path and label."
        )
    paths, labels = [], []
    for category in categories:
        if not (photos := list(_photos_under(category))):
            raise ValueError(
                f"The category folder {category} has no photos. Add some, or remove the folder."
            )
        paths += photos
        # macOS spells accents in file names differently from a keyboard.
        labels += [unicodedata.normalize("NFC", category.name)] * len(photos)
    if loose := [str(entry) for entry in entries if is_photo(entry)]:
        share = f"{len(loose)} of {len(loose) + len(paths)} photos"
        causes = "".join(
            f"\n  {path}: it lies beside the category folders. Move it into one." for path in loose
        )
        if strict:
            raise ValueError(f"There is no label for {share}:{causes}")
        warnings.warn(f"Skipped {share}:{causes}", SkippedPhotoWarning, stacklevel=3)
    return PhotoList(paths, labels)


def _photos_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    if folder.resolve() in ancestors:  # A link back up the tree.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _photos_under(entry, (*ancestors, folder.resolve()))
        elif is_photo(entry):
            yield str(entry)


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name not in STRAY_FOLDERS
    )


def _existing(name: PathName) -> Path:
    if not isinstance(name, str | os.PathLike) or name == "":
        raise ValueError(f"Expected the path of a photo, folder or CSV, not {name!r:.60}.")
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
    return path
