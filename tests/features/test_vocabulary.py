import json
import pickle
import threading
import tracemalloc
from pathlib import Path

import joblib
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from sharedparts import load_corpus, save_corpus
from sharedparts.features import DenseSift, SkippedPhotoWarning, Vocabulary, photos
from sharedparts.features.arrays import resized
from sharedparts.features.quantisation import sample_descriptors


def small(features="dense-sift", **options):
    return Vocabulary(**{"num_words": 8, "features": features, "progress": False, **options})


def brightest_pixel(image):
    y, x = np.unravel_index(image.sum(axis=2).argmax(), image.shape[:2])
    return [(x, y)], [image[y, x]]


def through_json(vocabulary, **options):
    settings = json.loads(json.dumps(vocabulary.settings()))
    return Vocabulary.restore(settings, vocabulary.centres_.tolist(), **options)


def test_a_folder_becomes_a_labelled_corpus(folder):
    vocabulary = small()
    corpus = vocabulary.fit_transform(folder)
    assert corpus.labels.tolist() == ["bus", "bus", "cat", "cat"]
    assert corpus.names == tuple(map(str, sorted(folder.glob("*/*.png"))))
    assert corpus.image_sizes.tolist() == [[120, 90]] * 4
    assert set(corpus.words) == set(range(8))
    assert corpus.vocabulary == vocabulary

    for unlabelled in (folder / "cat", corpus.names[2:]):
        cats = vocabulary.transform(unlabelled)
        assert cats.categories == ()
        np.testing.assert_array_equal(cats.words, corpus[2:].words)


def test_positions_are_from_the_centre_in_units_of_root_area(tmp_path):
    image = np.zeros((200, 800, 3), np.uint8)
    image[20:22, 700:702] = 255
    Image.fromarray(image).save(tmp_path / "dot.png")
    corpus = small(brightest_pixel, num_words=1).fit_transform(tmp_path, mirror=True)
    np.testing.assert_allclose(corpus.positions * 400, [(301, -79), (-301, -79)])
    assert corpus.names[0] == corpus.names[1]


def test_small_photos_are_enlarged_at_most_twofold(folder):
    vocabulary = small().fit(folder)
    assert vocabulary.resize_factor(800, 200) == 0.5
    assert vocabulary.resize_factor(100, 40) == 2


@pytest.mark.slow
def test_one_seed_gives_one_vocabulary_under_any_backend(folder):
    expected = small().fit(folder)
    for config in ({"n_jobs": 1}, {"n_jobs": 3}, {"backend": "loky", "n_jobs": 2}):
        with joblib.parallel_config(**config):
            assert small().fit_transform(folder).vocabulary == expected
    assert small(random_state=1).fit(folder) != expected


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_photos_are_described_in_parallel_by_default(folder):
    pair = threading.Barrier(2, timeout=60)

    def waits_for_another(image):
        pair.wait()
        return brightest_pixel(image)

    assert small(waits_for_another, num_words=2).fit(folder).centres_.shape == (2, 3)


def test_refitting_leaves_earlier_corpora_alone(folder):
    vocabulary = small()
    corpus = vocabulary.fit_transform(folder)
    before = pickle.loads(pickle.dumps(vocabulary))
    vocabulary.fit(folder / "cat")
    assert corpus.vocabulary == before != vocabulary
    assert hash(corpus.vocabulary) == hash(before)


def test_restoring_keeps_the_feature_settings(folder):
    vocabulary = small(DenseSift(step=np.int64(9), sizes=(3, 6))).fit(folder)
    restored = through_json(vocabulary)
    assert (restored, hash(restored)) == (vocabulary, hash(vocabulary))
    expected = vocabulary.transform(folder).words
    np.testing.assert_array_equal(restored.transform(folder).words, expected)
    assert Vocabulary.restore(small().fit(folder).settings(), vocabulary.centres_) != vocabulary
    with pytest.raises(ValueError, match="Leave features out"):
        through_json(vocabulary, features="keypoint-sift")


