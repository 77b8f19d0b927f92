import numpy as np
import pytest
from scipy.stats import entropy

from sharedparts import load
from sharedparts.features.listing import PhotoList
from sharedparts.fitting.new_categories import as_narrow_as
from sharedparts.model import Corpus, simulate


@pytest.fixture(scope="module")
def newcomer():
    """Images of a new category that uses only two of the planted parts, as 3 to 1."""
    _, truth = simulate(images_per_category=16, features_per_image=30)
    rng = np.random.default_rng(1)
    parts = rng.choice(2, (10, 40), p=[0.75, 0.25])
    words = rng.multinomial(1, truth["word_probs"][parts]).argmax(axis=-1)
    shifts = rng.normal(0, 0.1, (10, 1, 2))
    positions = rng.normal(truth["part_mean"][parts] + shifts, 0.2)
    return Corpus.from_arrays(words, positions, ["new"] * 10, 12), parts, truth


@pytest.fixture(scope="module")
def grown(fitted, newcomer):
    return fitted.add_categories(newcomer[0][:4])


@pytest.mark.slow
def test_the_parts_and_old_categories_are_kept(grown, fitted, planted):
    assert grown.classes_.tolist() == [*fitted.classes_, "new"]
    assert len(fitted.classes_) == 3
    for name in ("word_probs", "part_mean", "part_cov"):
        assert grown.posterior_["posterior"][name].equals(fitted.posterior_["posterior"][name])
    scores = grown.log_likelihood(planted[1])[:, :3]
    np.testing.assert_allclose(scores, fitted.log_likelihood(planted[1]), rtol=1e-5)


@pytest.mark.slow
def test_the_new_weights_follow_their_conjugate_posterior(grown, newcomer):
    _, parts, truth = newcomer
    posterior = grown.posterior_["posterior"]
    means = posterior["part_mean"].mean(("chain", "draw")).values
    ours = np.linalg.norm(truth["part_mean"][:, None] - means, axis=-1).argmin(axis=1)
    counts = np.bincount(parts[:4].ravel(), minlength=4) + grown.priors_.alpha
    weights = posterior["part_weights"].sel(category="new")
    share = counts / counts.sum()
    np.testing.assert_allclose(weights.mean(("chain", "draw"))[ours], share, atol=0.02)
    spread = np.sqrt(share[0] * (1 - share[0]) / (counts.sum() + 1))
    assert float(weights[..., ours[0]].std()) == pytest.approx(spread, rel=0.3)


@pytest.mark.slow
def test_the_new_run_recognises_and_saves(grown, newcomer, tmp_path):
    grown.save(tmp_path / "run.nc")
    run = load(tmp_path / "run.nc")
    assert (run.predict(newcomer[0][4:]) == "new").all()
    assert run.assignments_.shape == (2, run.corpus_.num_features)
    with pytest.raises(ValueError, match="cannot be extended"):
        run.extend(5)


def test_only_weights_broader_than_the_old_categories_are_narrowed():
    old = np.array([[0.8, 0.1, 0.05, 0.05], [0.05, 0.3, 0.6, 0.05]])
    new = np.array([[0.5, 0.3, 0.18, 0.02], [0.9, 0.05, 0.03, 0.02]])
    broad, narrow = as_narrow_as(old, new)
    assert entropy(broad) == pytest.approx(entropy(old, axis=1).mean(), abs=0.02)
    assert broad.sum() == pytest.approx(1)
    assert (np.diff(broad) < 0).all()
    assert np.array_equal(narrow, new[1])


def test_a_known_category_is_refused(fitted, planted):
    with pytest.raises(ValueError, match="already has the category 'category 0'"):
        fitted.add_categories(planted[1])


@pytest.mark.slow
def test_a_mirrored_run_mirrors_its_new_photos(quick, toys):
    def photos(*labels):
        return PhotoList([str(toys / "train" / x / f"{x}_000.png") for x in labels], list(labels))

    run = quick(num_words=20, mirror=True, num_warmup=2, num_samples=2).fit(photos("car", "robot"))
    grown = run.add_categories(photos("ferry")).corpus_
    assert grown.labels.tolist() == ["car", "car", "robot", "robot", "ferry", "ferry"]
