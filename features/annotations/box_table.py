"""A CSV with one row per box."""

import re
from functools import partial
from pathlib import Path

import pandas as pd
from globox import BoundingBox, BoxFormat

from sharedparts.features import tables
from sharedparts.features.annotations.sheets import Sheet, marked, stated_size
from sharedparts.features.points import as_numbers

_OTHER_COLUMNS = {
    "difficult": "(is)?difficult",
    "crowd": "(is)?crowd",
    "rotation": "rotation",
    "split": "split|subset|set",
    "photo width": "(image|img|photo)?w(idth)?",
    "photo height": "(image|img|photo)?h(eight)?",
}


def read_box_table(table: Path) -> list[Sheet]:
    """Read a CSV of boxes, in which a row without a box is a photo with no object.

    If no box is wider or higher than 1, the coordinates are fractions of the photo's sides.
    """
    header, separator, _ = tables.header_and_rows(table)
    form, side_columns = tables.box_columns(header) or ("", [])
    sides = {
        f"{header[number]} ": number for number in side_columns
    }  # The space keeps these keys apart.
    columns = tables.path_and_label_columns(table, header, need_labels=True) | sides
    for number, heading in enumerate(map(tables.plain_heading, header)):
        roles = [role for role, pattern in _OTHER_COLUMNS.items() if re.fullmatch(pattern, heading)]
        columns |= dict.fromkeys(roles if number not in side_columns else (), number)
    rows = dict(tables.records(table, columns))
    frame = pd.DataFrame(list(rows.values()), list(rows), [*columns], object)
    numeric = [x for x in (*sides, "rotation", "photo width", "photo height") if x in frame]
    cells = [frame[name][frame[name] != ""].rename(name.strip()) for name in numeric]
    for name, numbers in zip(numeric, as_numbers(table, cells, separator), strict=True):
        frame[name] = numbers.astype(object).reindex(frame.index).where(frame[name] != "", None)

    sheets: dict[object, Sheet] = {}
    for line, row in zip(frame.index, frame.to_dict("records"), strict=True):
        where, corners = f"{table}, line {line}", [row[side] for side in sides]
        size = stated_size(where, row.get("photo width"), row.get("photo height"))
        new = Sheet(table, row["path"], size=size, split=row.get("split", ""))
        sheet = sheets.setdefault((new.name, new.split, size), new)
        if corners != [None] * 4:
            parse = partial(_box, row["label"], corners, BoxFormat[form.upper()])
            sheet.marks.append(
                marked(where, parse, *map(row.get, ("rotation", "difficult", "crowd")))
            )
    boxes = [mark.box for sheet in sheets.values() for mark in sheet.marks if mark.box]
    relative = all(max(box.width, box.height) <= 1 for box in boxes)
    for sheet in sheets.values():
        sheet.relative = relative
    return list(sheets.values())


def _box(label: str, numbers: list[float], form: BoxFormat) -> BoundingBox:
    first, second, third, fourth = map(float, numbers)
    return BoundingBox.create(label=label, coords=(first, second, third, fourth), box_format=form)
