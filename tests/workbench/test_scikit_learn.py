import copy
import itertools
import pickle
import shutil

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import logsumexp
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from sharedparts import SharedParts
from sharedparts.features.listing import find_photos
from sharedparts.features.photos import read_photo
from sharedparts.inputs.data import Reader
from sharedparts.model import Priors


def test_settings_are_parameters(fitted):
    run = clone(SharedParts(priors=Priors(alpha=0.5), model_kwargs={"a": 1})).set_params(
        num_parts=3
    )
    assert (run.get_params()["num_parts"], run.priors.alpha, is_classifier(run)) == (3, 0.5, True)
    check_is_fitted(fitted)
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(fitted))


def test_a_pickled_run_scores_alike(toy_run, toys):
    again = pickle.loads(pickle.dumps(toy_run))
    assert np.array_equal(
        again.log_likelihood(toys / "test"), toy_run.log_likelihood(toys / "test")
    )


def test_arrays_images_and_frames_give_what_their_files_do(toy_run, toys):
    paths = sorted((toys / "test").glob("*/*"))[::6]
    labels, expected = [path.parent.name for path in paths], toy_run.log_likelihood(paths)
    arrays = [read_photo(path) for path in paths]
    frame = pd.DataFrame({"file name": paths, "class": labels}, index=range(9, 9 + len(paths)))
    for data in [
        arrays,
        np.stack(arrays),
        [*map(Image.fromarray, arrays)],
        [*map(matplotlib.image.imread, paths)],
        [paths[0], *arrays[1:]],
        np.array(paths, str)[:, None],
        frame,
        frame["file name"],
    ]:
        assert np.array_equal(toy_run.log_likelihood(data), expected)
    assert np.array_equal(toy_run.log_likelihood(arrays[0]), expected[:1])
    accuracy = np.mean(toy_run.predict(paths) == labels)
    assert toy_run.score(frame) == toy_run.score(arrays, labels) == accuracy
    assert toy_run.score(arrays, labels[::-1]) < accuracy


@pytest.mark.parametrize(("shape", "dtype"), [((9, 7), "u1"), ((9, 7, 4), "u1"), ((9, 7), "u2")])
def test_grey_deep_and_transparent_arrays_are_read_as_files_are(tmp_path, shape, dtype):
    array = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    Image.fromarray(array).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        for name in find_photos([array, image, image]).paths:
            assert np.array_equal(read_photo(name), read_photo(tmp_path / "a.png"))


@pytest.mark.parametrize(
    ("data", "y", "message"),
    [
        ([np.zeros((3, 20, 20))], [0], "<photo 0> cannot be used: its shape is"),
        ([np.full((9, 9), np.nan)], [0], "NaN"),
        ([np.zeros((9, 9))], [0, 1], "1 images but 2 labels"),
        ([np.zeros((9, 9))], "labels.csv", "a label for each image"),
        ([np.zeros((9, 9))], [None], "text or a number"),
        (pd.DataFrame({"path": ["a"], "animal": ["cat"]}), None, "none called label"),
    ],
)
def test_bad_data_is_named(data, y, message):
    with pytest.raises(ValueError, match=message):
        Reader(False, False).open_with(data, y, None)


def test_shares_and_scores_of_each_image(fitted, planted):
    test, shares = planted[1], fitted.transform(planted[1])
    table = fitted.explain(test)
    expected = pd.crosstab(table["image"], table["part"], normalize="index").loc[[*test.names]]
    assert shares == pytest.approx(expected.to_numpy())
    mean = logsumexp(fitted.log_likelihood(test), axis=1) - np.log(3)
    assert fitted.score_samples(test) == pytest.approx(mean / test.lengths)


@pytest.mark.slow
def test_a_corpus_goes_through_cross_validation_and_a_pipeline(quick, fitted, planted):
    train, test = planted
    both = Reader(False, False).open([train, test], labelled=True)
    numbers = 10 - both.category_index
    halves = [(np.arange(24), np.arange(24, 48))]
    assert cross_val_score(quick(), both, numbers, cv=halves) == pytest.approx(
        fitted.score(test), abs=0.15
    )
    pipeline = make_pipeline(quick(), LogisticRegression(C=100)).fit(train, train.labels)
    assert pipeline.score(test, test.labels) > 0.6


def test_the_data_is_called_x_and_is_not_metadata(fitted):
    corpus = fitted.corpus_[:3]
    for name in "predict", "predict_proba", "score", "score_samples", "transform":
        method = getattr(fitted, name)
        np.testing.assert_array_equal(method(X=corpus), method(corpus))
    assert fitted.get_metadata_routing().score.requests.keys() == {"sample_weight"}
    assert not get_tags(fitted).input_tags.two_d_array


def test_transform_gives_frames_on_request(fitted):
    run, corpus = copy.copy(fitted).set_output(transform="pandas"), fitted.corpus_[:3]
    frame = run.transform(corpus)
    assert frame.columns.tolist() == [f"part {number}" for number in range(run.num_parts_)]
    np.testing.assert_array_equal(frame, fitted.transform(corpus))


def test_nested_parameters():
    run = SharedParts(priors=Priors(beta=2), model_kwargs={"a": 1})
    changed = clone(run).set_params(priors__alpha=0.5, model_kwargs__b=2, features__area=99**2)
    assert (changed.priors.alpha, changed.priors.beta) == (0.5, 2)
    assert changed.model_kwargs == {"a": 1, "b": 2}
    assert changed.get_params()["features__area"] == changed.features.area == 99**2
    assert SharedParts().set_params(priors__alpha=0.5).priors == {"alpha": 0.5}
    for name in "priors__alhpa", "features__alhpa":
        for each in run, SharedParts():
            with pytest.raises(ValueError, match="alhpa"):
                each.set_params(**{name: 1})


@pytest.mark.filterwarnings("ignore:The data has .* held-out splits")
@pytest.mark.parametrize("form", ["folder", "file", "frame"])
def test_labels_and_weights_given_apart_keep_the_splits(toy_run, toys, tmp_path, form):
    rows = []
    for split, photo in itertools.product(["test", "train"], sorted(toys.glob("test/*/*"))[::8]):
        path = tmp_path / "photos" / split / photo.parent.name / photo.name
        path.parent.mkdir(parents=True)
        rows.append({"path": str(shutil.copy(photo, path)), "split": split})
    frame = pd.DataFrame(rows)
    frame.to_csv(tmp_path / "list.csv", index=False)
    data = {"folder": tmp_path / "photos", "file": tmp_path / "list.csv", "frame": frame}[form]
    labels = toy_run.predict(data)
    trained_on = Reader(False, False).open_with(data, labels, None).for_use(training=True)
    assert trained_on.paths == frame["path"][3:].tolist()

    labels[0] = next(x for x in toy_run.classes_ if x != labels[0])
    assert toy_run.score(data, labels) == pytest.approx(2 / 3)
    assert toy_run.score(data, labels, sample_weight=[2, 1, 1, 9, 9, 9]) == pytest.approx(1 / 2)
