"""Pascal VOC: an XML file for each photo, in `Annotations` or beside the photos."""

import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from globox import BoundingBox

from sharedparts.features.annotations.sheets import (
    Mark,
    Sheet,
    located,
    parsed,
    visible,
    with_any_suffix,
)
from sharedparts.features.tables import text_of


def read_voc(source: Path, images: Path | None) -> list[Sheet] | None:
    """`source` is the folder, or a split's file in `ImageSets/Main`."""
    is_split = source.suffix == ".txt" and source.absolute().parent.parent.name == "ImageSets"
    root = Path(source, "../../..").resolve() if is_split else source
    for folder in root / "Annotations", root / "annotations", root:
        if (files := visible(folder, ".xml")) and b"<annotation" in files[0].read_bytes():
            break
    else:
        return None
    above = root if folder != root else root.absolute().parent
    folders = [images] if images else [above / "JPEGImages", above / "images", folder, root]
    folders = [each for each in folders if each.is_dir()] or folders
    if is_split:  # The split of one class has 1, 0 or -1 after each name.
        names = (re.sub(r"\s+(-?1|0)$", "", line.strip()) for line in text_of(source).splitlines())
        files = [folder / f"{name}.xml" for name in dict.fromkeys(names) if name]
    return [_sheet(file, folders) for file in files]


def _sheet(file: Path, folders: list[Path]) -> Sheet:
    try:
        root = ElementTree.parse(file).getroot()
        width, height = (float(root.findtext(f"size/{x}") or 0) for x in ("width", "height"))
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"{file} is not a Pascal VOC file ({error}).") from None
    # Photos get renamed together with their files, which leaves the name inside out of date.
    names = [*with_any_suffix(file.stem), (root.findtext("filename") or "").strip()]
    marks = [
        Mark(
            parsed(file, partial(BoundingBox.from_xml, node)),
            difficult=(node.findtext("difficult") or "").strip().lower() in ("1", "true"),
        )
        for node in root.findall("object")
    ]
    return Sheet(located(names, folders), marks, (width, height) if width * height else None)
