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
from typing import Any

import pandas as pd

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
_LEFT, _TOP = "x(min|[01]|tl|topleft)?|minx|left", "y(min|[01]|tl|topleft)?|miny|top"
_LIKE_A_BOX = f"(b?box|boundingbox).*|{_LEFT}|xmax|xc(ent(er|re))?|cx|region(shape)?attributes"
# Corners come first, since a width beside them is the photo's.
_BOX_HEADINGS = {
    "ltrb": (
        _LEFT,
        _TOP,
        "x(max|2|br|bottomright)|maxx|right",
        "y(max|2|br|bottomright)|maxy|bottom",
    ),
    "ltwh": (_LEFT, _TOP, "w(idth)?", "h(eight)?"),
    "xywh": (
        "xc(ent(er|re))?|c(ent(er|re))?x",
        "yc(ent(er|re))?|c(ent(er|re))?y",
        "w(idth)?",
        "h(eight)?",
    ),
}

Rows = Iterator[tuple[int, list[str]]]  # Each with the number of its first line.


def read_table(table: Path, *, need_labels: bool | None) -> tuple[list[str], list[str] | None]:
    """The photos' paths, resolved against the table's folder, and their labels.

    Labels are required if `need_labels` is true, ignored if false, and optional if None.
    """
    columns = path_and_label_columns(table, header := header_of(table), need_labels)
    if need_labels is not False and hints_at_boxes(header):
        warnings.warn(
            f"{table} seems to have boxes, which are not used, so each photo is used whole. To "
            "use the boxes, give them as the four columns xmin, ymin, xmax and ymax.",
            stacklevel=2,
        )
    labelled = "label" in columns
    found: dict[object, tuple[str, str]] = {}
    for line, row in records(table, columns):
        where = f"{table}, line {line}"
        if labelled and not row["label"]:
            raise ValueError(f"{where} has no label for {row['path']}. Add one, or remove the row.")
        path, label = str(photo_path(table.parent, row["path"])), row.get("label", "")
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


