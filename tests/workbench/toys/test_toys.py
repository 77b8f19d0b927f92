from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sharedparts.features import DenseSift
from sharedparts.toys.pictures import CATEGORIES, blank, draw_clutter, draw_object, draw_toys
from sharedparts.toys.shapes import RECIPES


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    return folder, draw_toys(folder, num_train=2, num_test=1)


def inked_box(image):
    pixels = np.asarray(image)
    rows, columns = np.nonzero((pixels != pixels[0, 0]).any(axis=-1))
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def test_the_truth_lists_every_picture_of_a_toy(drawn):
    folder, truth = drawn
    for split, count in {"train": 2, "test": 1}.items():
        rows = truth[truth.split == split]
        assert set(rows.path) == set(map(str, (folder / split).glob("*/*.png")))
        assert Counter(rows.label) == dict.fromkeys(CATEGORIES, count)
        assert [Path(path).parent.name for path in rows.path] == list(rows.label)
        assert len(list((folder / "background" / split).glob("*.png"))) == 2 * count


def test_the_true_box_is_where_the_ink_is(drawn):
    for row in drawn[1].itertuples():
        with Image.open(row.path) as image:
            box = inked_box(image)
        np.testing.assert_allclose(box, (row.left, row.top, row.width, row.height), atol=2)
        assert abs(row.left + row.width / 2 - row.x) < 8
        assert abs(row.top + row.height / 2 - row.y) < 8


def test_dense_sift_finds_features_only_on_the_toy(drawn):
    for row in drawn[1].itertuples():
        with Image.open(row.path) as image:
            points, _ = DenseSift()(np.asarray(image))
        assert len(points) > 100
        assert (np.abs(points - (row.x, row.y)) < 80).all()


def test_every_part_is_shared_and_no_two_toys_are_alike():
    assert set(Counter(part for recipe in RECIPES.values() for part in recipe).values()) == {2}
    assert len(set(RECIPES.values())) == len(CATEGORIES)


def test_a_seed_fixes_the_pictures_and_no_picture_repeats(drawn, tmp_path):
    def contents(truth):
        return [Path(path).read_bytes() for path in truth.path]

    first = contents(drawn[1])
    assert len(set(first)) == len(first)
    assert set(contents(draw_toys(tmp_path, num_train=1, num_test=0))) < set(first)
    assert not set(contents(draw_toys(tmp_path, num_train=1, num_test=0, seed=1))) & set(first)


def test_scale_multiplies_the_box():
    def size(scale):
        rng = np.random.default_rng(0)
        return np.array(draw_object(blank((400, 400), rng), "ferry", (200, 200), scale, rng)[2:])

    np.testing.assert_allclose(size(2.0), 2 * size(1.0), rtol=0.04)


def test_clutter_marks_the_picture():
    rng = np.random.default_rng(0)
    image = blank((200, 100), rng)
    assert len(image.getcolors()) == 1
    draw_clutter(image, 5, rng)
    assert len(image.getcolors(20_000)) > 5


def test_an_unknown_toy_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="no toy called 'yak'"):
        draw_object(blank((9, 9), rng), "yak", (0, 0), 1, rng)
