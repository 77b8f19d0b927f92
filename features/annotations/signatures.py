"""Telling from one file's name and content which format of annotations it is in, if any."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from sharedparts.features import tables
from sharedparts.features.table_files import text_of

# Each format's suffixes, and a pattern that only its files have. If a folder has several formats,
# the first is read.
FORMATS = {
    "Pascal VOC": ((".xml",), rb"<annotation[\s>]"),
    "COCO": ((".json",), rb'\A(?s:(?=.*"images"\s*:\s*\[)(?=.*"categories"\s*:\s*\[\s*[]{]))'),
    "YOLO": ((".txt",), rb"(?m)^\W*\d[\d.,eE+-]*([ \t,;]+-?[\d.][\d.,eE+-]*){4}"),
    "CVAT": ((".xml",), rb"<annotations[\s>]"),
    "LabelMe": ((".json",), rb'"shapes"\s*:\s*\['),
    "CSV": ((".csv", ".tsv"), None),
}
OTHER = "other"  # Annotations that are damaged, or in a format that is not read.

_SIGNS_OF_BOXES = b"|".join(
    [
        rb'"(b?box|bounding_?box|box2d|shape_attributes|(rectangle|polygon)labels)"+\s*:',
        rb'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',  # CreateML.
        rb'\.(jpe?g|png)"?([ ,;\t]+[\d.]+){4}[ ,;\t]+\w+\s*( \d|$)',  # A list without a header.
        rb"^[a-z_]+( -?[\d.]+){14}\s*$",  # KITTI.
    ]
)
_NAMES_OF_ANNOTATIONS = r"annotations?(?![a-z])|^instances_|(?<![a-z])b?boxes$"


def format_of(file: Path) -> str | None:
    """One of the `FORMATS`, or `OTHER`, or None for a file that has nothing to do with boxes."""
    suffix = file.suffix.lower()
    if suffix not in (".xml", ".json", ".jsonl", ".csv", ".tsv", ".txt") or not file.is_file():
        return None
    content = file.read_bytes().replace(b"\0", b"")  # The patterns then suit UTF-16 too.
    for name, (suffixes, pattern) in FORMATS.items():
        if suffix in suffixes and pattern and re.search(pattern, content):
            return name
    is_named_so = bool(re.search(_NAMES_OF_ANNOTATIONS, file.stem.lower()))
    if suffix in FORMATS["CSV"][0]:
        try:
            header = tables.header_of(tables.read_listing(file))
        except ValueError:  # If it has the headings of boxes, its reader says what is wrong.
            if re.search(rb"(?i)\b(x_?(min|tl|cent)|bbox|x1\b)", content[:1000]):
                return "CSV"
        else:
            if tables.box_columns(header):
                return "CSV"
            is_other = len(header) >= 6 and tables.hints_at_boxes(header)
            return OTHER if is_other or re.search(rb"(rectangle|polygon)labels", content) else None
    is_named_so &= suffix != ".txt"  # Notes and captions can have any name.
    is_filed_so = suffix in (".xml", ".json") and file.parent.name.lower() == "annotations"
    has_signs = re.search(_SIGNS_OF_BOXES, content, re.IGNORECASE | re.MULTILINE)
    return OTHER if is_named_so or is_filed_so or has_signs else None


def is_damaged(file: Path) -> bool:
    """Whether it is a JSON, XML or CSV file that cannot be opened as one."""
    readers: dict[str, Callable[[Path], object]] = {
        ".json": lambda path: json.loads(path.read_bytes()),
        ".xml": ElementTree.parse,
        ".csv": text_of,
    }
    try:
        readers.get(file.suffix.lower(), str)(file)
    except (ValueError, ElementTree.ParseError):
        return True
    return False
