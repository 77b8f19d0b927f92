"""The folders version_1 and so on hold files of each format. Never remake them: migrate instead."""

import json
import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import numpyro
import pytest

from sharedparts import SharedParts, evaluate, load, load_corpus
from sharedparts.estimator import results_of
from sharedparts.inference.gibbs.kernel import GibbsState
from sharedparts.inference.gradient.svi import SVIState
from sharedparts.model import shared_parts
from sharedparts.model.scoring.scorer import averaged, every_category
from sharedparts.storage.schema import STATE_NAMES, state_as_saved, state_as_used

VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = Path(__file__).parent / "version_2"
VERSION_3 = Path(__file__).parent / "version_3"
RUNS = {
    f"{folder.name}/{name}": expected
    for folder in (VERSION_1, VERSION_2, VERSION_3)
    for name, expected in json.loads((folder / "runs.json").read_text()).items()
}


def copied(corpus, num_parts, priors, reference):
    shared_parts(corpus, num_parts, priors, reference)


def tempered(corpus, num_parts, priors, reference):
    with numpyro.handlers.scale(scale=0.5):
        shared_parts(corpus, num_parts, priors, reference)


MODELS = runpy.run_path(VERSION_2 / "fitted_models.py") | {"copied": copied, "tempered": tempered}
MODELS["marks"] = runpy.run_path(VERSION_3 / "fitted_models.py")["marks"]


def path_of(name):
    return Path(__file__).parent / f"{name}.nc"


@pytest.mark.every_jax
def test_version_1_files_open_whole():
    """These files were made from drawn photos. Never remake them: migrate instead."""
    run, corpus = load(VERSION_1 / "run.nc"), load_corpus(VERSION_1 / "corpus.nc")
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    assert corpus.vocabulary == run.vocabulary_
    assert corpus.labels.tolist() == expected["labels"]
    assert int(run.assignments_.sum()) == expected["sum of assignments"]
    assert len(run.background_.corpus) == expected["background images"]
    part_mean = run.posterior_["posterior"]["part_mean"].mean(("chain", "draw"))
    np.testing.assert_allclose(part_mean, expected["part_mean"], atol=1e-6)
    np.testing.assert_allclose(run.log_likelihood(corpus), expected["log_likelihood"], atol=0.05)
    np.testing.assert_allclose(run.predict_proba(corpus), expected["probabilities"], atol=0.01)


@pytest.mark.slow
def test_a_version_1_run_extends():
    run = load(VERSION_1 / "run.nc")
    before = run.posterior_["sample_stats"]["log_joint"].values
    after = run.extend(5).posterior_["sample_stats"]["log_joint"].values
    np.testing.assert_array_equal(after[:, :-5], before)
    assert np.abs(after[:, -5:] / before[:, -1:] - 1).max() < 0.05


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
@pytest.mark.every_jax
def test_a_run_of_each_algorithm_and_model_scores_as_before_and_saves_again(name, tmp_path):
    expected, test = RUNS[name], load_corpus(path_of(name).with_name("held_out.nc"))
    stem = path_of(name).stem
    model = MODELS[stem] if stem in ("scaled", "marks") else None  # The others need none.
    load(path_of(name), model=model).save(tmp_path / "again.nc")
    for run in (load(path, model=model) for path in (path_of(name), tmp_path / "again.nc")):
        sums = {site: float(abs(x).sum()) for site, x in run.posterior_["posterior"].items()}
        assert sums == pytest.approx(expected["posterior sums"], rel=1e-5)
        assert list(run.corpus_.categories) == expected["classes"]
        assert run.diagnosis_.verdict == expected["verdict"]
        assert int(run.assignments_.sum()) == expected["sum of assignments"]
        # The release used other random numbers, so a score that needs any has Monte Carlo error.
        scores, errors = run.log_likelihood(test, return_error=True)
        scorer, order = results_of(run).scorer(), np.argsort(expected["classes"])
        released = scores
        if scorer.structure.scoring == "stock":  # The release left Laplace's error uncorrected.
            released = averaged(scorer.by_state(test, every_category(test, len(order))))[:, order]
            errors *= 0
        gaps = released - np.array(expected["log_likelihood"])[:, order]
        assert np.all(np.abs(gaps) < 2e-3 + 5 * errors)
        allowed = 1e-3 + (errors + np.abs(scores - released)).max(axis=1, keepdims=True)
        gaps = run.predict_proba(test) - np.array(expected["probabilities"])[:, order]
        assert np.all(np.abs(gaps) < allowed)
        for field, value in expected.get("priors", {}).items():
            # The settings give the same priors too, so a refit is a fit of the same model.
            for priors in (run.priors_, run.priors.for_corpus(run.corpus_)):
                np.testing.assert_allclose(getattr(priors, field), value)
        if "imputed heights" in expected:
            heights = run.impute(test, "height")["mean"]
            np.testing.assert_allclose(heights, expected["imputed heights"], atol=1e-3)
        if "detection_auc" in expected:
            negatives = test.with_observations(test.words % 3, test.positions)
            assert evaluate(run, test, negatives).detection_auc == expected["detection_auc"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(RUNS.keys() - {"version_1/added", "version_3/without_observe"})
)
@pytest.mark.rotating
def test_each_goes_on_from_where_it_stopped(name):
    path = path_of(name)
    run = load(path, model=MODELS.get(path.stem))
    field = {"nuts": "lp", "svi": "loss", "tempered": "loss"}.get(path.stem, "log_joint")
    before = run.posterior_["sample_stats"][field].values
    count, after = run.num_samples, run.extend(2).posterior_["sample_stats"][field].values
    np.testing.assert_array_equal(after[:, :-2], before)
    # An edited model's log joint includes every site, and varies far more from draw to draw.
    allowed = np.maximum(0.1 * np.abs(before[:, -1:]), 5 * before.std())
    assert np.all(np.abs(after[:, -2:] - before[:, -1:]) < allowed)
    assert after.shape[1] == count + 2
    if path.stem != "refined":  # That run's draws are thinned.
        assert run.posterior_["posterior"].sizes["draw"] == 8


