"""A CSV with a row for each box."""

import dataclasses
from functools import partial
from pathlib import Path

from globox import BoundingBox, BoxFormat

from sharedparts.features import tables
from sharedparts.features.annotations.sheets import Mark, Sheet, located, parsed

_FLAGS = {"difficult": ("difficult", "isdifficult"), "crowd": ("iscrowd", "crowd")}


def read_box_table(table: Path, images: Path | None) -> list[Sheet] | None:
    """A row without a box is a photo with no object. Numbers that are all up to 1 are shares."""
    if table.is_dir() or table.suffix.lower() not in tables.TABLE_SUFFIXES:
        return None
    header = tables.header_of(table)
    if (found := tables.box_columns(header)) is None:
        return None
    form, sides = BoxFormat[found[0].upper()], {f"number {n}": x for n, x in enumerate(found[1], 1)}
    columns = tables.path_and_label_columns(table, header, need_labels=True) | sides
    for place, heading in enumerate(map(tables.plain_heading, header)):
        columns |= {flag: place for flag, headings in _FLAGS.items() if heading in headings}
    folders, sheets = [images] if images else [table.parent, table.parent / "images"], {}
    for where, row in tables.records(table, columns):
        if row["path"] not in sheets:
            sheets[row["path"]] = Sheet(located([row["path"]], folders))
        if not any(cells := [row[side] for side in sides]):
            continue
        flags = (row.get(flag, "").lower() in ("1", "1.0", "true", "yes") for flag in _FLAGS)
        box = parsed(where, partial(_box, row["label"], cells, form))
        sheets[row["path"]].marks.append(Mark(box, *flags))
    boxes = [mark.box for sheet in sheets.values() for mark in sheet.marks if mark.box]
    relative = all(max(box.width, box.height) <= 1 for box in boxes)
    return [dataclasses.replace(sheet, relative=relative) for sheet in sheets.values()]


def _box(label: str, cells: list[str], form: BoxFormat) -> BoundingBox:
    if not label:
        raise ValueError
    first, second, third, fourth = (float(cell.replace(",", ".")) for cell in cells)
    return BoundingBox.create(label=label, coords=(first, second, third, fourth), box_format=form)
