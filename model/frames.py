"""Reading a tidy DataFrame, with one row per point, into the arrays of a corpus."""

from __future__ import annotations

import csv
import datetime
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.validation import plain

if TYPE_CHECKING:
    import pandas as pd

ColumnNames = Hashable | Sequence[Hashable]

_BETWEEN_KEYS = "|"
_TOTAL = r"(?i)\b((sub)?totals?|totale|sum|summe|gesamt|average|mean)\b"
# A text mark with more levels than this, of which most are numbers, is a damaged column of numbers.
_MOST_NUMERIC_LEVELS = 20


class Columns(NamedTuple):
    """The names of the columns that a corpus is read from, as given to `Corpus.from_frame`."""

    image: Any = "image"
    word: Any = "word"
    position: tuple[Any, ...] = ("x", "y")
    label: Any = None
    covariates: tuple[Any, ...] = ()
    marks: tuple[Any, ...] = ()

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Columns:
        """Build from keywords that each name one or more columns.

        None selects the default, except that `word=None` means that the points have no types.
        """
        if unknown := [key for key in stated if key not in cls._fields]:
            raise ValueError(
                f"{unknown[0]!r} is not a role that a column can have. Choose from "
                f"{', '.join(cls._fields)}."
            )
        found: dict[str, Any] = {"word": None} if stated.get("word", "") is None else {}
        for key, value in ((key, x) for key, x in stated.items() if x is not None):
            names = tuple(map(plain, [value] if np.ndim(value) == 0 else value))
            takes_many = isinstance(cls._field_defaults[key], tuple)
            takes_many |= key == "image" and len(names) > 1
            if len(set(names)) < len(names) or (not names and key == "position"):
                raise ValueError(f"{key} must name distinct columns, not {list(names)}.")
            if not takes_many and len(names) != 1:
                raise ValueError(f"{key} must name one column, not {list(names)}.")
            found[key] = names if takes_many else names[0]
        return cls(**found)

    @property
    def group(self) -> tuple[Any, ...]:
        """The columns that together name a group."""
        return self.image if isinstance(self.image, tuple) else (self.image,)

    @property
    def used(self) -> list[Any]:
        single = [x for x in (*self.group, self.word, self.label) if x is not None]
        return [*dict.fromkeys([*single, *self.position, *self.covariates, *self.marks])]


def as_pandas(data: Any) -> Any:
    """Convert a dict of columns, or another library's frame. Return anything else unchanged."""
    import narwhals
    import pandas as pd

    if isinstance(data, Mapping):
        return pd.DataFrame(data)
    frame = (
        None if isinstance(data, pd.DataFrame) else narwhals.from_native(data, pass_through=True)
    )
    if not isinstance(frame, narwhals.DataFrame | narwhals.LazyFrame):
        return data

    def converted(column: Any) -> Any:
        if narwhals.is_ordered_categorical(column):
            return pd.Categorical(column.to_list(), column.cat.get_categories().to_list(), True)
        return column.to_numpy() if column.dtype.is_numeric() else column.to_list()

    return pd.DataFrame({x.name: converted(x) for x in frame.lazy().collect().iter_columns()})


def heading_key(heading: Any) -> str:
    """Return what is compared of a column's heading, which leaves out its case and its spaces."""
    return unicodedata.normalize("NFC", str(heading)).strip().casefold()


def with_headings(frame: pd.DataFrame, wanted: Sequence[Any]) -> pd.DataFrame:
    """Give each column that is wanted its exact heading, if it is spelled a little differently."""
    absent = {heading_key(name): name for name in wanted if name not in list(frame.columns)}
    return frame.rename(columns=lambda x: x if x in wanted else absent.get(heading_key(x), x))


