"""The XML formats: Pascal VOC, with one file per photo, and CVAT's, with one for many photos."""

import os
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from globox import BoundingBox

from sharedparts.features.annotations.sheets import Mark, Sheet, marked, stated_size


def read_voc(file: Path) -> list[Sheet]:
    root = _root(file)
    size = stated_size(file, root.findtext("size/width"), root.findtext("size/height"))
    marks = [
        marked(
            f"{file}, object {number}",
            partial(BoundingBox.from_xml, node),
            node.findtext("attributes/attribute[name='rotation']/value"),
            node.findtext("difficult"),
        )
        for number, node in enumerate(root.findall(".//object"), 1)
    ]
    name, path = ((root.findtext(tag) or "").strip() for tag in ("filename", "path"))
    return [
        Sheet(file, path if os.path.isabs(path) and os.path.isfile(path) else name, marks, size)
    ]


def read_cvat(file: Path) -> list[Sheet]:
    """Boxes and polygons are read. Every other shape is reported as an empty box."""
    root, sheets = _root(file), []
    if root.find("track") is not None:
        raise ValueError(f"{file} holds tracks in a video. Export it as 'CVAT for images'.")
    for image in root.findall("image"):
        if not (name := image.get("name")):
            raise ValueError(f"{file} has an image without a name.")
        size = stated_size(file, image.get("width"), image.get("height"))
        sheets.append(sheet := Sheet(file, name, size=size, split=image.get("subset", "")))
        for number, node in enumerate(image, 1):
            where = f"{file}, {node.tag} {number} of {name}"
            if parse := {"box": BoundingBox.from_cvat, "polygon": _polygon}.get(node.tag):
                difficult = node.findtext("attribute[@name='difficult']")
                sheet.marks.append(
                    marked(where, partial(parse, node), node.get("rotation"), difficult)
                )
            else:
                sheet.marks.append(Mark(where, None))
    return sheets


def _polygon(node: ElementTree.Element) -> BoundingBox:
    points = [[*map(float, point.split(","))] for point in node.get("points", "").split(";")]
    return BoundingBox.from_labelme({"label": node.get("label", ""), "points": points})


def _root(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{file} is not valid XML ({error}).") from None
