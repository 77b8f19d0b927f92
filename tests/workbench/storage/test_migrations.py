"""The files in version_1 were saved by the first release. Never remake them: migrate instead."""

import json
from pathlib import Path

import numpy as np
import numpyro
import pytest

from sharedparts import evaluate, load, load_corpus
from sharedparts.inference.gibbs.kernel import GibbsState
from sharedparts.inference.gradient.svi import SVIState
from sharedparts.model import shared_parts
from sharedparts.storage.schema import STATE_NAMES, state_as_saved, state_as_used

VERSION_1 = Path(__file__).parent / "version_1"
RUNS = json.loads((VERSION_1 / "runs.json").read_text())


def copied(corpus, num_parts, priors, reference):
    shared_parts(corpus, num_parts, priors, reference)


def tempered(corpus, num_parts, priors, reference):
    with numpyro.handlers.scale(scale=0.5):
        shared_parts(corpus, num_parts, priors, reference)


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
def test_a_run_of_each_algorithm_and_model_scores_as_before_and_saves_again(name, tmp_path):
    expected, test = RUNS[name], load_corpus(VERSION_1 / "held_out.nc")
    load(VERSION_1 / f"{name}.nc").save(tmp_path / "again.nc")
    for run in map(load, [VERSION_1 / f"{name}.nc", tmp_path / "again.nc"]):
        sums = {site: float(abs(x).sum()) for site, x in run.posterior_["posterior"].items()}
        assert sums == pytest.approx(expected["posterior sums"], rel=1e-5)
        assert run.classes_.tolist() == expected["classes"]
        assert run.diagnosis_.verdict == expected["verdict"]
        assert int(run.assignments_.sum()) == expected["sum of assignments"]
        np.testing.assert_allclose(run.log_likelihood(test), expected["log_likelihood"], atol=2e-3)
        np.testing.assert_allclose(run.predict_proba(test), expected["probabilities"], atol=1e-3)
        if "detection_auc" in expected:
            negatives = test.with_observations(test.words % 3, test.positions)
            assert evaluate(run, test, negatives).detection_auc == expected["detection_auc"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"added"}))
@pytest.mark.exhaustive
def test_each_goes_on_from_where_it_stopped(name):
    run = load(VERSION_1 / f"{name}.nc", model={"copied": copied, "tempered": tempered}.get(name))
    field = {"nuts": "lp", "svi": "loss", "tempered": "loss"}.get(name, "log_joint")
    before = run.posterior_["sample_stats"][field].values
    after = run.extend(2).posterior_["sample_stats"][field].values
    np.testing.assert_array_equal(after[:, :-2], before)
    assert np.abs(after[:, -2:] / before[:, -1:] - 1).max() < 0.1
    assert run.posterior_["posterior"].sizes["draw"] == 8


def test_every_field_of_our_samplers_states_has_a_name_in_the_schema():
    fields = {*GibbsState._fields, *SVIState._fields} - {"structure"}
    assert fields == {path.partition(".")[0] for path in STATE_NAMES}


def test_renaming_a_field_leaves_its_saved_name_as_it_is(monkeypatch):
    monkeypatch.delitem(STATE_NAMES, "draw")
    monkeypatch.setitem(STATE_NAMES, "sites", "draw")
    assert state_as_saved({"sites.part_mean": 1, "log_joint": 2}) == {"draw.part_mean": 1}
    assert state_as_used({"draw.part_mean": 1}) == {"sites.part_mean": 1}
