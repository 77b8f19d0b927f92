from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from annotation_files import coco, table, voc, yolo
from PIL import Image

from sharedparts.features import Colour, SkippedPhotoWarning, Vocabulary
from sharedparts.features.annotations.annotated import annotated_photos, scenes_in
from sharedparts.features.in_memory import path_and_box
from sharedparts.features.photos import read_photo

ROWS = [(0, "café", 3, 5, 41, 30), (0, "no", 50, 20, 33, 47), (1, "no", 0, 0, 97, 35)]


@pytest.fixture
def scenes(tmp_path):
    """From rows to a table of boxes over three photos of noise."""
    paths = [str(tmp_path / f"scene.{number}.png") for number in range(3)]
    for number, path in enumerate(paths):
        Image.fromarray(
            np.random.default_rng(number).integers(256, size=(83, 97, 3), dtype="u1")
        ).save(path)

    def boxes(rows=ROWS, **columns):
        found = pd.DataFrame(rows, columns=["image", "label", "x", "y", "width", "height"])
        found = found.assign(image=np.take(paths, found["image"]), **columns)
        found.attrs["images"] = paths
        return found

    return boxes


def test_every_format_gives_the_corpus_of_the_crops(scenes, tmp_path):
    boxes = scenes()
    crops = [read_photo(path)[y : y + h, x : x + w] for path, _, x, y, w, h in boxes.to_numpy()]
    expected = Vocabulary(20, "colour", progress=False).fit_transform(crops)
    for write in voc, coco, yolo, table:
        data = write(boxes, tmp_path / write.__name__)
        corpus = Vocabulary(20, "colour", progress=False).fit_transform(data)
        assert corpus.labels.tolist() == boxes["label"].tolist()
        assert np.array_equal(corpus.words, expected.words)
        assert np.array_equal(corpus.positions, expected.positions)
        assert len(annotated_photos(data).sizes) == 3


def test_a_split_is_named_by_its_file_or_folder(scenes, tmp_path):
    split = voc(scenes(), tmp_path / "voc") / "ImageSets" / "Main" / "first.txt"
    assert annotated_photos(split).labels == ["café", "no"]
    assert [Path(path).name for path in scenes_in([split]).paths] == ["scene.0.png"]
    root = yolo(scenes(), tmp_path / "yolo")
    for data in root / "data.yaml", root / "images" / "train", root / "labels" / "train":
        assert annotated_photos(data).paths == annotated_photos(root).paths


def test_other_photos_are_not_taken_for_annotations(toys, tmp_path):
    (tmp_path / "notes.txt").write_text("12 photos of cats")
    (tmp_path / "info.json").write_text("{}")
    assert annotated_photos(tmp_path) is annotated_photos(toys / "train") is None


@pytest.mark.parametrize("write", [voc, coco])
def test_ignored_boxes_are_neither_objects_nor_background(scenes, tmp_path, write):
    photos = annotated_photos(write(scenes(ignored=[False, True, False]), tmp_path / "a"))
    assert (photos.labels, len(photos.boxes)) == (["café", "no"], 3)
    covered = np.zeros((3, 83, 97), bool)
    for number, _, x, y, width, height in ROWS:
        covered[number, y : y + height, x : x + width] = True
    windows = [path_and_box(name) for name in photos.background().paths]
    assert len({path for path, _ in windows}) == 3
    assert not any(covered[int(p[-5]), y : y + h, x : x + w].any() for p, (x, y, w, h) in windows)


@pytest.mark.parametrize("write", [voc, coco, yolo, table])
def test_faulty_boxes_and_missing_photos_are_named_and_counted(scenes, tmp_path, write):
    faulty = [(0, "no", 9, 9, 0, 9), (0, "no", 30, 9, -9, 9), (0, "no", 90, 70, 20, 20)]
    data = write(scenes([*ROWS, *faulty]), tmp_path / "a")
    next((tmp_path / "a").rglob("scene.1.png")).unlink()
    with pytest.warns(SkippedPhotoWarning) as caught:
        photos = annotated_photos(data)
    titles = sorted(str(each.message).split(":")[0] for each in caught)
    assert titles == [
        "Cut 1 boxes at their photo's edge",
        "Skipped 1 of 3 photos",
        "Skipped 2 empty boxes",
    ]
    assert all("scene." in str(each.message) for each in caught)
    assert [path_and_box(name)[1] for name in photos.paths][-1] == (90, 70, 7, 13)
    with pytest.raises(ValueError, match=r"scene\.1"):
        annotated_photos(data, strict=True)


def test_photos_elsewhere_are_named_by_their_folder_and_resized_ones_are_left_out(scenes, tmp_path):
    data = coco(scenes(), tmp_path / "a")
    moved = (tmp_path / "a" / "train2017").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="--images"):
        annotated_photos(data)
    Image.new("RGB", (83, 97)).save(moved / "scene.1.png")
    with pytest.warns(SkippedPhotoWarning, match="drawn on 97 × 83"):
        assert len(annotated_photos(data, moved)) == 2


@pytest.mark.parametrize(
    "text",
    [
        "label;bbox_x;bbox_y;bbox_width;bbox_height;image_name\nno;10,0;20;30;40;scene.0.png",
        "path,label,x_center,y_center,w,h\nscene.0.png,no,0.257732,0.481928,0.309278,0.481928",
        "image,x1,y1,x2,y2,label,difficult\nscene.0.png,10,20,40,60,no,0\nscene.0.png,1,1,9,9,no,1",
    ],
)
def test_usual_columns_of_boxes(scenes, tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert [path_and_box(x)[1] for x in annotated_photos(tmp_path / "a.csv").paths] == [
        (10, 20, 30, 40)
    ]


def test_a_box_that_cannot_be_read_is_named_by_its_line(scenes, tmp_path):
    (tmp_path / "a.csv").write_text("path,label,x,y,w,h\nscene.0.png,no,1,2,3,")
    with pytest.raises(ValueError, match="line 2 has a box that is not"):
        annotated_photos(tmp_path / "a.csv")


def test_colour_tells_hues_of_equal_grey_apart_and_sees_which_way_an_edge_runs():
    red, green = (np.full((7, 7, 3), hue, np.uint8) for hue in [(200, 60, 60), (60, 131, 60)])
    edge = np.vstack([red[:3], green[3:]])
    (of_red,), (of_green,), (across,), (down,) = (
        Colour()(image)[1] for image in (red, green, edge, edge.swapaxes(0, 1))
    )
    assert np.linalg.norm(of_red - of_green) > 50
    assert np.abs(of_red[3:]).max() < 0.1
    assert np.linalg.norm(across - down) > 10