def test_a_users_function_is_needed_again_only_for_photos(folder):
    vocabulary = small(brightest_pixel, num_words=2).fit(folder)
    assert through_json(vocabulary) == vocabulary
    with pytest.raises(ValueError, match=r"brightest_pixel.*load\(path, features="):
        through_json(vocabulary).transform(folder)
    again = through_json(vocabulary, features=brightest_pixel).transform(folder)
    np.testing.assert_array_equal(again.words, vocabulary.transform(folder).words)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": "sift"}, "Choose from dense-sift"),
        ({"features": DenseSift}, "must be an instance"),
        ({"features": lambda image: image}, "must return points"),
        ({"features": lambda image: ([(0, 0)], [[1], [2]])}, "must return points"),
        ({"features": lambda image: ([(0, 0)], [[np.nan]])}, "NaN"),
        ({"num_words": 0}, "num_words must be"),
        ({"num_words": 10**5}, "too few to learn"),
    ],
)
def test_mistakes_are_explained(folder, options, cause):
    with pytest.raises(ValueError, match=cause):
        small(**options).fit(folder)


def test_transform_needs_fit(folder):
    with pytest.raises(ValueError, match="Call fit"):
        small().transform(folder)


def test_bad_photos_are_named_once_and_change_nothing_else(folder):
    clean = small().fit_transform(folder)
    (folder / "bus/00.png").write_bytes((folder / "bus/0.png").read_bytes()[:500])
    (folder / "bus/phone.heic").write_bytes(b"ftypheic")
    (folder / "cat/empty.jpg").touch()
    Image.new("RGB", (99, 99), "grey").save(folder / "cat/plain.png")
    with pytest.warns(SkippedPhotoWarning, match="Skipped 4 of 8 photos") as caught:
        messy = small().fit_transform(folder)
    [warning] = caught
    for cause in ("00.png: it cannot", "HEIC format", "empty.jpg: it is", "plain.png: it has no"):
        assert cause in str(warning.message)
    assert (messy.names, messy.vocabulary) == (clean.names, clean.vocabulary)
    np.testing.assert_array_equal(messy.labels, clean.labels)
    with pytest.raises(ValueError, match=r"(00\.png|phone\.heic|empty\.jpg|plain\.png): "):
        small(strict=True).fit(folder)


def test_a_category_left_without_photos_is_an_error(folder):
    (folder / "dog").mkdir()
    (folder / "dog/a.jpg").touch()
    with pytest.raises(ValueError, match=r"category 'dog'.*\n.*a\.jpg"):
        small().fit(folder)
    with pytest.raises(ValueError, match="no usable photo"):
        small().fit(folder / "dog")


def test_the_pixel_limit_is_checked_before_any_photo_is_described(folder, monkeypatch):
    monkeypatch.setattr(photos, "MAX_PIXELS", 20_000)
    Image.new("RGB", (200, 200)).save(folder / "cat/last.png")
    described = []
    with pytest.raises(ValueError, match=r"last\.png is over the limit"):
        small(described.append).fit(folder)
    assert described == []


def test_progress_goes_to_standard_error(folder, capsys):
    small(progress=True).fit(folder)
    printed = capsys.readouterr()
    assert (printed.out, "4/4" in printed.err) == ("", True)


