"""What the readers of all formats give: a sheet of boxes per photo."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from globox import BoundingBox, BoxFormat
from globox.errors import ParsingError


class Mark(NamedTuple):
    """One box as it was stated.

    Attributes:
        where: Its file, with its line or record.
        box: None if its corners are the wrong way round, or if it is a shape without an area.
    """

    where: str
    box: BoundingBox | None
    difficult: bool = False
    crowd: bool = False


@dataclass
class Sheet:
    """A photo and its boxes.

    Attributes:
        source: The annotation file.
        name: The photo's path as that file states it, if it does.
        size: The width and height that the annotations take the photo to have, if they say.
        relative: Whether the coordinates are fractions of the photo's sides.
        split: The part of the data set that it is in, if that has a name.
        path: The photo, once it has been looked for.
    """

    source: Path
    name: str = ""
    marks: list[Mark] = field(default_factory=list)
    size: tuple[float, float] | None = None
    relative: bool = False
    split: str = ""
    path: Path = field(default_factory=Path)


def marked(
    where: str,
    parse: Callable[[], BoundingBox],
    degrees: object = None,
    difficult: object = None,
    crowd: object = None,
) -> Mark:
    """Parse a box with globox. One that is turned by some `degrees` gets its upright bounds."""
    flags = _flag(where, difficult), _flag(where, crowd)
    try:
        box, angle = parse(), math.radians(float(degrees or 0))  # type: ignore[arg-type]
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        sides = cos * box.width + sin * box.height, sin * box.width + cos * box.height
        label, centred = box.label.strip(), (box.xmid, box.ymid, *sides)
        if not label:
            raise ValueError
        box = BoundingBox.create(label=label, coords=centred, box_format=BoxFormat.XYWH)
    except AssertionError:  # globox asserts the corners' order, which a careless drag can break.
        return Mark(where, None)
    except (ParsingError, ValueError, TypeError, OverflowError):
        raise ValueError(f"{where} has a box that is not a label and four numbers.") from None
    return Mark(where, box, *flags)


def stated_size(where: object, width: object, height: object) -> tuple[float, float] | None:
    """Parse a photo's stated size. Return None if it is zero or blank, which means unknown."""
    try:
        size = float(width or 0), float(height or 0)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        raise ValueError(
            f"{where} gives a photo's size as {width!r} × {height!r}. The width and height must "
            "be numbers."
        ) from None
    return size if all(size) else None


def _flag(where: str, value: object) -> bool:
    if (text := str(value or "").strip().lower()) in ("1", "1.0", "true", "yes"):
        return True
    if text not in ("", "0", "0.0", "false", "no", "unspecified"):
        raise ValueError(f"{where} has {value!r} for difficult or crowd. Write 0 or 1.")
    return False
