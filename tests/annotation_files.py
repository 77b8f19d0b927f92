"""Boxes written in each format, laid out as common tools export them."""

import json
import shutil
from pathlib import Path

import pandas as pd
from PIL import Image


def _scenes(boxes, folder):
    """Copies the photos there, and gives each one's name, size and rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in boxes.attrs["images"]:
        with Image.open(shutil.copy(path, folder)) as image:
            yield Path(path), image.size, boxes[boxes["image"] == path].to_dict("records")


def voc(boxes, root):
    (root / "Annotations").mkdir(parents=True)
    (root / "ImageSets" / "Main").mkdir(parents=True)
    stems = []
    for path, (width, height), rows in _scenes(boxes, root / "JPEGImages"):
        objects = "".join(
            "<object><name>{label}</name><difficult>{flag:d}</difficult><bndbox><xmin>{x}</xmin>"
            "<ymin>{y}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>".format(
                **row,
                flag=row.get("ignored", False),
                right=row["x"] + row["width"],
                bottom=row["y"] + row["height"],
            )
            for row in rows
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>old name.jpg</filename>{size}{objects}</annotation>"
        (root / "Annotations" / f"{path.stem}.xml").write_text(text, "utf-8")
        stems.append(path.stem)
    (root / "ImageSets" / "Main" / "first.txt").write_text(f"{stems[0]}\r\n")
    return root


def coco(boxes, root):
    labels, images, annotations = sorted(set(boxes["label"]), reverse=True), [], []
    for path, (width, height), rows in _scenes(boxes, root / "train2017"):
        images.append(
            {"id": 70 - len(images), "file_name": path.name, "width": width, "height": height}
        )
        for row in rows[::-1]:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": images[-1]["id"],
                    "category_id": 3 * labels.index(row["label"]),
                    "bbox": [row[name] for name in ("x", "y", "width", "height")],
                    "area": row["width"] * row["height"],
                    "iscrowd": int(row.get("ignored", False)),
                }
            )
    categories = [{"id": 3 * number, "name": label} for number, label in enumerate(labels)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (root / "annotations").mkdir()
    (file := root / "annotations" / "instances_train2017.json").write_text(json.dumps(content))
    return file


def yolo(boxes, root):
    labels = sorted(set(boxes["label"]), reverse=True)
    (root / "labels" / "train").mkdir(parents=True)
    (root / "data.yaml").write_text(f"train: images/train\nnames: {labels}\n", "utf-8")
    for path, (width, height), rows in _scenes(boxes, root / "images" / "train"):
        lines = [
            f"{labels.index(row['label'])} {(row['x'] + row['width'] / 2) / width:.6f} "
            f"{(row['y'] + row['height'] / 2) / height:.6f} {row['width'] / width:.6f} "
            f"{row['height'] / height:.6f}\n"
            for row in rows
        ]
        if lines:
            (root / "labels" / "train" / f"{path.stem}.txt").write_text("".join(lines) + "\n")
    return root


def table(boxes, root):
    rows = [
        (
            path.name,
            *size,
            row["label"],
            row["x"],
            row["y"],
            row["x"] + row["width"],
            row["y"] + row["height"],
        )
        if row
        else (path.name, *size, *[None] * 5)
        for path, size, own in _scenes(boxes, root)
        for row in own or [None]
    ]
    columns = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "boxes.csv", index=False)
    return root / "boxes.csv"