def records(table: Path, columns: dict[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells in these columns, of which one is "path"."""
    header, separator, rows = header_and_rows(table)
    for line, cells in rows:
        if list(map(plain_heading, cells)) == list(map(plain_heading, header)):
            continue  # Tables pasted together.
        where = f"{table}, line {line}"
        if any(_holds_rows(cell, separator, table.parent) for cell in cells):
            raise ValueError(
                f"{where} has a cell that swallows other rows, as happens when a quoted cell is "
                "never closed. Look for a missing quotation mark."
            )
        if len(cells) > len(header):
            raise ValueError(
                f"{where} has {len(cells)} cells under {len(header)} headings: {cells}. "
                "Put quotes around a path or label that contains the separator."
            )
        row = {name: "".join(cells[index : index + 1]) for name, index in columns.items()}
        if not row["path"]:
            raise ValueError(f"{where} has no path. Fill it in, or remove the row.")
        for name, cell in row.items():
            if min(cell, default=" ") < " ":
                raise ValueError(
                    f"{where}: the {name} {cell[:60]!r} holds a line break or control "
                    "character. Look for a missing quotation mark."
                )
        if "label" in row:
            row["label"] = unicodedata.normalize("NFC", row["label"])
        yield line, row


def path_and_label_columns(
    table: object, header: list[str], need_labels: bool | None
) -> dict[str, int]:
    columns = {"path": _column(table, header, "path")}
    if need_labels is not False and _candidates(header, "label"):
        columns["label"] = _column(table, header, "label")
    if need_labels and "label" not in columns:
        raise ValueError(f"{table} has the columns {header} but none called label. Add one.")
    return columns


def frame_columns(
    frame: pd.DataFrame, need_labels: bool | None
) -> tuple[list[Any], list[Any] | None]:
    """A DataFrame's photos and labels, under the headings that a CSV may have."""
    header = ["path"] if frame.shape[1] == 1 else list(map(str, frame.columns))
    if not _candidates(header, "path"):
        raise ValueError(f"The frame has the columns {header} but none called path. Add one.")
    if need_labels is not False and box_columns(header):
        raise ValueError(
            "The frame has columns of boxes, but boxes are not read from a DataFrame. Save it as "
            "a CSV, and pass that file's path."
        )
    columns = path_and_label_columns("The frame", header, need_labels)
    found = {name: frame.iloc[:, index].tolist() for name, index in columns.items()}
    return found["path"], found.get("label")


def box_columns(header: list[str]) -> tuple[str, list[int]] | None:
    """The form of the table's boxes and their four columns, if it has any."""
    names = [
        re.sub("^(b?box|boundingbox)|(?<=.)(px|pixels)$", "", plain_heading(x) or "?")
        for x in header
    ]
    for form, patterns in _BOX_HEADINGS.items():
        indices = [[n for n, x in enumerate(names) if re.fullmatch(each, x)] for each in patterns]
        if all(len(found) == 1 for found in indices):
            return form, [found[0] for found in indices]
    return None


def hints_at_boxes(header: list[str]) -> bool:
    return any(re.fullmatch(_LIKE_A_BOX, plain_heading(heading)) for heading in header)


def header_of(table: Path) -> list[str]:
    return header_and_rows(table)[0]


def has_one_column(table: Path) -> bool:
    """Return whether the table holds only paths. Any further column might hold labels."""
    return len(header_of(table)) == 1


def photo_path(folder: Path, cell: str) -> Path:
    return as_on_disk(folder / os.path.expanduser(cell.replace("\\", "/")))


def _holds_rows(cell: str, separator: str, folder: Path) -> bool:
    """Return whether an unclosed quotation mark has merged later rows into this cell.

    Such rows name photos, which the lines of an ordinary note do not.
    """
    lines = [line for line in cell.split("\n") if separator in line] if "\n" in cell else []
    pieces = [piece.strip(' "') for line in lines for piece in line.split(separator)]
    paths = (photo_path(folder, piece) for piece in pieces if piece)
    return any(
        os.path.isfile(path) or (path.suffix.lower() in SUFFIXES and " " not in path.name)
        for path in paths
    )


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _candidates(header: list[str], role: str) -> list[int]:
    """The columns whose headings suit the role."""
    names = list(map(plain_heading, header))
    exact = [index for index, name in enumerate(names) if name == role]
    found = [index for index, name in enumerate(names) if re.fullmatch(_HEADINGS[role], name)]
    # Beside a file's name, its path is the one to follow.
    return exact or [index for index in found if role in names[index]] or found


def _column(table: object, header: list[str], role: str) -> int:
    first, *others = _candidates(header, role)
    if others:
        raise ValueError(
            f"{table} has two columns called {role}, or the like: {header[first]!r} and "
            f"{header[others[0]]!r}. Name the one that you mean {role!r}, and rename or remove "
            "the other."
        )
    return first


def text_of(file: Path) -> str:
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError(f'{file} is not UTF-8 text. Save it as UTF-8, or "CSV UTF-8".') from None


def header_and_rows(table: Path) -> tuple[list[str], str, Rows]:
    """The header is the first row with the most required names, under whichever separator."""
    text = text_of(table)
    # A title such as "Photos" must not be taken for the header of a table that has a plainer one.
    tests: list[Callable[[list[str]], object]] = [
        lambda cells: _candidates(cells, "path") and _candidates(cells, "label"),
        lambda cells: "path" in map(plain_heading, cells),
        lambda cells: _candidates(cells, "path"),
    ]
    for is_header in tests:
        for separator in SEPARATORS:
            rows = rows_of(table, text, separator)
            for _, cells in rows:
                if is_header(cells):
                    return cells, separator, rows
    raise ValueError(
        f"{table} has no header with a path column; it starts with {text.strip()[:40]!r}. "
        "Start it with the line: path,label"
    )


def rows_of(table: Path, text: str, separator: str) -> Rows:
    """The rows that hold anything, without spaces around cells or empty cells at the end."""
    reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            # A line break is the only sign that a stray quotation mark has swallowed a row.
            cells = [cell if "\n" in cell and separator in cell else cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{table}, line {line} is not valid CSV ({error}).") from None
