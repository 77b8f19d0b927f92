import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sharedparts.boxes import plot_boxes, save_drawings, write_coco
from sharedparts.plots.canvas import offscreen
from sharedparts.toy_scenes.scenes import draw_scenes


def table_of(paths, labels=("cat",)):
    """Photos at the paths, with boxes in the first only."""
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        Image.new("RGB", (120, 80), "grey").save(path)
    rows = [(str(paths[0]), label, 3.5, -4.0, 10.0, 50.0, 30.0) for label in labels]
    table = pd.DataFrame(rows, columns=["image", "label", "score", "x", "y", "width", "height"])
    table.attrs["images"] = list(map(str, paths))
    return table


def test_a_plot_shows_boxes_in_pixels_and_labels_as_typed(tmp_path):
    table = table_of([tmp_path / "a.png"], [r"$\nonsense$"])
    with offscreen():
        ax = plot_boxes(table, tmp_path / "a.png")
    ax.figure.savefig(tmp_path / "plot.png")
    assert ax.patches[0].get_bbox().bounds == (-4, 10, 50, 30)
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 120), (80, 0))
    assert ax.texts[0].get_text() == r"$\nonsense$ 3.5"
    with pytest.raises(ValueError, match="not among"):
        plot_boxes(table, tmp_path / "plot.png")


def test_drawings_neither_clash_nor_replace_a_photo(tmp_path):
    paths = [tmp_path / name for name in ("a.png", "A.jpg", "more/a.png", "a.boxes.png")]
    table = table_of(paths)
    before = [path.read_bytes() for path in paths]
    drawings = save_drawings(table, tmp_path)
    assert len({path.name.lower() for path in drawings}) == len(paths)
    assert [path.read_bytes() for path in paths] == before

    def has_colour(path):
        with Image.open(path) as image:
            return np.ptp(np.array(image.convert("RGB")), axis=2).any()

    assert list(map(has_colour, drawings)) == [True, False, False, False]


@pytest.mark.parametrize(
    ("names", "image_id"),
    [(["000139.png", "7.png"], 139), (["139.png", "b.png"], 1), (["07.png", "7.png"], 1)],
)
def test_coco_results(tmp_path, names, image_id):
    table = table_of([tmp_path / name for name in names])
    write_coco(table, np.array(["bus", "cat"]), tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text()) == [
        {
            "image_id": image_id,
            "category_id": 2,
            "bbox": [-4, 10, 50, 30],
            "score": 3.5,
            "file_name": str(tmp_path / names[0]),
            "category_name": "cat",
        }
    ]


def test_no_boxes_are_an_empty_coco_list(tmp_path):
    write_coco(table_of([tmp_path / "a.png"], []), ["cat"], tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text()) == []


def test_a_drawn_scenes_boxes_hold_all_of_its_ink(tmp_path):
    truth = draw_scenes(tmp_path, num_scenes=1, num_objects=4, clutter=0, scales=(0.7, 1.5))
    with Image.open(truth.attrs["images"][0]) as image:
        pixels = np.array(image)
    ink = (pixels != pixels[0, 0]).any(axis=2)
    for box in truth.itertuples():
        inside = ink[box.y : box.y + box.height, box.x : box.x + box.width]
        assert inside.mean() > 0.3
        inside[:] = False
    assert not ink.any()
    with pytest.raises(ValueError, match="room for"):
        draw_scenes(tmp_path, num_objects=50)
