"""Read a CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from sharedparts.features.names import as_on_disk, identity_of
from sharedparts.features.photos import SUFFIXES

# Workbooks are here to be refused with advice, rather than mistaken for photos.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
SEPARATORS = ",;\t|"

# Other names for the two columns, in lower case and without punctuation.
_HEADINGS = {
    "path": r"(image|img|photo|picture|file|full|relative|rel)(file)?(name|path)?s?|fname|paths",
    "label": r"(label|class|category|species|target|breed|tag)(name|s|es)?",
}
_BOX_HEADINGS = (
    r"(b?box|boundingbox).*|x(min|max|[012]|cent(er|re)|topleft)|(min|c|cent(er|re))x|left"
)

Rows = Iterator[tuple[int, list[str]]]  # Each with the number of its first line.


def read_table(table: Path, *, need_labels: bool | None) -> tuple[list[str], list[str] | None]:
    """The photos' paths, resolved against the table's folder, and their labels.

    Labels are required if `need_labels` is true, ignored if false, and optional if None.
    """
    header, separator, rows = _header_and_rows(table)
    columns = {"path": _column(table, header, "path")}
    if need_labels is not False and _candidates(header, "label"):
        columns["label"] = _column(table, header, "label")
    if need_labels and "label" not in columns:
        raise ValueError(f"{table} has the columns {header} but none called label. Add one.")
    labelled, plain = "label" in columns, list(map(_plain, header))
    if {"x", "y"} <= {*plain} or any(re.fullmatch(_BOX_HEADINGS, name) for name in plain):
        warnings.warn(
            f"{table} has columns of boxes, which are not used: each whole photo is. Crop the "
            "photos to their boxes first.",
            stacklevel=2,
        )

    found: dict[object, tuple[str, str]] = {}
    for line, cells in rows:
        if list(map(_plain, cells)) == plain:  # Tables pasted together.
            continue
        where = f"{table}, line {line}"
        if any(_holds_rows(cell, separator, table.parent) for cell in cells):
            raise ValueError(
                f"{where} has a cell that swallows other rows. Look for a missing quotation mark."
            )
        if len(cells) > len(header):
            raise ValueError(
                f"{where} has {len(cells)} cells under {len(header)} headings: {cells}. "
                "Put quotes around a path or label that contains the separator."
            )
        row = {name: cells[place] for name, place in columns.items() if place < len(cells)}
        if not row.get("path"):
            raise ValueError(f"{where} has no path. Fill it in, or remove the row.")
        if labelled and not row.get("label"):
            raise ValueError(f"{where} has no label for {row['path']}. Add one, or remove the row.")
        for name in ("path", "label") if labelled else ("path",):
            if min(row[name]) < " ":
                raise ValueError(
                    f"{where}: the {name} {row[name][:60]!r} holds a line break or control "
                    "character. Look for a missing quotation mark."
                )
        path = str(_photo_path(table.parent, row["path"]))
        label = unicodedata.normalize("NFC", row["label"]) if labelled else ""
        if (earlier := found.setdefault(identity_of(path), (path, label))[1]) != label:
            raise ValueError(
                f"{where} labels {row['path']} as {label!r}, but an earlier line says "
                f"{earlier!r}. Keep one of them."
            )

    if not (label_of := dict(found.values())):
        raise ValueError(f"{table} lists no photos under its header.")
    if not any(map(os.path.exists, label_of)):
        raise FileNotFoundError(
            f"None of the photos in {table} exists; the first is {next(iter(label_of))}. "
            "Paths are relative to the CSV's own folder."
        )
    return list(label_of), list(label_of.values()) if labelled else None


def has_one_column(table: Path) -> bool:
    """With more, a column of labels under an unknown name must not be passed over."""
    return len(_header_and_rows(table)[0]) == 1


def _photo_path(folder: Path, cell: str) -> Path:
    return as_on_disk(folder / os.path.expanduser(cell.replace("\\", "/")))


def _holds_rows(cell: str, separator: str, folder: Path) -> bool:
    """A stray quotation mark swallows rows. Unlike the lines of a note, those name photos."""
    lines = [line for line in cell.split("\n") if separator in line] if "\n" in cell else []
    pieces = [piece.strip(' "') for line in lines for piece in line.split(separator)]
    paths = (_photo_path(folder, piece) for piece in pieces if piece)
    return any(
        os.path.isfile(path) or (path.suffix.lower() in SUFFIXES and " " not in path.name)
        for path in paths
    )


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _candidates(header: list[str], role: str) -> list[int]:
    """The columns whose headings suit the role."""
    names = list(map(_plain, header))
    exact = [place for place, name in enumerate(names) if name == role]
    found = [place for place, name in enumerate(names) if re.fullmatch(_HEADINGS[role], name)]
    # Beside a file's name, its path is the one to follow.
    return exact or [place for place in found if role in names[place]] or found


def _column(table: Path, header: list[str], role: str) -> int:
    first, *others = _candidates(header, role)
    if others:
        raise ValueError(
            f"{table} has two columns called {role}, or the like: {header[first]!r} and "
            f"{header[others[0]]!r}. Call the right one {role}, and no other."
        )
    return first


def _header_and_rows(table: Path) -> tuple[list[str], str, Rows]:
    """The header is the first row with the most required names, under whichever separator."""
    content = table.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError(f'{table} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    # A title such as "Photos" must not be taken for the header of a table that has a plainer one.
    tests: list[Callable[[list[str]], object]] = [
        lambda cells: _candidates(cells, "path") and _candidates(cells, "label"),
        lambda cells: "path" in map(_plain, cells),
        lambda cells: _candidates(cells, "path"),
    ]
    for is_header in tests:
        for separator in SEPARATORS:
            rows = _rows(table, text, separator)
            for _, cells in rows:
                if is_header(cells):
                    return cells, separator, rows
    raise ValueError(
        f"{table} has no header with a path column; it starts with {text.strip()[:40]!r}. "
        "Start it with the line: path,label"
    )


def _rows(table: Path, text: str, separator: str) -> Rows:
    """The rows that hold anything, without spaces around cells or empty cells at the end."""
    reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{table}, line {line} is not valid CSV ({error}).") from None
