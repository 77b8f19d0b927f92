"""What the readers of all formats give: a sheet of boxes for each photo."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from globox import BoundingBox
from globox.errors import ParsingError

from sharedparts.features.photos import SUFFIXES
from sharedparts.features.tables import photo_path


class Mark(NamedTuple):
    """One box as it was stated. `box` is None if its corners are the wrong way round."""

    box: BoundingBox | None
    difficult: bool = False
    crowd: bool = False


@dataclass
class Sheet:
    """A photo and its boxes.

    Attributes:
        size: The width and height that the annotations take the photo to have, if they say.
        relative: Whether the coordinates are shares of the photo's sides.
    """

    path: Path
    marks: list[Mark] = field(default_factory=list)
    size: tuple[float, float] | None = None
    relative: bool = False


def parsed(where: object, parse: Callable[[], BoundingBox]) -> BoundingBox | None:
    """globox asserts the order of the corners, which one careless drag of a mouse can break."""
    try:
        return parse()
    except AssertionError:
        return None
    except (ParsingError, ValueError, TypeError):
        raise ValueError(f"{where} has a box that is not a label and four numbers.") from None


def located(names: Iterable[str], folders: Iterable[Path]) -> Path:
    """The first of the names that is in one of the folders, as it is or else without its own."""
    names = [name for name in names if name]
    names += [os.path.basename(name.replace("\\", "/")) for name in names]
    paths = [photo_path(folder, name) for name in names for folder in folders]
    return next(filter(os.path.isfile, paths), paths[0])


def with_any_suffix(stem: str) -> list[str]:
    suffixes = [".jpg", *sorted(SUFFIXES)]
    return [stem + suffix for suffix in (*suffixes, *map(str.upper, suffixes))]


def visible(folder: Path, suffix: str) -> list[Path]:
    """The folder's own files of one kind, without those that macOS hides beside them."""
    found = (x for x in folder.iterdir() if x.suffix.lower() == suffix) if folder.is_dir() else ()
    return sorted(path for path in found if not path.name.startswith("."))
