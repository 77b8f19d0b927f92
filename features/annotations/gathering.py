"""Reading a data set's annotation files, and listing any files and photos that are not used."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sharedparts.features.annotations import yolo
from sharedparts.features.annotations.box_table import read_box_table
from sharedparts.features.annotations.coco import read_coco, read_labelme
from sharedparts.features.annotations.locating import OF_PHOTOS, locate_listed, locate_namesakes
from sharedparts.features.annotations.sheets import Sheet
from sharedparts.features.annotations.survey import Survey
from sharedparts.features.annotations.voc import read_cvat, read_voc
from sharedparts.features.listing import is_split

Read = Callable[[Path], list[Sheet]]
_FILE_PER_PHOTO: dict[str, Read] = {"Pascal VOC": read_voc, "LabelMe": read_labelme}
_FILE_FOR_MANY: dict[str, Read] = {"COCO": read_coco, "CVAT": read_cvat, "CSV": read_box_table}


class Gathered(NamedTuple):
    """The sheets of a data set, each with its photo's path.

    `faults` lists what was not used, keyed by a warning's title with a placeholder for the count.
    """

    format: str
    sheets: list[Sheet]
    faults: dict[str, list[str]]


def gather_sheets(found: Survey, images: Path | None) -> Gathered:
    groups: dict[object, list[Sheet]] = defaultdict(list)
    unused = list(found.unused)
    if read := _FILE_FOR_MANY.get(found.format):
        for file in found.files:
            sheets = read(file)
            unused += [f"{file}: it annotates no photos."] * (not sheets)
            for sheet in sheets:
                groups[file, sheet.split].append(sheet)
        for group in groups.values():
            locate_listed(group, images)
    else:
        classes = {}
        for home in {file.parent for file in found.files} if found.format == "YOLO" else ():
            classes[home], others = yolo.classes_for(home, found.root, found.description)
            unused += others
        for file in found.files:
            read = _FILE_PER_PHOTO.get(found.format)
            groups[file.parent] += (
                read(file) if read else yolo.read_yolo(classes[file.parent], file)
            )
        for group in groups.values():
            locate_namesakes(group, found.root, images)
    if not (sheets := [sheet for group in groups.values() for sheet in group]):
        named = found.description or next(iter(found.files), found.root)
        raise ValueError(
            "\n  ".join(
                [
                    f"{named} leads to no annotations of any photo. Check that the annotation "
                    "files exist, and that any paths to them are right.",
                    *unused,
                ]
            )
        )

    _check_each_photo_has_one_file(sheets)
    faults = {"Did not use {} annotation files": sorted({*unused})}
    if images is None and found.format in _FILE_FOR_MANY:
        homes, described = {x.path.parent for x in sheets}, {x.path for x in sheets}
        bare = {x if x.parent in homes else x.parent for x in found.photos if x not in described}
        faults["Did not use {} photos or folders that no file describes"] = sorted(map(str, bare))
    elif images is None:
        faults |= _add_bare_photos(found, sheets)
    for sheet in sheets:
        sheet.split = sheet.split or _split_of(found, sheet)
    sheets.sort(key=lambda sheet: sheet.path.parts)
    return Gathered(found.format, sheets, {title: x for title, x in faults.items() if x})


def _check_each_photo_has_one_file(sheets: list[Sheet]) -> None:
    sources: dict[Path, Path] = {}
    for sheet in (sheet for sheet in sheets if sheet.path.is_file()):
        if (other := sources.setdefault(sheet.path, sheet.source)) != sheet.source:
            raise ValueError(
                f"Both {other} and {sheet.source} describe {sheet.path}. Give the one that you "
                "mean, or remove the other."
            )


def _add_bare_photos(found: Survey, sheets: list[Sheet]) -> dict[str, list[str]]:
    """Handle the photos that have no annotation file, and return those that are left out.

    In YOLO such a photo shows no object, so it gets an empty sheet. In other formats it has not
    been annotated.
    """
    homes, described = {x.path.parent for x in sheets}, {x.path for x in sheets}
    bare = [photo for photo in dict.fromkeys(found.photos) if photo not in described]
    # If the photos have folders of their own, any other pictures are plots or masks.
    if any(sheet.path.parent != sheet.source.parent for sheet in sheets):
        bare = [x for x in bare if x.parent in homes or _is_filed_as_photo(x, found.root)]
    if found.format != "YOLO":
        return {"Did not use {} photos that have no annotation file": [*map(str, bare)]}
    labelled = {_split_of(found, sheet) for sheet in sheets}
    added = [Sheet(photo, path=photo) for photo in bare]
    sheets += [sheet for sheet in added if _split_of(found, sheet) in labelled]
    unlabelled = [str(x.path) for x in added if _split_of(found, x) not in labelled]
    return {"Did not use {} photos of splits that have no labels at all": unlabelled}


def _is_filed_as_photo(photo: Path, root: Path) -> bool:
    """Whether it lies under a folder such as `images`, which a split's own root may be inside."""
    first = len(root.parts) - (2 if is_split(root.name) else 1)
    return any(name.lower() in OF_PHOTOS for name in photo.parent.parts[max(first, 0) :])


def _split_of(found: Survey, sheet: Sheet) -> str:
    """The split that the data set states, or else that for which a folder or file is named."""
    if stated := found.splits.get(sheet.source) or found.splits.get(sheet.path):
        return stated
    above = max(len(found.root.parts) - 2, 0)  # Only the root's own name and its parent's count.
    names = [name for path in (sheet.path, sheet.source) for name in path.parent.parts[above:]]
    names += re.split(r"[_.-]", sheet.source.stem) if found.format in _FILE_FOR_MANY else []
    names = [re.sub(r"^obj_(.*)_data$", r"\1", name) for name in names]  # As CVAT names folders.
    return next(filter(is_split, names), "")
