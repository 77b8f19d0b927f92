"""File names: showing them safely, and telling when two lead to one file."""

import os
import unicodedata
from pathlib import Path

_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(name: object) -> str:
    """The name, with escapes for control characters and for a file name's undecodable bytes."""

    def is_control(character: str) -> bool:
        reorders = unicodedata.bidirectional(character) in _REORDERING
        return reorders or unicodedata.category(character) in ("Cc", "Cs")

    if (text := str(name)).isprintable():
        return text
    return "".join(ascii(each)[1:-1] if is_control(each) else each for each in text)


def identity_of(path: str) -> object:
    """Return a key that is equal for all paths to one file, whatever their links or case."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def as_on_disk(path: Path) -> Path:
    """Return the path as it is spelled on disk.

    An accented letter can be one character or two, and macOS and keyboards choose differently.
    """
    if os.path.exists(path) or path.parent == path:
        return path
    parent = as_on_disk(path.parent)
    spellings = (parent / unicodedata.normalize(form, path.name) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, spellings), parent / path.name)