def test_the_sample_is_uniform_bounded_and_independent_of_order():
    def batches(order):
        return (np.full((1000, 64), index, np.float32) for index in order)

    tracemalloc.start()
    sample = sample_descriptors(batches(range(200)), 2000, seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * sample.nbytes  # The stream is 100 times the sample.
    np.testing.assert_allclose(np.bincount(sample[:, 0].astype(int) // 50), 500, rtol=0.15)
    np.testing.assert_array_equal(sample, sample_descriptors(batches(range(200)[::-1]), 2000, 0))


@pytest.mark.parametrize("features", [DenseSift(), DenseSift(step=7, sizes=(8,), border=0)])
def test_tiles_give_the_words_of_the_whole_scene(folder, draw, features):
    vocabulary, scene = small(features).fit(folder), draw(width=1000, height=500)
    words, points = vocabulary.words_in(scene)
    whole_points, descriptors = features(scene)
    order = np.lexsort(points.T)
    np.testing.assert_array_equal(points[order], whole_points)
    assert np.mean(words[order] == cdist(descriptors, vocabulary.centres_).argmin(axis=1)) > 0.999


def test_words_in_refuses_other_arrays(folder):
    with pytest.raises(ValueError, match="uint8 RGB or grey"):
        small().fit(folder).words_in(np.zeros((50, 50, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("features", ["dense-sift", "keypoint-sift", "affine-sift"])
def test_words_tell_real_categories_apart(real_data, features):
    kinds = ["Faces_easy", "Motorbikes", "car_side", "dalmatian"]
    paths = [path for kind in kinds for path in (real_data / "caltech16/train" / kind).iterdir()]
    corpus = small(features, num_words=100).fit_transform(sorted(paths))
    labels = np.array([Path(name).parent.name for name in corpus.names])
    counts = np.array([np.bincount(corpus[m].words, minlength=100) for m in range(len(corpus))])
    totals = np.array([counts[::2][labels[::2] == kind].sum(axis=0) + 1 for kind in kinds])
    scores = counts[1::2] @ np.log(totals / totals.sum(axis=1, keepdims=True)).T
    assert np.mean(np.take(kinds, scores.argmax(axis=1)) == labels[1::2]) > 0.75


@pytest.mark.parametrize(("size", "dithered"), [((100, 40), True), ((200, 200), False)])
def test_only_small_photos_have_their_grid_positions_dithered(tmp_path, size, dithered):
    image = np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)
    Image.fromarray(image).save(tmp_path / "noise.png")
    vocabulary = small(DenseSift(min_contrast=0))
    corpus = vocabulary.fit_transform(tmp_path)
    working = resized(image, vocabulary.resize_factor(*size))
    words, grid = vocabulary.words_in(working)
    points = corpus.positions * np.sqrt(working.size) + (np.array(working.shape[::-1]) - 1) / 2

    np.testing.assert_array_equal(corpus.words, words)
    assert np.abs(points - grid).max() == pytest.approx(3 if dithered else 0, abs=0.1)
    np.testing.assert_array_equal(vocabulary.transform(tmp_path).positions, corpus.positions)


@pytest.mark.parametrize("backend", ["multiprocessing", "sequential"])
def test_any_of_joblibs_backends_gives_the_same_words(folder, backend):
    vocabulary = Vocabulary(10, progress=False).fit(folder)
    with joblib.parallel_config(backend=backend, n_jobs=1):  # Forking beside JAX can deadlock.
        words = vocabulary.transform(folder).words
    np.testing.assert_array_equal(words, vocabulary.transform(folder).words)


def test_descriptors_have_two_halves_and_their_projection_survives_a_file(toys, tmp_path):
    vocabulary = Vocabulary(features="dense-sift", descriptors=True, progress=False)
    corpus = vocabulary.fit_transform(toys / "test")
    assert corpus.words is None
    lengths = np.linalg.norm(corpus.descriptors.reshape(-1, 2, 48), axis=-1)
    assert np.allclose(lengths, [1, 0.4], atol=1e-4)
    save_corpus(corpus, tmp_path / "a.nc")
    again = load_corpus(tmp_path / "a.nc").vocabulary.transform(toys / "test")
    assert np.array_equal(again.descriptors, corpus.descriptors)


def test_photos_too_many_to_keep_give_the_same_corpus(toys, monkeypatch):
    once = Vocabulary(20, progress=False).fit_transform(toys / "test", mirror=True)
    monkeypatch.setattr("sharedparts.features.vocabulary._MOST_KEPT_BYTES", 10**6)
    twice = Vocabulary(20, progress=False).fit_transform(toys / "test", mirror=True)
    assert np.array_equal(once.words, twice.words)
