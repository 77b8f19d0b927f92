"""Read a CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

# Workbooks are here to be refused with advice, rather than mistaken for photos.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
SEPARATORS = ",;\t|"

Rows = Iterator[tuple[int, list[str]]]  # Each with its line number.


def read_table(table: Path, *, need_labels: bool | None) -> tuple[list[str], list[str] | None]:
    """The photos' paths, resolved against the table's folder, and their labels.

    Labels are required if `need_labels` is true, ignored if false, and optional if None.
    """
    header, rows = _header_and_rows(table)
    if need_labels and "label" not in header:
        raise ValueError(f"{table} has the columns {header} but none called label. Add one.")
    labelled = "label" in header and need_labels is not False
    for name in ("path", "label"):
        if header.count(name) > 1:
            raise ValueError(f"{table} has two columns called {name}. Rename one.")

    label_of: dict[str, str] = {}
    for line, cells in rows:
        if [cell.lower() for cell in cells] == header:  # Tables pasted together.
            continue
        where = f"{table}, line {line}"
        if len(cells) > len(header):
            raise ValueError(
                f"{where} has {len(cells)} cells under {len(header)} headings: {cells}. "
                "Put quotes around a path or label that contains the separator."
            )
        row = dict(zip(header, cells, strict=False))
        if not row.get("path"):
            raise ValueError(f"{where} has no path. Fill it in, or remove the row.")
        if labelled and not row.get("label"):
            raise ValueError(f"{where} has no label for {row['path']}. Add one, or remove the row.")
        for name in ("path", "label") if labelled else ("path",):
            if min(row[name]) < " ":  # An unclosed quote swallows the rows after it.
                raise ValueError(
                    f"{where}: the {name} {row[name][:60]!r} holds a line break or control "
                    "character. Look for a missing quotation mark."
                )
        path = str(table.parent / os.path.expanduser(row["path"].replace("\\", "/")))
        label = unicodedata.normalize("NFC", row["label"]) if labelled else ""
        if label_of.setdefault(path, label) != label:
            raise ValueError(
                f"{where} labels {row['path']} as {label!r}, but an earlier line says "
                f"{label_of[path]!r}. Keep one of them."
            )

    if not label_of:
        raise ValueError(f"{table} lists no photos under its header.")
    if not any(map(os.path.exists, label_of)):
        raise FileNotFoundError(
            f"None of the photos in {table} exists; the first is {next(iter(label_of))}. "
            "Paths are relative to the CSV's own folder."
        )
    return list(label_of), list(label_of.values()) if labelled else None


def _header_and_rows(table: Path) -> tuple[list[str], Rows]:
    """The header is the first row with the most required names, under whichever separator."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{table} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    for required in ({"path", "label"}, {"path"}):
        for separator in SEPARATORS:
            rows = _rows(table, text, separator)
            for _, cells in rows:
                if required <= set(header := [cell.lower() for cell in cells]):
                    return header, rows
    raise ValueError(
        f"{table} has no header with a path column; it starts with {text.strip()[:40]!r}. "
        "Start it with the line: path,label"
    )


def _rows(table: Path, text: str, separator: str) -> Rows:
    """The rows that hold anything, without spaces around cells or empty cells at the end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{table}, line {reader.line_num} is not valid CSV ({error}).") from None
