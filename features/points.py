"""Giving the text of a table file the types that its columns' roles call for."""

from pathlib import Path

import pandas as pd

from sharedparts.features.table_files import MISSING, read_file
from sharedparts.model.frames import Columns, heading_key, name_of, refuse_cells, with_headings

_NUMBER = r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
_THOUSANDS = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
_ROUNDED_NAME = r"\d([.,]\d+)?E\+\d\d"
_TRUTHS = {"true": True, "false": False}


def read_points(path: Path, columns: Columns) -> pd.DataFrame:
    """Read a table of points, as the DataFrame from which it might have been saved."""
    wanted = set(map(heading_key, columns.used))
    frame = read_file(path, lambda row: len(wanted & set(map(heading_key, row))))
    frame, numeric = with_headings(frame, columns.used), []
    if "file" not in frame.attrs:  # Parquet has types of its own.
        return frame
    for name in (name for name in columns.used if list(frame).count(name) == 1):
        if name in columns.marks:
            frame[name] = frame[name].mask(frame[name].isin(MISSING))
        cells = frame[name].dropna()
        distinct = cells.drop_duplicates()
        if distinct.str.lower().isin(_TRUTHS).all():
            frame[name] = cells.str.lower().map(_TRUTHS)
        elif name in (*columns.position, *columns.covariates) or (
            name in columns.marks and distinct.str.fullmatch(f"{_NUMBER}|#[A-Z/0]+[!?]").all()
        ):
            numeric.append(name)
        else:
            fault = (
                "looks like a long number that a spreadsheet has rounded. Export the table again "
                "from the original data, with this column formatted as text"
            )
            refuse_cells(distinct, distinct.str.fullmatch(_ROUNDED_NAME), fault)
            frame[name] = _names(cells, distinct)
    return with_numbers(frame, numeric)


def _names(cells: pd.Series, distinct: pd.Series) -> pd.Series:
    """Convert names to numbers, as pandas does, unless that would alter one, such as 007."""
    numbers = pd.to_numeric(distinct, "coerce")
    is_unaltered = all(x in (name_of(y), str(y)) for x, y in zip(distinct, numbers, strict=True))
    return pd.to_numeric(cells) if is_unaltered and numbers.abs().lt(2**53).all() else cells


def with_numbers(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Parse some columns as numbers, which must all follow one unambiguous decimal convention."""
    columns = [frame[name].dropna().astype(str) for name in names]
    for cells in columns:
        refuse_cells(cells, ~cells.str.fullmatch(_NUMBER), "is not a plain number")
    commas, points = ([x[x.str.contains(sign, regex=False)] for x in columns] for sign in ",.")
    if any(map(len, points)):
        (_, line), example = next(item for cells in points for item in cells.items())
        fault = (
            "has a comma, for thousands or decimals, where other numbers have a point, such as "
            f"{example!r} on line {line}. Write all numbers with decimal points, and without "
            "separators of thousands"
        )
        for cells in commas:
            refuse_cells(cells, cells != "", fault)
    marked = commas if any(map(len, commas)) else points if frame.attrs["separator"] == ";" else []
    if all(cells.str.fullmatch(_THOUSANDS).all() for cells in marked):
        fault = (
            "may have a separator of thousands or of decimals. Save the table with commas "
            "between cells, decimal points, and no separators of thousands"
        )
        for cells in marked:
            refuse_cells(cells, cells != "", fault)
    for cells in columns:
        plain = cells.str.replace(",", ".").str.replace("−", "-")
        frame[cells.name] = plain.astype(int if plain.str.fullmatch(r"-?\d{1,18}").all() else float)
    return frame
