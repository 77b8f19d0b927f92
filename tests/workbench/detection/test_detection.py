import copy
import dataclasses
import os
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import sharedparts
from sharedparts.detection import scanning as search
from sharedparts.detection.detector import detect
from sharedparts.detection.suppression import suppress
from sharedparts.detection.thresholds import typical_scores
from sharedparts.features import SkippedPhotoWarning, Vocabulary
from sharedparts.model import Priors
from sharedparts.model.corpus import with_provenance
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.windows import ScoreMap
from sharedparts.model.structure import Structure
from sharedparts.toy_scenes.scenes import draw_scenes
from sharedparts.toys import pictures as toys

BOX = ["x", "y", "width", "height"]
# The scale at which each category is drawn, and the size of its crops.
CROPS = {"car": (0.4, (48, 44)), "robot": (1.0, (120, 130)), "steamer": (2.0, (260, 240))}


def counted_run(corpus, side=8):
    """A stand-in for a fit, with no sampling: each category's parts are the cells of a grid."""
    cells = np.clip(((corpus.positions + 0.5) * side).astype(int), 0, side - 1)
    parts = cells @ (side, 1)
    counts = np.full((corpus.num_categories, side**2, corpus.num_words), 0.01)
    np.add.at(counts, (corpus.category_index[corpus.image_index], parts, corpus.words), 1)
    means = (np.array(list(np.ndindex(side, side))) + 0.5) / side - 0.5
    estimates = {
        "part_weights": counts.sum(axis=2) / counts.sum(axis=(1, 2))[:, None],
        "word_probs": counts / counts.sum(axis=2, keepdims=True),
        "part_mean": np.broadcast_to(means, (*counts.shape[:2], 2)),
        "part_cov": np.broadcast_to(np.eye(2) / (2.5 * side) ** 2, (*counts.shape[:2], 2, 2)),
    }
    return SimpleNamespace(
        task=SimpleNamespace(corpus=corpus, priors=Priors(beta=0.01)),
        structure=Structure({}, side**2, unshared=True),
        parameters=Parameters(**{name: site[None] for name, site in estimates.items()}),
        assignments=parts[None],
        clutter=None,
        cache={},
    )


