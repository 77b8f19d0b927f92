"""Read a CSV that has one row per point, as spreadsheets save it."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sharedparts.features.tables import SEPARATORS, rows_of, text_of
from sharedparts.model.frames import Columns

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}
_NUMBER = r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
_THOUSANDS = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
_ROUNDED_NAME = r"\d([.,]\d+)?E\+\d\d"


def read_points(table: Path, columns: Columns) -> pd.DataFrame:
    """Read the table, indexed by line number. Cells stay text unless they must hold numbers."""
    frame, separator = _cells(table, [*columns.group, *columns.position])
    for name in dict.fromkeys(
        x for x in (*columns.group, columns.word, columns.label) if x in frame
    ):
        cells = frame[name].map(lambda cell: unicodedata.normalize("NFC", cell))
        rounded = cells.str.fullmatch(_ROUNDED_NAME)
        _refuse(
            table,
            cells,
            rounded,
            "looks like a long number that a spreadsheet has rounded. Export the table again "
            "from the original data, with this column formatted as text",
        )
        frame[name] = _names(cells)
    numeric = [name for name in (*columns.position, *columns.covariates) if name in frame]
    for name in (name for name in columns.marks if name in frame):
        frame[name] = frame[name].mask(frame[name].isin(_MISSING))
        # One "#DIV/0!" must not turn a column of numbers into levels.
        if not frame[name].dropna().str.fullmatch(_NUMBER).mean() < 0.5:
            numeric.append(name)
    numeric = list(dict.fromkeys(numeric))
    for numbers in as_numbers(table, [frame[name].dropna() for name in numeric], separator):
        frame[numbers.name] = numbers
    return frame


def _cells(table: Path, required: Sequence[Any]) -> tuple[pd.DataFrame, str]:
    """Split the file into cells. The header is the first row with the required columns, under any
    separator.
    """
    text, wanted = text_of(table), {unicodedata.normalize("NFC", str(x)) for x in required}
    for separator in SEPARATORS:
        rows = rows_of(table, text, separator)
        headers = ([unicodedata.normalize("NFC", cell) for cell in cells] for _, cells in rows)
        if header := next((cells for cells in headers if wanted <= {*cells}), None):
            break
    else:
        raise ValueError(
            f"{table} has no header with the columns {list(required)}. It starts with "
            f"{text.strip()[:80]!r}. Check that the header spells these names exactly."
        )
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{table} has two columns called {repeated[0]!r}. Rename one.")
    # Drop repeated headers, which appear when tables are pasted together.
    kept = {line: cells for line, cells in rows if cells != header}
    for line, cells in kept.items():
        if any("\n" in cell and cell.count(separator) >= len(header) // 2 for cell in cells):
            raise ValueError(
                f"{table}, line {line} has a cell that swallows other rows, as happens when a "
                "quoted cell is never closed. Look for a missing quotation mark."
            )
        if len(cells) > len(header):
            raise ValueError(
                f"{table}, line {line} has {len(cells)} cells under {len(header)} headings: "
                f"{cells}. Put quotes around a cell that contains the separator."
            )
        cells += [""] * (len(header) - len(cells))
    if not kept:
        raise ValueError(f"{table} lists no points under its header.")
    return pd.DataFrame(list(kept.values()), list(kept), header, object), separator


def _names(cells: pd.Series) -> pd.Series:
    """Convert names to integers, as pandas does, unless that would alter one, such as 007."""
    is_whole = cells.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
    return cells.astype(np.int64) if is_whole else cells.mask(cells == "")


def as_numbers(table: Path, columns: list[pd.Series], separator: str) -> list[pd.Series]:
    """Parse cells as numbers, which must all follow one unambiguous decimal convention."""
    for cells in columns:
        _refuse(table, cells, ~cells.str.fullmatch(_NUMBER), "is not a plain number")
    commas, points = ([x[x.str.contains(sign, regex=False)] for x in columns] for sign in ",.")
    if any(map(len, points)):
        line, example = next(item for cells in points for item in cells.items())
        fault = (
            "has a comma, for thousands or decimals, where other numbers have a point, such as "
            f"{example!r} on line {line}. Write all numbers with decimal points, and without "
            "separators of thousands"
        )
        for cells in commas:
            _refuse(table, cells, cells != "", fault)
    marked = commas if any(map(len, commas)) else points if separator == ";" else []
    if all(cells.str.fullmatch(_THOUSANDS).all() for cells in marked):
        for cells in marked:
            fault = (
                "may have a separator of thousands or of decimals. Save the table with commas "
                "between cells, decimal points, and no separators of thousands"
            )
            _refuse(table, cells, cells != "", fault)
    return [pd.to_numeric(x.str.replace(",", ".").str.replace("−", "-")) for x in columns]


def _refuse(table: Path, cells: pd.Series, faulty: pd.Series, fault: str) -> None:
    for line, cell in cells[faulty.astype(bool)].head(1).items():
        raise ValueError(
            f"{table}, line {line}: {cell[:60]!r} in the column {cells.name!r} {fault}."
        )
