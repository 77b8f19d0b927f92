"""A CSV with one row per box."""

import re
from functools import partial
from pathlib import Path

from globox import BoundingBox, BoxFormat

from sharedparts.features import tables
from sharedparts.features.annotations.sheets import Sheet, marked, stated_size
from sharedparts.features.points import with_numbers
from sharedparts.model.frames import name_of, place_of

_OTHER_COLUMNS = {
    "difficult": "(is)?difficult",
    "crowd": "(is)?crowd",
    "rotation": "rotation",
    "photo width": "(image|img|photo)?w(idth)?",
    "photo height": "(image|img|photo)?h(eight)?",
}


def read_box_table(table: Path) -> list[Sheet]:
    """Read a CSV of boxes, in which a row without a box is a photo with no object.

    If no box is wider or higher than 1, the coordinates are fractions of the photo's sides.
    """
    cells = tables.read_listing(table)
    frame, header = tables.photo_columns(cells, need_labels=True), tables.header_of(cells)
    form, side_columns = tables.box_columns(header) or ("", [])
    # The space keeps these names apart from the others.
    columns = {f"{header[number]} ": number for number in side_columns}
    sides = list(columns)
    for number, heading in enumerate(map(tables.plain_heading, header)):
        roles = [role for role, pattern in _OTHER_COLUMNS.items() if re.fullmatch(pattern, heading)]
        columns |= dict.fromkeys(roles if number not in side_columns else (), number)
    frame = frame.assign(**{name: cells.iloc[:, number] for name, number in columns.items()})
    numeric = [x for x in (*sides, "rotation", "photo width", "photo height") if x in frame]
    if "file" in frame.attrs:
        frame = with_numbers(frame, numeric)
    frame = frame.astype(object).where(frame.notna(), None)

    sheets: dict[object, Sheet] = {}
    for number, row in enumerate(frame.to_dict("records")):
        where, corners = place_of(frame, number), [row[side] for side in sides]
        size = stated_size(where, row.get("photo width"), row.get("photo height"))
        new = Sheet(table, row["path"], size=size, split=row.get("split") or "")
        sheet = sheets.setdefault((new.name, new.split, size), new)
        if corners != [None] * 4:
            parse = partial(_box, name_of(row["label"] or ""), corners, BoxFormat[form.upper()])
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
