"""Finding the paths, labels and boxes in a table of photos, under their usual headings."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from sharedparts.features.names import as_on_disk, identity_of
from sharedparts.features.table_files import read_file
from sharedparts.model.frames import place_of, refuse_cells

# Other names for the columns, in lower case and without punctuation.
_HEADINGS = {
    "path": r"(image|img|photo|picture|file|full|relative|rel)(file)?(name|path)?s?|fname|paths",
    "label": r"(label|class|category|species|target|breed|tag)(name|s|es|id)?",
    "split": "subset|set",
}
_LEFT, _TOP = "x(min|[01]|tl|topleft)?|minx|left", "y(min|[01]|tl|topleft)?|miny|top"
_BOX_WORD = "b?box|boundingbox|bndbox|roi|rect"
_LIKE_A_BOX = f"(b?box|boundingbox|roi).*|{_LEFT}|xmax|xc(ent(er|re))?|cx|region(shape)?attributes"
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


def read_listing(table: Path) -> pd.DataFrame:
    def likeness(row: list[str]) -> int:
        # A title such as "Photos" must not be taken for the header of a table with a plainer one.
        signs = 1 + 2 * bool(_candidates(row, "label")) + ("path" in map(plain_heading, row))
        return signs * bool(_candidates(row, "path"))

    frame = read_file(table, likeness)
    if not likeness(header := header_of(frame)):
        raise ValueError(
            f"{table} has no header with a path column, but has {header}. For photos, start it "
            "with the line path,label. For a table of points, name its columns with columns= or "
            "--column."
        )
    return frame


def header_of(frame: pd.DataFrame) -> list[str]:
    return list(map(str, frame.columns))


def photo_columns(frame: pd.DataFrame, need_labels: bool | None) -> pd.DataFrame:
    """Return the column "path", and "label" and "split" if the table has them.

    Labels are required if `need_labels` is true, ignored if false, and optional if None.
    """
    table, header = frame.attrs.get("file", "The frame"), header_of(frame)
    header = ["path"] if len(header) == 1 else header
    found = {}
    for role in ("path", "split") if need_labels is False else _HEADINGS:
        indices = _candidates(header, role)
        if len(indices) > 1:
            raise ValueError(
                f"{table} has two columns called {role}, or the like: {header[indices[0]]!r} and "
                f"{header[indices[1]]!r}. Name the one that you mean {role!r}, and rename or "
                "remove the other."
            )
        if indices:
            found[role] = indices[0]
        elif role == "path" or (role == "label" and need_labels):
            raise ValueError(f"{table} has the columns {header} but none called {role}. Add one.")
    chosen = frame.iloc[:, list(found.values())].set_axis(list(found), axis=1)
    if "file" in frame.attrs:
        refuse_cells(chosen["path"], chosen["path"].isna())
        fault = "holds a line break or control character. Look for a missing quotation mark"
        for _, cells in chosen.items():
            refuse_cells(cells, cells.fillna("").str.contains(r"[\x00-\x1f]"), fault)
    return chosen


def with_files_found(table: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Resolve a listing's paths against its own folder, and keep each photo once."""
    if rows.empty:
        raise ValueError(f"{table} lists no photos under its header.")
    paths = [str(photo_path(table.parent, cell)) for cell in rows["path"]]
    labels, firsts = rows.get("label", rows["path"] * 0), dict[Any, int]()
    refuse_cells(labels, labels.isna())
    for row, path in enumerate(paths):
        if (earlier := labels.iloc[firsts.setdefault(identity_of(path), row)]) != labels.iloc[row]:
            raise ValueError(
                f"{place_of(rows, row)} labels {rows['path'].iloc[row]} as {labels.iloc[row]!r}, "
                f"but an earlier line says {earlier!r}. Keep one of them."
            )
    if not any(map(os.path.exists, paths)):
        raise FileNotFoundError(
            f"None of the photos in {table} exists; the first is {paths[0]}. Paths are relative to "
            "the table's own folder."
        )
    return rows.assign(path=pd.Series(paths, rows.index, object)).iloc[list(firsts.values())]


def box_columns(header: list[str]) -> tuple[str, list[int]] | None:
    """The form of the table's boxes and their four columns, if it has any."""
    names = [
        re.sub(f"^({_BOX_WORD})|(?<=.)(px|pixels)$", "", plain_heading(x) or "?") for x in header
    ]
    for form, patterns in _BOX_HEADINGS.items():
        indices = [[n for n, x in enumerate(names) if re.fullmatch(each, x)] for each in patterns]
        if all(len(found) == 1 for found in indices):
            return form, [found[0] for found in indices]
    return None


def hints_at_boxes(header: list[str]) -> bool:
    return any(re.fullmatch(_LIKE_A_BOX, plain_heading(heading)) for heading in header)


def photo_path(folder: Path, cell: str) -> Path:
    return as_on_disk(folder / os.path.expanduser(cell.replace("\\", "/")))


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _candidates(header: list[str], role: str) -> list[int]:
    """The columns whose headings suit the role."""
    names = list(map(plain_heading, header))
    exact = [index for index, name in enumerate(names) if name == role]
    found = [index for index, name in enumerate(names) if re.fullmatch(_HEADINGS[role], name)]
    # Beside a file's name, its path is the one to follow.
    found = [index for index in found if not names[index].endswith("id")] or found
    return exact or [index for index in found if role in names[index]] or found