def tidied(frame: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """Return the columns that are used, checked, with text in the form that a file gives it."""
    frame = with_headings(frame, columns.used)
    _check_header(frame, columns)
    frame = frame[columns.used].apply(_tidied_column)
    for name in (x for x in (*columns.group, columns.word, columns.label) if x is not None):
        refuse_cells(frame[name], frame[name].isna())
    return frame


def _tidied_column(column: pd.Series) -> pd.Series:
    if (
        isinstance(column.dtype, np.dtype) and not column.dtype.isnative
    ):  # A FITS file is big-endian.
        return column.astype(column.dtype.newbyteorder("="))
    texts = [x for x in column.unique() if isinstance(x, str)] if column.dtype.kind in "OU" else []
    tidy = {text: unicodedata.normalize("NFC", text.strip()) or None for text in texts}
    return column if [*tidy] == [*tidy.values()] else column.map(lambda x: tidy.get(x, x))


def place_of(rows: pd.DataFrame | pd.Series, number: int) -> str:
    """Say where a row is, for a message. A table that was read from a file knows its lines."""
    if "file" in rows.attrs:
        return f"{rows.attrs['file']}, line {rows.index[number][1]}"
    return f"The frame's row {rows.index[number]}"


def refuse_cells(column: pd.Series, is_faulty: Any, fault: str = "") -> None:
    """Raise an error that names the first faulty cell, if any. By default it is a missing one."""
    if not np.any(is_faulty):
        return
    row = int(np.argmax(is_faulty))
    where, name = place_of(column, row), column.name
    if fault:
        raise ValueError(
            f"{where}: {plain(column.iloc[row])!r:.60} in the column {name!r} {fault}."
        )
    advice = " If a cell such as NA is a name, put it in quotes." * ("file" in column.attrs)
    raise ValueError(f"{where}: its {name!r} is missing. Fill it in, or remove the row.{advice}")


def read_frame(
    frame: pd.DataFrame, columns: Columns, num_words: int | None
) -> tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `Corpus.from_arrays`, the names of the types, and the marks."""
    frame = tidied(frame, columns)
    groups, names = groups_in(frame, columns)
    order, ends = np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]
    words, word_names = _types_in(frame, columns.word, num_words)
    positions = np.column_stack([numbers_in(frame, x) for x in columns.position])
    _check_totals(frame, positions, groups, names)
    arrays: dict[str, Any] = {
        "words": np.split(words[order], ends),
        "positions": np.split(positions[order], ends),
        "num_words": len(word_names) or num_words,
        "names": names,
    }
    if columns.label is not None:
        arrays["labels"] = one_per_group(frame[columns.label].to_numpy(), groups, names, "labels")
        arrays["categories"] = ordered_levels(frame[columns.label])
    arrays["covariates"] = {
        str(x): one_per_group(numbers_in(frame, x), groups, names, f"values of the covariate {x!r}")
        for x in columns.covariates
    }
    return arrays, word_names, {str(x): frame[x].iloc[order] for x in columns.marks}


def ordered_levels(labels: Any) -> list[Any] | None:
    """Return the levels that occur in an ordered Categorical, or None for any other labels."""
    if not getattr(getattr(labels, "dtype", None), "ordered", False):
        return None
    present = set(labels)
    return [level for level in labels.dtype.categories if level in present]


def _check_totals(
    frame: pd.DataFrame, positions: NDArray[Any], groups: NDArray[np.intp], names: Sequence[str]
) -> None:
    """Refuse a row of totals, which would be a group of one point."""
    sums = positions.sum(axis=0, dtype=float)
    for row in np.flatnonzero(np.bincount(groups)[groups] == 1).tolist():
        is_sum = len(frame) > 10 and sums.all() and np.allclose(2 * positions[row], sums, 1e-4, 0)
        if is_sum or re.search(_TOTAL, names[groups[row]]):
            raise ValueError(
                f"{place_of(frame, row)} seems to hold totals, and not a point. It is the only row "
                f"of the group {names[groups[row]]!r}. Remove it."
            )


def groups_in(frame: pd.DataFrame, columns: Columns) -> tuple[NDArray[np.intp], list[str]]:
    """Return each row's group, numbered in order of first appearance, and the groups' names."""
    groups = frame.groupby(list(columns.group), sort=False, observed=True).ngroup().to_numpy()
    firsts = frame[list(columns.group)].iloc[np.unique(groups, return_index=True)[1]]
    keys = [[*map(name_of, key)] for key in firsts.itertuples(index=False, name=None)]
    return groups, [key[0] if len(key) == 1 else _joined(key) for key in keys]


def name_of(value: Any) -> str:
    """Return a value as a name. Whole numbers that have become floats keep their old names."""
    value = plain(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _joined(key: Sequence[str]) -> str:
    """Name a group by its columns' values, quoting them where `group_keys` needs that."""
    csv.writer(text := io.StringIO(), delimiter=_BETWEEN_KEYS).writerow(key)
    return text.getvalue().removesuffix("\r\n")


def group_keys(names: Sequence[str], columns: Columns) -> list[list[str]]:
    """Return each group's values in the columns that name it, as text."""
    if len(columns.group) == 1:
        return [[name] for name in names]
    return list(csv.reader(names, delimiter=_BETWEEN_KEYS))


def _types_in(
    frame: pd.DataFrame, column: Hashable, num_words: int | None
) -> tuple[NDArray[np.intp], tuple[Any, ...]]:
    """Return each row's word, and the words' names. Points without types all have word 0."""
    if column is None:
        return np.zeros(len(frame), np.intp), ()
    words, names = coded(frame[column], f"The column {column!r}")
    if num_words is not None and not isinstance(names[0], str):
        return np.array(names)[words], ()
    if num_words not in (None, len(names)):
        raise ValueError(
            f"num_words is {num_words}, but the column {column!r} holds text with {len(names)} "
            "distinct values, which are the vocabulary. Leave num_words out."
        )
    return words, names


def _check_header(frame: pd.DataFrame, columns: Columns) -> None:
    """Check that each column used is present exactly once, and warn about unused columns."""
    header, table = list(frame.columns), frame.attrs.get("file", "The frame")
    if missing := [name for name in columns.used if name not in header]:
        raise ValueError(
            f"{table} lacks the columns {missing}. Its columns are {header}. Name the ones to "
            "use, as in image='group', word='type' and position=['x', 'y']."
        )
    if repeated := [name for name in columns.used if header.count(name) > 1]:
        raise ValueError(f"{table} has two columns called {repeated[0]!r}. Rename one.")
    if len(frame) == 0:
        raise ValueError(f"{table} has no rows.")
    if unused := [name for name in header if name not in (*columns.used, "")]:
        warnings.warn(
            f"The columns {unused} are not used. Name them as the position, label, covariates or "
            "marks, or drop them.",
            stacklevel=5,
        )


def numbers_in(frame: pd.DataFrame, name: Hashable) -> NDArray[Any]:
    """Return a column's numbers, checking that they are finite. Integers stay integers."""
    import pandas as pd

    column = frame[name]
    if column.dtype.kind in "mM":
        raise ValueError(f"The column {name!r} holds times. Convert them to numbers, such as days.")
    numbers = pd.to_numeric(column.astype(object) if column.dtype.kind == "O" else column, "coerce")
    refuse_cells(column, column.isna())
    refuse_cells(column, ~np.isfinite(numbers.to_numpy(float, na_value=np.nan)), "is not a number")
    return numbers.to_numpy(getattr(numbers.dtype, "numpy_dtype", numbers.dtype))


def one_per_group(
    values: NDArray[Any], groups: NDArray[np.intp], names: Sequence[Any], what: str
) -> NDArray[Any]:
    """Return each group's value of a column, checking that it is constant within the group."""
    import pandas as pd

    codes, firsts = pd.factorize(values)[0], np.unique(groups, return_index=True)[1]
    if (differs := codes != codes[firsts][groups]).any():
        group = groups[row := differs.argmax()]
        pair = [plain(values[firsts[group]]), plain(values[row])]
        raise ValueError(
            f"The group {names[group]} has several {what}: {pair}. If it was observed under "
            "several conditions, name the groups by both columns, as in image=['subject', "
            "'condition']. Otherwise give all its rows the same value."
        )
    return values[firsts]


def coded(column: Any, what: str) -> tuple[NDArray[np.intp], tuple[Any, ...]]:
    """Encode a column as integer codes, with −1 for a missing value, and return its levels too.

    The levels are sorted, so that the order of the rows does not matter. A pandas Categorical keeps
    its own order.
    """
    import pandas as pd

    values = pd.Categorical(column)
    names = tuple(map(plain, values.categories))
    if not all(isinstance(name, int | float) for name in names):
        names = tuple(map(str, names))
    elif all(isinstance(name, float) and name.is_integer() for name in names):
        names = tuple(map(int, names))
    if len(set(names)) < len(names):
        raise ValueError(
            f"{what} holds the same value both as text and as a number. Convert all its values to "
            "text."
        )
    return values.codes.astype(np.intp), names


def coded_mark(name: str, values: Any) -> tuple[NDArray[np.float64], tuple[Any, ...] | None]:
    """Return a mark as floats, with NaN where it is missing, and its levels if it is text."""
    import pandas as pd

    column = pd.Series(values).infer_objects()
    if name in ("word", "descriptor", "position", "feature"):
        raise ValueError(
            f"A mark cannot be called {name!r}, because observe uses that name for a site or plate "
            "of its own. Rename the mark."
        )
    kind = pd.api.types.infer_dtype(column)
    if kind.startswith(("date", "time", "period")):
        raise ValueError(f"The mark {name!r} holds times. Convert them to numbers, such as days.")
    is_numeric = kind not in ("string", "bytes", "mixed", "mixed-integer")
    if is_numeric and not isinstance(column.dtype, pd.CategoricalDtype):
        if np.isinf(numbers := column.to_numpy(float, na_value=np.nan)).any():
            raise ValueError(f"The mark {name!r} has an infinite value. Use NaN if it is missing.")
        return numbers, None
    codes, levels = coded(column, f"The mark {name!r}")
    texts = [x for x in levels if not re.fullmatch(r"[-+\d.,eE]+", str(x))]
    if texts and len(levels) > max(_MOST_NUMERIC_LEVELS, 2 * len(texts)):
        raise ValueError(
            f"The mark {name!r} holds numbers, but also the text {texts[0]!r}. Replace that by a "
            "number, or leave the cell empty."
        )
    return np.where(codes < 0, np.nan, codes), levels


def indices_of(names: Sequence[Any], among: Sequence[Any]) -> NDArray[np.int32]:
    """Return the index of each name in `among`, or −1 if it is absent.

    A number matches the text that spells it, such as "01", because one table may have had its names
    parsed as numbers and another not.
    """

    def number_in(name: Any) -> float | None:
        with suppress(ValueError):
            return float(name) if np.isfinite(float(name)) else None
        return None

    exact = {name_of(name): index for index, name in enumerate(among)}
    by_number = {number_in(name): index for index, name in enumerate(among)} | {None: -1}

    def index_of(name: Any) -> int:
        alike = by_number.get(number_in(name), -1)
        are_texts = alike >= 0 and isinstance(name, str) and isinstance(among[alike], str)
        return exact.get(name_of(name), -1 if are_texts else alike)

    return np.array([*map(index_of, names)], np.int32)


def joined_by_name(rows: Any, names: Sequence[str], what: str, is_table: bool) -> Any:
    """Put a dict or a pandas object in the order of `names`. Return anything else unchanged.

    Other images than a table's groups have an order, which a default index may follow.
    """
    if not (isinstance(rows, Mapping) or hasattr(rows, "iloc")):
        return rows
    keys = list(rows if isinstance(rows, Mapping) else rows.index)
    keys = [_joined([*map(name_of, key)]) if isinstance(key, tuple) else key for key in keys]
    indices = indices_of(names, [os.fspath(x) if isinstance(x, os.PathLike) else x for x in keys])
    if (indices < 0).all() and keys == list(range(len(keys))) and not is_table:
        indices = np.arange(len(keys), dtype=np.int32)
    elif (indices < 0).any() or len(set(keys)) < len(keys):
        fault = (
            f"lacks {names[int(indices.argmin())]!r}"
            if (indices < 0).any()
            else "holds a name twice"
        )
        raise ValueError(
            f"The index of {what} {fault}. A dict or a pandas object is matched by name. To take "
            "its rows in order instead, convert it with .to_numpy()."
        )
    if isinstance(rows, Mapping):
        values = list(rows.values())
        return [values[index] for index in indices]
    return rows.iloc[indices]