def changed(run, **attributes):
    return SimpleNamespace(**vars(run) | {"cache": {}} | attributes)


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("crops"), np.random.default_rng(0)
    for label, (scale, size) in CROPS.items():
        (folder / label).mkdir()
        for number in range(10):
            image = toys.blank(size, rng)
            toys.draw_object(image, label, np.divide(size, 2), scale, rng)
            image.save(folder / label / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def run(crops):
    return counted_run(Vocabulary(150, progress=False).fit_transform(crops))


def scene(path, objects, size=(480, 360), clutter=8):
    """Draw (label, centre, scale) on clutter, and return the boxes that the crops would have."""
    rng = np.random.default_rng(1)
    image, rows = toys.blank(size, rng), []
    toys.draw_clutter(image, clutter, rng)
    for label, centre, scale in objects:
        toys.draw_object(image, label, centre, scale * CROPS[label][0], rng)
        sides = scale * np.array(CROPS[label][1])
        rows.append((str(path), label, *(centre - sides / 2), *sides))
    image.save(path)
    return pd.DataFrame(rows, columns=["image", "label", *BOX])


def assert_finds(table, truth, least_iou):
    assert len(table) == len(truth)
    for true in truth.itertuples():
        same = table[(table["image"] == true.image) & (table["label"] == true.label)]
        boxes, box = same[BOX].to_numpy(), truth.loc[true.Index, BOX].to_numpy(float)
        ends = np.minimum(boxes[:, :2] + boxes[:, 2:], box[:2] + box[2:])
        common = (ends - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
        ious = common / (boxes[:, 2:].prod(axis=1) + box[2:].prod() - common)
        assert ious.max(initial=0) >= least_iou, true


THREE = [("car", (50, 300), 1), ("robot", (90, 100), 1), ("steamer", (330, 200), 1)]


def test_categories_of_different_sizes_get_their_labels_and_boxes(run, tmp_path):
    truth = scene(tmp_path / "a.png", [*THREE, ("car", (130, 290), 1)])
    table = detect(run, tmp_path)
    assert list(table) == ["image", "label", "score", *BOX]
    assert table["score"].is_monotonic_decreasing
    assert_finds(table, truth, 0.8)


def test_sizes_are_found_and_scores_do_not_depend_on_them(run, tmp_path):
    objects = [("robot", (70, 80), 0.75), ("robot", (320, 180), 1.9)]
    truth = scene(tmp_path / "a.png", objects)
    robots = counted_run(
        run.task.corpus[run.task.corpus.labels == "robot"].with_categories(["robot"])
    )
    table = detect(robots, tmp_path, scales=(0.7, 2.1))
    assert_finds(table, truth, 0.75)
    assert table["score"].min() > 0.7 * table["score"].max()


@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_boxes_are_in_the_upright_photo(run, tmp_path, orientation, turn):
    truth = scene(tmp_path / "upright.png", [("robot", (170, 80), 1)], size=(260, 200))
    exif = Image.Exif()
    exif[0x0112] = orientation
    with Image.open(tmp_path / "upright.png") as image:
        image.rotate(turn, expand=True).save(tmp_path / "turned.png", exif=exif)
    upright, turned = (detect(run, tmp_path / name) for name in ("upright.png", "turned.png"))
    assert_finds(upright, truth, 0.8)
    pd.testing.assert_frame_equal(turned.drop(columns="image"), upright.drop(columns="image"))


def test_objects_on_the_seams_of_tiles_are_found_once(run, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TILE_SIDE", 500)
    truth = scene(tmp_path / "a.png", [("robot", (240, 180), 1), ("car", (240, 40), 1)])
    assert_finds(detect(run, tmp_path), truth, 0.8)


def test_memory_does_not_follow_the_enlarged_area(run, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "TILE_SIDE", 400)
    cars = counted_run(run.task.corpus[run.task.corpus.labels == "car"].with_categories(["car"]))
    scene(tmp_path / "a.png", [], size=(400, 400), clutter=60)
    peaks = []
    for scale in (1, 0.4):
        tracemalloc.start()
        detect(cars, tmp_path, scales=(scale, scale), threshold=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]  # For 6.25 times the area.


def test_a_threshold_only_filters_the_candidates(run, tmp_path):
    scene(tmp_path / "a.png", THREE)
    everything = detect(run, tmp_path, threshold=-np.inf)
    middle = everything["score"].median()
    assert len(everything) > 6
    expected = everything[everything["score"] >= middle]
    pd.testing.assert_frame_equal(detect(run, tmp_path, threshold=middle), expected)


def test_empty_plain_and_tiny_photos_are_searched_and_have_no_boxes(run, tmp_path):
    scene(tmp_path / "clutter.png", [], clutter=25)
    Image.new("RGB", (300, 200), "white").save(tmp_path / "plain.png")
    Image.new("L", (1, 1)).save(tmp_path / "tiny.png")
    table = detect(run, [tmp_path, tmp_path / "tiny.png"])
    assert table.empty
    assert list(table) == ["image", "label", "score", *BOX]
    assert table.attrs["images"] == sorted(map(str, tmp_path.iterdir()))
    assert detect(run, tmp_path / "plain.png", threshold=-np.inf).empty


def test_an_unreadable_photo_is_named_and_counted(run, tmp_path):
    truth = scene(tmp_path / "good.png", THREE[1:2], size=(200, 200))
    (tmp_path / "bad.png").write_text("not a photo")
    with pytest.warns(SkippedPhotoWarning, match=r"(?s)1 of 2 photos.*bad\.png"):
        table = detect(run, tmp_path)
    assert table.attrs["images"] == [str(tmp_path / "good.png")]
    assert_finds(table, truth, 0.8)
    with pytest.raises(ValueError, match=r"bad\.png"):
        detect(run, tmp_path, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_a_file_name_need_not_be_utf8(run, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    with path.open("wb") as file:
        scene(tmp_path / "a.png", THREE[1:2], size=(200, 200))
        file.write((tmp_path / "a.png").read_bytes())
    assert detect(run, path)["image"].tolist() == [str(path)]


def test_training_photos_are_scored_as_if_new(run):
    shuffled = np.random.default_rng(0).permutation(run.task.corpus.words)
    noise = counted_run(dataclasses.replace(run.task.corpus, words=shuffled))
    remembered = typical_scores(changed(noise, assignments=None))
    assert (typical_scores(noise) < 0.5 * remembered).all()


def test_the_background_photos_themselves_get_no_boxes(run, crops):
    """The threshold is over 3 sd above their mean score, which none of ten values can be."""
    for shown, other in (("car", "robot"), ("robot", "car")):
        clutter = run.task.corpus[run.task.corpus.labels == shown]
        table = detect(changed(run, clutter=clutter), [crops / shown, crops / other])
        assert table["label"].tolist() == [other] * 10


def test_features_need_not_lie_on_a_grid(crops, tmp_path):
    corpus = Vocabulary(100, "keypoint-sift", progress=False).fit_transform(crops)
    truth = scene(tmp_path / "a.png", THREE[2:], clutter=0)
    assert_finds(detect(counted_run(corpus), tmp_path)[:1], truth, 0.8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": (2, 1)}, "smaller first"),
        ({"scales": (0, 1)}, "positive"),
        ({"scales": (1, np.inf)}, "positive"),
        ({"scales": 1}, "two"),
        ({"scales": (0.01, 1)}, "under 4 pixels"),
        ({"threshold": np.nan}, "threshold must be"),
        ({"threshold": "high"}, "threshold must be"),
        ({"photos": np.zeros((3, 9, 9, 9), np.uint8)}, "its shape is"),
    ],
)
def test_bad_arguments_are_explained(run, crops, options, message):
    with pytest.raises(ValueError, match=message):
        detect(run, **{"photos": crops} | options)


def test_runs_that_cannot_search_photos_say_why(run, crops):
    with pytest.raises(ValueError, match="no positions"):
        detect(changed(run, structure=Structure({}, 64, has_positions=False)), crops)
    with pytest.raises(ValueError, match="not this edited model's"):
        detect(changed(run, structure=Structure({}, 64, scoring="model")), crops)
    plain = with_provenance(run.task.corpus, vocabulary=None)
    with pytest.raises(ValueError, match="not made from photos"):
        detect(changed(run, task=SimpleNamespace(corpus=plain)), crops)


def test_a_peak_is_placed_between_cells():
    y, x = np.mgrid[:7, :9]
    scores = 50 - (x - 5.3) ** 2 - 2 * (y - 2.6) ** 2
    _, places = search.peaks(ScoreMap(scores, np.array([10.0, 20.0]), 6))
    np.testing.assert_allclose(places, [(10 + 6 * 5.3, 20 + 6 * 2.6)])


def test_suppression_keeps_neighbours_and_drops_nested_boxes():
    boxes = [  # Category, score, centre, side.
        (0, 9, 0, 100),
        (1, 8, 20, 30),  # Inside the first.
        (0, 7, 60, 100),  # 40% over the first.
        (0, 6, 80, 100),  # 20% over the first, and mostly over one that is gone.
    ]
    categories, scores, x, sides = np.array(boxes, float).T
    candidates = search.Candidates(categories, scores, np.c_[x, 0 * x], np.c_[sides, sides])
    before = copy.deepcopy(candidates)
    assert suppress(candidates).scores.tolist() == [9, 6]
    np.testing.assert_equal(candidates, before)


@pytest.mark.slow
def test_a_saved_fit_to_uncropped_photos_boxes_the_objects(toy_run, tmp_path):
    truth = draw_scenes(tmp_path / "scenes", num_scenes=2)
    toy_run.save(tmp_path / "run.nc")
    table = sharedparts.load(tmp_path / "run.nc").detect(tmp_path / "scenes")
    pd.testing.assert_frame_equal(table, toy_run.detect(tmp_path / "scenes"))
    # So few parts place the toys, but do not tell them apart.
    assert_finds(table.assign(label="toy"), truth.assign(label="toy"), 0.5)


@pytest.mark.slow
def test_a_default_fit_finds_every_toy_and_nothing_else(tmp_path):
    sharedparts.draw_toys(tmp_path, num_test=0)
    fitted = sharedparts.SharedParts(progress=False)
    fitted.fit(tmp_path / "train", background=tmp_path / "background" / "train")
    scales = (0.7, 1.6)
    truth = draw_scenes(tmp_path / "scenes", num_scenes=10, num_objects=4, scales=scales, seed=1)
    draw_scenes(tmp_path / "empty", num_scenes=10, num_objects=0, clutter=60, seed=2)
    assert set(truth["label"]) == set(toys.CATEGORIES)
    assert_finds(
        fitted.detect([tmp_path / "scenes", tmp_path / "empty"], scales=scales), truth, 0.7
    )
