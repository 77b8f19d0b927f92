"""Finding the photos that annotation files describe.

One folder is chosen for all the photos of a file, or of a folder of files. So a photo that is
missing is reported as such, and a namesake from another split never takes its place.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sharedparts.features.annotations.sheets import Sheet
from sharedparts.features.listing import is_split
from sharedparts.features.photos import SUFFIXES, UNREAD_SUFFIXES
from sharedparts.features.tables import photo_path

OF_PHOTOS, OF_ANNOTATIONS = ("images", "jpegimages"), ("labels", "annotations")
_USUAL = "images", "JPEGImages", "data"


def mirrored(folder: Path, old: Sequence[str], new: Sequence[str]) -> Path | None:
    """The parallel folder, such as `labels/train` for `images/train`. It need not exist."""
    for above in (folder, *folder.parents):
        if above.name.lower() in old and above.parent.is_dir():
            beside = [x for x in sorted(above.parent.iterdir()) if x.name.lower() in new]
            if other := next(filter(Path.is_dir, beside), None):
                return other / folder.relative_to(above)
    return None


def stem_of(file: Path) -> str:
    return unicodedata.normalize("NFC", file.stem)


def locate_namesakes(sheets: list[Sheet], root: Path, images: Path | None) -> None:
    """Find the photos of a folder of files that are each named like their photo."""
    home = sheets[0].source.parent
    if images:
        inside = home.relative_to(root).parts if home.is_relative_to(root) else ()
        inside = tuple(name for name in inside if name.lower() not in OF_ANNOTATIONS)
        folders = [images.joinpath(*inside[depth:]) for depth in range(len(inside) + 1)]
        folders = [next(filter(Path.is_dir, folders), images)]
    elif (parallel := mirrored(home, OF_ANNOTATIONS, OF_PHOTOS)) and parallel.is_dir():
        folders = [parallel, home]
    else:
        folders = [home, *(above / name for above in (home, home.parent) for name in _USUAL)]
        folders += [home.parent] * bool(re.match("label|ann|xml", home.name.lower()))

    def found_in(folder: Path) -> list[Path]:
        by_stem = defaultdict(list)
        for photo in sorted(folder.iterdir()):
            if photo.suffix.lower() in SUFFIXES | UNREAD_SUFFIXES:
                by_stem[stem_of(photo)].append(photo)
        return [_namesake(x, folder, by_stem[stem_of(x.source)]) for x in sheets]

    _choose_paths(sheets, map(found_in, filter(Path.is_dir, folders)))


def locate_listed(sheets: list[Sheet], images: Path | None) -> None:
    """Find the photos that one file lists for one split."""
    file, home = sheets[0].source, sheets[0].source.parent
    words = file.stem.split("_")  # As in instances_my_set or train_labels.
    splits = [sheets[0].split, "_".join(words[1:]), words[-1], file.stem, *filter(is_split, words)]
    splits = [*dict.fromkeys(filter(None, splits + [home.name] * bool(images)))]
    inner = [*(f"images/{x}" for x in splits), *splits, *_USUAL]
    folders = [home, *(home / x for x in inner), *(home.parent / x for x in inner), home.parent]
    folders = [*(images / x for x in splits), images] if images else folders
    names = [sheet.name.lstrip("/") if images else sheet.name for sheet in sheets]
    _choose_paths(
        sheets, (x for folder in filter(Path.is_dir, folders) for x in readings(names, folder))
    )


def readings(names: list[str], folder: Path) -> Iterator[list[Path]]:
    """Yield the paths as stated, and then with one more leading folder removed each time.

    The leading folders may be those of the computer on which the annotations were made.
    """
    pieces = [re.split(r"[\\/]", name) for name in names]
    for depth in range(max(map(len, pieces), default=0)):
        shortened = ["/".join(each[depth:] or each[-1:]) for each in pieces]
        if len({*shortened}) < len({*map(tuple, pieces)}):
            return
        yield (paths := [photo_path(folder, name) for name in shortened])
        if all("/" in name for name in shortened) and all(x.parent.is_dir() for x in paths):
            return


def _namesake(sheet: Sheet, folder: Path, candidates: list[Path]) -> Path:
    """Choose a sheet's photo, preferring the one that is named like its annotation file.

    Photos are often renamed together with their files, which leaves the stated name out of date.
    """
    stated = photo_path(folder, re.split(r"[\\/]", sheet.name)[-1] or f"{sheet.source.stem}.jpg")
    if len(candidates) > 1 and not (sheet.name and stated in candidates):
        choices = " or ".join(map(str, candidates))
        raise ValueError(f"{sheet.source} could describe {choices}. Remove or rename one photo.")
    if len(candidates) == 1 or not sheet.name:
        return next(iter(candidates), stated)
    as_written = (photo_path(home, sheet.name) for home in (folder, sheet.source.parent))
    missing = folder / (sheet.source.stem + stated.suffix)
    return next(filter(os.path.isfile, (stated, *as_written)), missing)


def _choose_paths(sheets: list[Sheet], options: Iterable[list[Path]]) -> None:
    """Take the first option that finds most of the photos, or else the one that finds the most."""
    best: tuple[int, list[Path]] = (-1, [])
    for paths in options:
        best = max(best, (sum(map(os.path.isfile, paths)), paths), key=lambda pair: pair[0])
        if 2 * best[0] > len(sheets):
            break
    for sheet, path in zip(sheets, best[1], strict=True):
        sheet.path = Path(os.path.normpath(path))
