"""Find photos and their labels in folders and CSV files."""

import os
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sharedparts.features.names import identity_of, printable
from sharedparts.features.photos import SkippedPhotoWarning, is_photo
from sharedparts.features.tables import TABLE_SUFFIXES, has_one_column, read_table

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


def training_photos(data: PathName | Iterable[PathName], *, strict: bool = False) -> PhotoList:
    """As `labelled_photos`, but a list, a flat folder or a CSV of paths alone needs no labels."""
    if not isinstance(data, str | os.PathLike):
        return find_photos(data, strict=strict)
    source = _existing(data)
    is_bare = source.is_dir() or (not is_photo(source) and has_one_column(source))
    return (photo_list if is_bare else labelled_photos)(source, strict=strict)


def find_photos(paths: PathName | Iterable[PathName], *, strict: bool = False) -> PhotoList:
    """The photos in some files, folders and CSVs, without labels.

    The order given is kept. Each folder is searched recursively, in order of name.
    """
    found: list[str] = []
    for source in map(_existing, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if source.is_dir():
            if not (inside := list(_photos_under(source, strict).values())):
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
            with warnings.catch_warnings(action="ignore"):  # They come when it is listed.
                has_folders = any(entry.is_dir() for entry in _entries(source, strict))
            if has_folders:
                return _by_category(source, strict)
        elif source.suffix.lower() in TABLE_SUFFIXES:
            return PhotoList(*read_table(source, need_labels=None))
    return find_photos(data, strict=strict)


def _by_category(folder: Path, strict: bool) -> PhotoList:
    entries = _entries(folder, strict)
    categories = [entry for entry in entries if entry.is_dir()]
    if not categories:
        raise ValueError(
            f"{folder} has no category subfolders. Put each category's photos in a subfolder "
            "named after it, or give a CSV with the columns path and label."
        )
    found: dict[object, tuple[str, str]] = {}
    for category in categories:
        if not (photos := _photos_under(category, strict, (folder,))):
            raise ValueError(
                f"The category folder {category} has no photos. Add some, or remove the folder."
            )
        # macOS spells accents in file names differently from a keyboard.
        label = unicodedata.normalize("NFC", category.name)
        for identity, path in photos.items():
            earlier, its_label = found.setdefault(identity, (path, label))
            if its_label != label:
                raise ValueError(
                    f"{path} and {earlier} are one photo in two categories. Remove the link."
                )
    paths, labels = map(list, zip(*found.values(), strict=True))
    if loose := [str(entry) for entry in entries if is_photo(entry)]:
        share = f"{len(loose)} of {len(loose) + len(paths)} photos"
        causes = "".join(
            f"\n  {printable(path)}: it lies beside the category folders. Move it into one."
            for path in loose
        )
        if strict:
            raise ValueError(f"There is no label for {share}:{causes}")
        warnings.warn(f"Skipped {share}:{causes}", SkippedPhotoWarning, stacklevel=3)
    return PhotoList(paths, labels)


def _photos_under(folder: Path, strict: bool, above: tuple[Path, ...] = ()) -> dict[object, str]:
    """By their identities, so that a photo and a link to it count once."""
    found: dict[object, str] = {}
    for entry in _entries(folder, strict, above):
        inside = {identity_of(str(entry)): str(entry)} if is_photo(entry) else {}
        if entry.is_dir():
            inside = _photos_under(entry, strict, (*above, folder))
        found |= {identity: path for identity, path in inside.items() if identity not in found}
    return found


def _entries(folder: Path, strict: bool, above: tuple[Path, ...] = ()) -> list[Path]:
    """Without strays, and without links back up the tree, which would bring in everything."""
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


def _existing(name: PathName) -> Path:
    if not isinstance(name, str | os.PathLike) or name == "":
        raise ValueError(f"Expected the path of a photo, folder or CSV, not {name!r:.60}.")
    path = Path(name).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}. Check the path.")
    return path
