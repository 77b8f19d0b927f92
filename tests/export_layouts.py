"""One data set, written in every layout in which a common tool exports it.

A data set is a list of `Scene`s. Each writer returns the paths that a user might then give.
"""

import csv
import json
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

LABELS = ["dog", "café & bar", "no", "007"]
SPLITS = "train", "val", "test"


class Scene(NamedTuple):
    split: str
    name: str  # Within its split. It may have a subfolder, and may recur in other splits.
    shade: int  # Every pixel has this value, which tells the photos apart.
    width: int
    height: int
    boxes: list  # Label, left, top, right and bottom.

    @property
    def stem(self):
        return self.name.removesuffix(".png")


def random_scenes(rng):
    names, scenes = ["1.png", "a.b.png", "north/1.png", "south/1.png", "south/été 2.png"], []
    for split in SPLITS:
        for place, name in enumerate(rng.permutation(names)[: rng.integers(2, 6)].tolist()):
            size = rng.integers(30, 60, 2)
            lows = rng.integers(0, size - 12, (rng.integers(place == 0, 4), 2))
            boxes = [
                (LABELS[rng.integers(4)], *low.tolist(), *(low + rng.integers(4, 12, 2)).tolist())
                for low in lows
            ]
            scenes.append(Scene(split, name, len(scenes), *size.tolist(), boxes))
    return scenes


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Scene):
        Image.new("L", (content.width, content.height), content.shade).save(path)
    else:
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        path.write_text(text, "utf-8")
    return path


def by_split(scenes):
    return [(split, [x for x in scenes if x.split == split]) for split in SPLITS]


def voc_text(scene):
    objects = "".join(
        f"<object><name>{escape(label)}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for label, left, top, right, bottom in scene.boxes
    )
    size = f"<size><width>{scene.width}</width><height>{scene.height}</height></size>"
    name = f"<filename>{scene.name.split('/')[-1]}</filename>"
    return f"<annotation>{name}{size}\n{objects}</annotation>"


def coco_content(scenes):
    boxes = [(number, *box) for number, scene in enumerate(scenes) for box in scene.boxes]
    return {
        "categories": [{"id": number, "name": name} for number, name in enumerate(LABELS)],
        "images": [
            {"id": number, "file_name": x.name, "width": x.width, "height": x.height}
            for number, x in enumerate(scenes)
        ],
        "annotations": [
            {"image_id": n, "category_id": LABELS.index(label), "bbox": [x, y, r - x, b - y]}
            for n, label, x, y, r, b in boxes
        ],
    }


def yolo_text(scene, form="box"):
    lines, sides = [], [scene.width, scene.height]
    for label, *corners in scene.boxes:
        low, high = np.reshape(corners, (2, 2)) / sides
        box = [*(low + high) / 2, *high - low]
        numbers = {
            "box": box,
            "pose": [*box, 0.01, 0.02, 0.98, 0.99],
            "polygon": [*low, high[0], low[1], *high],
        }[form]
        lines.append(f"{LABELS.index(label)} " + " ".join(f"{x:.6f}" for x in numbers) + "\n")
    return "".join(lines)


def csv_file(path, scenes, name_of, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(
            [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
            + [
                [name_of(x), x.width, x.height, *box]
                for x in scenes
                for box in x.boxes or [[""] * 5]
            ]
        )
    return path


def pascal_voc(root, scenes):
    for split, own in by_split(scenes):
        put(root / f"ImageSets/Main/{split}.txt", "".join(f"{split}/{x.stem}\n" for x in own))
        for x in own:
            put(root / "JPEGImages" / split / x.name, x)
            put(root / "Annotations" / split / f"{x.stem}.xml", voc_text(x))
    return [root]


def labelimg(root, scenes):
    for x in scenes:
        put(put(root / x.split / x.name, x).with_suffix(".xml"), voc_text(x))
    return [root]


def labelme(root, scenes):
    for x in scenes:
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [corners[2:], corners[:2]]}
            for label, *corners in x.boxes
        ]
        content = {"shapes": shapes, "imagePath": x.name.split("/")[-1], "imageData": None}
        put(put(root / x.split / x.name, x).with_suffix(".json"), content)
    return [root]


def coco(root, scenes, photos="{}2017", file="annotations/instances_{}2017.json"):
    for split, own in by_split(scenes):
        put(root / file.format(split), coco_content(own))
        for x in own:
            put(root / photos.format(split) / x.name, x)
    return [root]


def cvat_coco(root, scenes):
    return coco(root, scenes, "images/{}", "annotations/instances_{}.json")


def roboflow_coco(root, scenes):
    return coco(root, scenes, "{}", "{}/_annotations.coco.json")


def cvat(root, scenes):
    images = []
    for x in scenes:
        put(root / "images" / x.split / x.name, x)
        boxes = "".join(
            f'<box label={quoteattr(label)} xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
            for label, left, top, right, bottom in x.boxes
        )
        size = f'width="{x.width}" height="{x.height}"'
        images.append(f'<image name="{x.name}" subset="{x.split}" {size}>{boxes}</image>\n')
    return [root, put(root / "annotations.xml", f"<annotations>\n{''.join(images)}</annotations>")]


def ultralytics(root, scenes, folder="{kind}/{split}", entry="images/{}", form="box", more=""):
    for x in scenes:
        put(root / folder.format(kind="images", split=x.split) / x.name, x)
        if x.boxes:
            labels = root / folder.format(kind="labels", split=x.split)
            put(labels / f"{x.stem}.txt", yolo_text(x, form))
    put(root / "runs/detect/predict/labels/1.txt", "0 0.5 0.5 0.2 0.2 0.9\n")
    put(root / "runs/detect/predict/1.png", scenes[0])
    splits = "".join(f"{split}: {entry.format(split)}\n" for split in SPLITS)
    return [root, put(root / "DATA.YAML", f"{more}{splits}names: {LABELS}\n")]


def roboflow_pose(root, scenes):
    return ultralytics(
        root, scenes, "{split}/{kind}", "../{}/images", "pose", "kpt_shape: [2, 2]\n"
    )


def cvat_polygons(root, scenes):
    for split, own in by_split(scenes):
        put(root / f"{split}.txt", "".join(f"data/images/{split}/{x.name}\n" for x in own))
    return ultralytics(root, scenes, entry="{}.txt", form="polygon", more="path: .\n")


def darknet(root, scenes):
    for x in scenes:
        put(put(root / f"obj_{x.split}_data" / x.name, x).with_suffix(".txt"), yolo_text(x))
    put(root / "obj.names", "\n".join(LABELS))
    return [root]


def one_table(root, scenes):
    for x in scenes:
        put(root / x.split / x.name, x)
    return [
        root,
        csv_file(root / "boxes.csv", scenes, lambda x: f"{x.split}\\{x.name}", delimiter=";"),
    ]


def roboflow_tables(root, scenes):
    for split, own in by_split(scenes):
        csv_file(root / split / "_annotations.csv", own, lambda x: x.name)
        for x in own:
            put(root / split / x.name, x)
    return [root]


LAYOUTS = [
    *(pascal_voc, labelimg, labelme, coco, cvat_coco, roboflow_coco, cvat),
    *(ultralytics, roboflow_pose, cvat_polygons, darknet, one_table, roboflow_tables),
]
