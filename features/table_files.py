"""The one reader of table files: CSV, which may be compressed, workbooks and Parquet."""

import csv
import json
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from sharedparts.model.frames import name_of

_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOKS, *_PARQUET)
MISSING = "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"
_SEPARATORS, _MOST_TITLE_ROWS = ",;\t|", 200

# A function that scores how much a row looks like the header that is wanted. Zero is not at all.
Likeness = Callable[[list[str]], int]


def is_table_file(path: Path) -> bool:
    is_compressed = path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip", ".zst")
    return (path.with_suffix("") if is_compressed else path).suffix.lower() in TABLE_SUFFIXES


def read_file(path: Path, likeness: Likeness) -> pd.DataFrame:
    """Read the table under the row that is most like its header.

    Except in Parquet, the cells are text or missing. The index holds each row's number as pandas
    counts it, and its line in the file. `attrs` holds the file and its separator.
    """
    try:
        if path.suffix.lower() in _PARQUET:
            return pd.read_parquet(path)
        read = _read_workbook if path.suffix.lower() in _WORKBOOKS else _read_csv
        cells, separator = read(path, likeness)
    except ImportError as error:
        package = "pyarrow" if path.suffix.lower() in _PARQUET else "the package that it names"
        cause = str(error).splitlines()[0]
        raise ModuleNotFoundError(
            f"pandas cannot read {path}: {cause} Install {package}."
        ) from None
    except UnicodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as UTF-8, or "CSV UTF-8".') from None
    except (ValueError, EOFError, BadZipFile, csv.Error) as error:
        cause = "A quotation mark is never closed" if "EOF inside" in str(error) else str(error)
        raise ValueError(f"Cannot read {path} as a table. {cause.strip(' .')}.") from None
    return _under_header(path, cells, separator)


def text_of(file: Path) -> str:
    try:
        return file.read_text(_encoding_of(file))
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _read_csv(path: Path, likeness: Likeness) -> tuple[pd.DataFrame, str]:
    """Return the cells from the header down, indexed by line, and the separator."""
    options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "header": None}
    read = partial(pd.read_csv, path, encoding=_encoding_of(path), **options)
    lines = read(sep="\x1f", quoting=csv.QUOTE_NONE, names=[0])[0]
    candidates, head = [(0, 0, 0, ",")], lines[:_MOST_TITLE_ROWS].tolist()
    for separator in reversed(_SEPARATORS):
        rows, first = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
        for row in rows:
            score = likeness([*map(_tidy, row)])
            candidates.append((score, 0 if score else len(row), -first, separator))
            first = rows.line_num
    *_, first, separator = max(reversed(candidates), key=lambda each: each[:3])
    # A row with more cells than this has more than its header too, which pandas then reports.
    width = 2 + max((line.count(separator) for line in head), default=0)
    cells = read(sep=separator, skiprows=-first, names=range(width), skipinitialspace=True)
    breaks = np.sum([_count(cells[column], "\n") for column in cells], axis=0)
    cells.index = 1 - first + np.arange(len(cells)) + breaks.cumsum() - breaks
    # Between two stray quotation marks, a cell takes in as many separators as whole rows have.
    per_row = head[-first].rstrip(separator).count(separator) if head else 0
    for line, row in cells[breaks > 0].iterrows():
        if any(0 < per_row * x.count("\n") <= x.count(separator) for x in row):
            raise ValueError(
                f"Its line {line} has a cell that swallows other rows. Look for a missing "
                "quotation mark"
            )
    # R and others write a missing value bare, and quote the same letters if they are a name.
    text = "\n".join(lines)
    cells = cells.mask(cells.isin([x for x in MISSING if x in text and f'"{x}"' not in text]), "")
    return cells[lines.str.strip().to_numpy()[cells.index - 1] != ""], separator


def _read_workbook(path: Path, likeness: Likeness) -> tuple[pd.DataFrame, str]:
    found = []
    for name, sheet in pd.read_excel(
        path, None, header=None, dtype=object, na_filter=False
    ).items():
        cells = sheet.fillna("").map(name_of).set_axis(sheet.index + 1)
        scores = [likeness([*map(_tidy, row)]) for row in cells[:_MOST_TITLE_ROWS].to_numpy()]
        found.append((max(scores, default=0), name, cells[np.argmax(scores or [0]) :]))
    (score, name, cells), *others = sorted(found, key=lambda each: -each[0])
    if others and others[0][0] == score > 0:
        raise ValueError(
            f"Its sheets {name!r} and {others[0][1]!r} have the same columns. Save the one that "
            "you mean as a file of its own"
        )
    return cells, ","


def _under_header(path: Path, cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    cells = cells.apply(lambda column: _each_distinct(column, _tidy))
    header = cells.iloc[0].tolist() if len(cells) else []
    while header and not header[-1]:
        header.pop()
    body = cells[1:].set_axis(pd.MultiIndex.from_arrays([range(len(cells[1:])), cells.index[1:]]))
    is_filled = body != ""
    if (too_long := is_filled.iloc[:, len(header) :].any(axis=1)).any():
        raise ValueError(
            f"{path}, line {too_long.idxmax()[1]} has more cells than the {len(header)} headings "
            f"{header}. Put quotes around a cell that contains the separator."
        )
    # A header is repeated where tables were pasted together.
    body = body.where(is_filled, None).iloc[:, : len(header)]
    body = body[is_filled.any(axis=1) & (body.fillna("") != header).any(axis=1)]
    body = body.set_axis(header, axis=1)
    body.attrs = {"file": str(path), "separator": separator}
    return body


def _count(column: pd.Series, text: str) -> np.ndarray:
    return _each_distinct(column, lambda cell: cell.count(text)).to_numpy(int)


def _each_distinct(column: pd.Series, function: Callable[[str], object]) -> pd.Series:
    codes, distinct = pd.factorize(column)
    return pd.Series(np.array([*map(function, distinct)], object)[codes], column.index, object)


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())
