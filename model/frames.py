"""Reading a tidy DataFrame, with one row per point, into the arrays of a corpus."""

from __future__ import annotations

import csv
import io
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.validation import plain

if TYPE_CHECKING:
    import pandas as pd

ColumnNames = Hashable | Sequence[Hashable]

_BETWEEN_KEYS = "|"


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


def read_frame(
    frame: pd.DataFrame, columns: Columns, num_words: int | None
) -> tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `Corpus.from_arrays`, the names of the types, and the marks."""
    check_columns(frame, columns)
    groups, names = groups_in(frame, columns)
    order, ends = np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]
    words, word_names = _types_in(frame, columns.word, num_words)
    positions = np.column_stack([numbers_in(frame, x) for x in columns.position])
    arrays = {
        "words": np.split(words[order], ends),
        "positions": np.split(positions[order], ends),
        "num_words": len(word_names) or num_words,
        "names": names,
    }
    if columns.label is not None:
        arrays["labels"] = one_per_group(frame[columns.label].to_numpy(), groups, names, "labels")
    arrays["covariates"] = {
        str(x): one_per_group(numbers_in(frame, x), groups, names, f"values of the covariate {x!r}")
        for x in columns.covariates
    }
    return arrays, word_names, {str(x): frame[x].iloc[order] for x in columns.marks}


def groups_in(frame: pd.DataFrame, columns: Columns) -> tuple[NDArray[np.intp], list[str]]:
    """Return each row's group, numbered in order of first appearance, and the groups' names."""
    groups = frame.groupby(list(columns.group), sort=False, observed=True).ngroup().to_numpy()
    firsts = frame[list(columns.group)].iloc[np.unique(groups, return_index=True)[1]]
    keys = [[*map(name_of, key)] for key in firsts.itertuples(index=False, name=None)]
    return groups, [key[0] if len(key) == 1 else _joined(key) for key in keys]


def name_of(value: Any) -> str:
    """Return a value as a name. Whole numbers that have become floats keep their old names."""
    value = plain(value)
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


def check_columns(frame: pd.DataFrame, columns: Columns) -> None:
    """Check that each column used is present exactly once, and warn about unused columns."""
    header = list(frame.columns)
    if missing := [name for name in columns.used if name not in header]:
        raise ValueError(
            f"The frame lacks the columns {missing}. Its columns are {header}. Name the ones to "
            "use, as in image='group', word='type' and position=['x', 'y']."
        )
    if repeated := [name for name in columns.used if header.count(name) > 1]:
        raise ValueError(f"The frame has two columns called {repeated[0]!r}. Rename one.")
    if len(frame) == 0:
        raise ValueError("The frame has no rows.")
    for role, name in [*(("group", x) for x in columns.group), ("type", columns.word)]:
        if name is not None and (blank := frame[name].isna().to_numpy()).any():
            raise ValueError(
                f"Row {frame.index[blank][0]} of the frame names no {role}: its {name!r} is "
                "missing. Fill it in, or remove the row."
            )
    if unused := [name for name in header if name not in columns.used]:
        warnings.warn(
            f"The columns {unused} are not used. Name them as the position, label, covariates or "
            "marks, or drop them.",
            stacklevel=4,
        )


def numbers_in(frame: pd.DataFrame, name: Hashable) -> NDArray[Any]:
    """Return a column's numbers, checking that they are finite. Integers stay integers."""
    import pandas as pd

    column = frame[name]
    if column.dtype.kind in "mM":
        raise ValueError(f"The column {name!r} holds times. Convert them to numbers, such as days.")
    numbers = pd.to_numeric(column.astype(object) if column.dtype.kind == "O" else column, "coerce")
    if (faulty := ~np.isfinite(numbers.to_numpy(float, na_value=np.nan))).any():
        raise ValueError(
            f"Row {frame.index[faulty][0]} of the frame has {plain(column[faulty].iloc[0])!r} in "
            f"the column {name!r}, which must hold finite numbers."
        )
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
    if column.dtype.kind in "mM":
        raise ValueError(f"The mark {name!r} holds times. Convert them to numbers, such as days.")
    is_numeric = pd.api.types.infer_dtype(column) not in ("string", "mixed", "mixed-integer")
    if is_numeric and not isinstance(column.dtype, pd.CategoricalDtype):
        if np.isinf(numbers := column.to_numpy(float, na_value=np.nan)).any():
            raise ValueError(f"The mark {name!r} has an infinite value. Use NaN if it is missing.")
        return numbers, None
    codes, levels = coded(column, f"The mark {name!r}")
    return np.where(codes < 0, np.nan, codes), levels


def joined_by_index(rows: Any, names: Sequence[str], what: str) -> Any:
    """Reorder a pandas object so that its index follows `names`. Return anything else unchanged."""
    if not hasattr(rows, "iloc"):
        return rows
    indices = {str(label): index for index, label in enumerate(rows.index)}
    missing = [name for name in names if name not in indices]
    if len(missing) == len(names) and list(rows.index) == list(range(len(rows))):
        return rows
    if missing or len(indices) < len(rows):
        fault = f"lacks the image {missing[0]!r}" if missing else "holds a name twice"
        raise ValueError(
            f"The index of {what} {fault}. A pandas object is matched to the images' names by its "
            "index. To take its rows in order instead, convert it with .to_numpy()."
        )
    return rows.iloc[[indices[name] for name in names]]