@pytest.mark.slow
@pytest.mark.every_jax
def test_a_version_2_checkpoint_of_an_edited_model_is_finished(tmp_path):
    finished = load(VERSION_2 / "popular.nc")
    checkpoint = shutil.copy(VERSION_2 / "popular.checkpoint", tmp_path)
    run = SharedParts(3, model=MODELS["popular"], num_warmup=30, num_samples=6, progress=False)
    run.fit(finished.corpus_, checkpoint=checkpoint, resume=True)
    ours, theirs = (x.posterior_["warmup_sample_stats"]["log_joint"] for x in (run, finished))
    np.testing.assert_array_equal(ours[:, :4], theirs[:, :4])
    assert run.posterior_["posterior"].sizes["draw"] == 6


def test_a_version_2_run_refuses_another_function():
    with pytest.raises(ValueError, match="not the one that was fitted"):
        load(VERSION_2 / "conditioned.nc", model=lambda corpus, num_parts: shared_parts(corpus, 3))


@pytest.mark.slow
@pytest.mark.parametrize("digest_differs", [False, True])
@pytest.mark.parametrize("made_with", ["jax_0.10", "jax_0.12"])
@pytest.mark.every_jax
def test_a_run_knows_its_function_under_another_version_of_jax(
    made_with, digest_differs, monkeypatch
):
    """CI runs this under both versions. A later one may trace the function in another way."""
    if digest_differs:
        monkeypatch.setattr("sharedparts.runs.identity._digest", lambda call: "another")
        monkeypatch.setattr("sharedparts.runs.identity._environment", lambda call: "another")
    path = path_of(f"version_3/scaled_{made_with}")
    assert load(path, model=MODELS["scaled"]).num_parts_ == 3
    with pytest.raises(ValueError, match="not the one that was fitted"):
        load(path, model=partial(MODELS["scaled"], clutter_share=0.1001))


def test_every_field_of_our_samplers_states_has_a_name_in_the_schema():
    fields = {*GibbsState._fields, *SVIState._fields} - {"structure"}
    assert fields == {path.partition(".")[0] for path in STATE_NAMES}


def test_renaming_a_field_leaves_its_saved_name_as_it_is(monkeypatch):
    monkeypatch.delitem(STATE_NAMES, "draw")
    monkeypatch.setitem(STATE_NAMES, "sites", "draw")
    assert state_as_saved({"sites.part_mean": 1, "log_joint": 2}) == {"draw.part_mean": 1}
    assert state_as_used({"draw.part_mean": 1}) == {"sites.part_mean": 1}
