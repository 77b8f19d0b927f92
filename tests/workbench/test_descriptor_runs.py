import numpy as np
import pytest
from parts import keypoint_scores
from sklearn.metrics import adjusted_rand_score

from sharedparts import SharedParts, load, plots, write_report
from sharedparts.estimator import results_of
from sharedparts.inference import describe_moves
from sharedparts.model import Corpus, descriptor_parts
from sharedparts.runs.settings import needs_descriptors


def planted_looks(count=40, length=60):
    """Three parts and one of clutter. Two categories differ in the second half of the looks."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    parts, flips = rng.integers(-3, 3, (count, length)).clip(-1), rng.integers(2, size=count)
    looks = np.tile(rng.normal(0, 2, (4, 20)), (2, 1, 1))
    looks[:, :3, 10:] += rng.normal(0, 0.2, (2, 3, 10))
    places = rng.normal(np.array([[-1, -0.5], [0.2, 0], [0.8, 0.7]])[parts], 0.15)
    places = np.where(parts[..., None] < 0, rng.uniform(-1.5, 1.5, places.shape), places)
    places[..., 0] *= 1 - 2 * flips[:, None]
    descriptors = rng.normal(looks[labels[:, None], parts], 0.7)
    return Corpus.from_arrays(None, places, labels, descriptors=descriptors), parts, flips


def test_a_copy_of_the_model_gets_descriptors_too():
    def copied(corpus, num_parts):
        descriptor_parts(corpus, num_parts, flip=False)

    assert needs_descriptors(SharedParts(model=copied))
    assert not needs_descriptors(SharedParts(model=lambda corpus: corpus.covariates["age"]))


@pytest.mark.slow
def test_planted_parts_flips_and_looks_are_found_and_kept(tmp_path):
    corpus, parts, flips = planted_looks()
    settings = {"model_kwargs": {"num_clutter": 1}, "num_chains": 4, "progress": False}
    run = SharedParts(3, model="descriptor-parts", num_samples=200, **settings).fit(corpus[:30])
    table = run.explain(corpus[30:])
    assert adjusted_rand_score(parts[30:].ravel(), table["part"]) > 0.99
    assert ((table["part"] == -1) == (parts[30:].ravel() == -1)).mean() > 0.99
    assert (run.predict(corpus[30:]) == corpus.labels[30:]).all()
    assert run.estimates_["look_sd"] == pytest.approx(0.7, abs=0.02)
    found = run.posterior_["posterior"]["flip"].values
    assert (found == flips[:30]).all() or (found != flips[:30]).all()
    assert run.diagnosis_.verdict == "converged"
    assert "normal draw" in describe_moves(run.posterior_).set_index("sites")["move"]["part_look"]

    run.save(tmp_path / "a.nc")
    loaded = load(tmp_path / "a.nc")
    for name, draws in results_of(run).history.draws().items():
        assert np.array_equal(results_of(loaded).history.draws()[name], draws)
    assert loaded.explain(corpus[30:]).equals(table)
    assert loaded.extend(4).posterior_["posterior"].sizes["draw"] == 204
    tree = run.to_arviz(posterior_predictive=True)
    made, seen = (tree[group]["descriptor"] for group in ("posterior_predictive", "observed_data"))
    assert float(made.std()) == pytest.approx(float(seen.std()), rel=0.02)
    assert len(plots.explanation(run, corpus[31])[1].patches) == 3
    write_report(run, tmp_path / "a.html", test=corpus[30:])
    assert "Used by 2 of 2 categories" in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.rotating
def test_parts_of_birds_follow_their_keypoints(real_data):
    run = SharedParts(model="descriptor_parts", progress=False).fit(real_data / "birds" / "train")
    table = run.explain(real_data / "birds" / "test")
    assert keypoint_scores(real_data, table)["NMI"] > 68
    assert np.mean([label in path for path, label in table.attrs["label"].items()]) > 0.96
