import dataclasses

import numpy as np
import pytest
from altered_runs import altered
from scipy import stats

from sharedparts import evaluate, load
from sharedparts.features.photos import read_photo
from sharedparts.model import Corpus, simulate

REFERENCES = "reference", "reference_mean", "reference_cov"


def test_evidence_is_each_features_log_ratio(fitted, planted):
    one_state = {name: x[[0, 0]] for name, x in fitted.estimates_.items() if name not in REFERENCES}
    run, test = altered(fitted, sites=one_state, without=REFERENCES), planted[1]
    table, sites = run.explain(test), {name: x[0] for name, x in one_state.items()}

    pairs = zip(sites["part_mean"], sites["part_cov"], strict=True)
    places = np.transpose([stats.multivariate_normal(*x).pdf(test.positions) for x in pairs])
    joints = sites["part_weights"][:, None] * sites["word_probs"].T[test.words] * places
    ranked = np.argsort(-run.log_likelihood(test), axis=1)[test.image_index].T
    best, second = (joints[o, np.arange(test.num_features)] for o in ranked[:2])
    assert list(table) == ["image", "x", "y", "part", "evidence"]
    assert table["part"].tolist() == best.argmax(axis=1).tolist()
    assert table["evidence"].to_numpy() == pytest.approx(
        np.log(best.sum(1) / second.sum(1)), abs=1e-3
    )
    assert np.abs(list(table.attrs["rest"].values())).max() < 1e-2

    table = run.explain(test, between=run.classes_[[2, 0]])
    assert table["part"].tolist() == joints[2].argmax(axis=1).tolist()
    assert table["rival_part"].tolist() == joints[0].argmax(axis=1).tolist()
    ratios = np.log(joints[2].sum(1) / joints[0].sum(1))
    assert table["evidence"].to_numpy() == pytest.approx(ratios, abs=1e-3)
    margins = np.bincount(test.image_index, ratios)
    assert [*table.attrs["margin"].values()] == pytest.approx(margins, abs=1e-2)
    for wrong in run.classes_[[0, 0]], run.classes_, ["category 0", "cat"]:
        with pytest.raises(ValueError, match="two of the labels"):
            run.explain(test, between=wrong)


def test_a_photos_rows_are_in_its_pixels_and_add_up_to_its_margin(toy_run, toys):
    paths = [str(path) for path in sorted((toys / "test").glob("*/*"))[::5]]
    table, scores = toy_run.explain(paths), np.sort(toy_run.log_likelihood(paths), axis=1)
    assert list(table.attrs["label"].values()) == toy_run.predict(paths).tolist()
    for path, margin in zip(paths, scores[:, -1] - scores[:, -2], strict=True):
        rows, rest = table[table["image"] == path], table.attrs["rest"][path]
        assert rows["evidence"].sum() + rest == pytest.approx(margin, abs=1e-3)
        assert abs(rest) < 15  # Two densities of r, against hundreds of features.
        photo = read_photo(path).astype(int)
        ink = np.argwhere(np.abs(photo - photo[0, 0]).sum(axis=-1) > 60).mean(axis=0)
        assert rows[["y", "x"]].mean().to_numpy() == pytest.approx(ink, abs=12)


@pytest.mark.slow
@pytest.mark.rotating
def test_abstaining_keeps_its_rate_and_catches_foreign_images(quick, tmp_path):
    corpus = simulate(images_per_category=200, features_per_image=30)[0]
    train, test = corpus.split(0.6)
    foreign = dataclasses.replace(test, words=np.random.default_rng(0).permutation(test.words))
    quick().fit(train).save(tmp_path / "a.nc")
    run = load(tmp_path / "a.nc")
    labels, figures = run.predict(test, abstain=0.1), evaluate(run, test, foreign, abstain=0.1)
    unknown = np.array([label is None for label in labels])
    # Three standard errors of a quantile of 240 images, tried on 360.
    assert figures.abstained == unknown.mean() == pytest.approx(0.1, abs=0.075)
    assert (labels[~unknown] == run.predict(test)[~unknown]).all()
    assert figures.negatives_caught > 0.95


@pytest.mark.parametrize(
    ("rate", "message"), [(1, "a share"), ("0.1", "a share"), (0.01, "takes 99")]
)
def test_an_impossible_rate_is_refused(fitted, planted, rate, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(planted[1], abstain=rate)


@pytest.mark.slow
def test_images_without_labels_give_parts_but_no_labels(quick):
    corpus, truth = simulate(num_categories=1, images_per_category=24, features_per_image=30)
    bare = Corpus.from_arrays(corpus.words.reshape(24, 30), corpus.positions.reshape(24, 30, 2))
    run = quick().fit(bare)
    table = run.explain(bare)
    assert stats.contingency.crosstab(table["part"], truth["assignments"]).count.max(1).sum() > 700
    assert set(table.attrs["runner_up"].values()) == {None}
    assert min(table.attrs["margin"].values()) > 0
    with pytest.raises(ValueError, match="without labels"):
        run.predict(bare)
