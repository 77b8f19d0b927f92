import json

import numpy as np
import pandas as pd
import pytest
from annotation_files import coco, table, voc
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sharedparts import SharedParts, evaluate, load, plots
from sharedparts.boxes import write_coco
from sharedparts.cli.commands import app
from sharedparts.detection.precision_recall import curves
from sharedparts.features.annotations.annotated import annotated_photos
from sharedparts.plots.canvas import offscreen


def discs(folder, count, seed):
    """Scenes with a large disc and two small ones that overlap, in colours of equal grey."""
    folder.mkdir()
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        image, path = Image.new("RGB", (200, 120), "white"), str(folder / f"{number}.png")
        large, small = int(rng.integers(40, 80)), int(rng.integers(26, 32))
        x, y = rng.integers(5, 35, 2).tolist()
        for row in [
            ("red", x, y, large, large),
            ("green", x + 90, y, small, small),
            ("green", x + 90 + small * 6 // 10, y + 1, small, small),
        ]:
            corners = *row[1:3], row[1] + row[3], row[2] + row[4]
            fill = {"red": (200, 60, 60), "green": (60, 131, 60)}[row[0]]
            ImageDraw.Draw(image).ellipse(corners, fill, "black")
            rows.append((path, *row))
        image.save(path)
    boxes = pd.DataFrame(rows, columns=["image", "label", "x", "y", "width", "height"])
    boxes.attrs["images"] = list(dict.fromkeys(boxes["image"]))
    return boxes


def by_pycocotools(truth, results):
    known = COCO(truth)
    judge = COCOeval(known, known.loadRes(str(results)), "bbox")
    judge.evaluate()
    judge.accumulate()
    names = [known.cats[number]["name"] for number in judge.params.catIds]
    return dict(zip(names, judge.eval["precision"][0, :, :, 0, -1].mean(axis=0), strict=True))


def test_average_precision_equals_pycocotools(tmp_path):
    rng, boxes = np.random.default_rng(0), discs(tmp_path / "a", 12, 0)
    boxes["ignored"] = rng.random(len(boxes)) < 0.2
    truth, sides = coco(boxes, tmp_path / "b"), ["x", "y", "width", "height"]
    photos = annotated_photos(truth)
    found = boxes.sample(2500, replace=True, random_state=0).assign(score=rng.random(2500))
    found[sides] = (found[sides] + rng.normal(0, 8, (2500, 4))).clip(lower=1).round(2)
    found["image"] = found["image"].str.replace(str(tmp_path / "a"), str(tmp_path / "b/train2017"))
    found.attrs = {}
    write_coco(found, ["green", "red"], tmp_path / "found.json", truth=truth)
    ours = {label: x.average_precision() for label, x in curves(found, photos.boxes).items()}
    assert ours == pytest.approx(by_pycocotools(truth, tmp_path / "found.json"), abs=1e-9)
    assert 0.05 < ours["green"] < ours["red"] < 0.9


def test_a_box_on_a_difficult_object_counts_neither_way(tmp_path):
    boxes = discs(tmp_path / "a", 2, 0).query("label == 'red'").assign(ignored=[True, False])
    truth = annotated_photos(voc(boxes, tmp_path / "b")).boxes
    found = boxes.assign(image=truth["image"].to_numpy(), score=[2, 1])
    assert [x.tolist() for x in curves(found, truth)["red"]] == [[1], [1]]


@pytest.mark.slow
@pytest.mark.rotating
def test_annotations_are_all_that_detection_needs(tmp_path):
    train = voc(discs(tmp_path / "a", 24, 0), tmp_path / "train")
    test = coco(discs(tmp_path / "b", 8, 1), tmp_path / "test")
    settings = {"num_warmup": 40, "num_samples": 20, "progress": False}
    SharedParts(24, 60, "colour", **settings).fit(train).save(tmp_path / "run.nc")
    run = load(tmp_path / "run.nc")
    # Among 8 photos, two missed discs would decide the result, so more photos measure it.
    many = coco(discs(tmp_path / "c", 32, 1), tmp_path / "many")
    assert min(evaluate(run, many).average_precision.values()) > 0.9
    figures = evaluate(run, test)
    write_coco(run.detect(test, threshold=-np.inf), run.classes_, tmp_path / "a.json", truth=test)
    assert figures.average_precision == pytest.approx(by_pycocotools(test, tmp_path / "a.json"))
    found = run.detect(test)
    assert len(found) == pytest.approx(len(json.loads(test.read_text())["annotations"]), abs=3)
    with offscreen():
        assert len(plots.precision_recall_curves(figures).lines) == 2
        assert plots.part_patches(run).images


def test_the_command_says_what_it_understood_and_leaves_a_test_split_out(tmp_path, capsys):
    for split, count in ("train", 3), ("test", 2):
        table(discs(tmp_path / split, count, 0), tmp_path / "set" / split)
    arguments = ["fit", str(tmp_path / "set"), "-o", str(tmp_path / "a.nc"), "--words", "99999"]
    # So many words end the fit once the data has been read.
    with pytest.warns(UserWarning, match="2 photos in held-out splits"):  # noqa: SIM117
        with pytest.raises(ValueError, match="too few to learn"):
            app(arguments)
    said = capsys.readouterr().err
    assert "Read CSV annotations of 5 photos" in said
    assert "Photos per split: test 2, train 3.\nBoxes per label: " in said
