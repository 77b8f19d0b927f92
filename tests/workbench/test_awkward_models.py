"""Models and inputs that could get a plausible wrong answer get the right one, or a refusal."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.infer import MCMC
from scipy import special

from sharedparts import SharedParts, load
from sharedparts.inference import BlockedGibbs, UnsupportedModelError
from sharedparts.model import Corpus, log_likelihood, observe, simulate

CORPUS = simulate(
    num_parts=3, num_words=6, num_categories=2, images_per_category=4, features_per_image=12
)[0]
SITES = {
    "theta": np.array([[0.7, 0.2, 0.1], [0.1, 0.7, 0.2]]),
    "phi": np.eye(3).repeat(2, 1) * 0.47 + 0.01,
}


def topics(corpus, num_parts=3):
    with plate("category", corpus.num_categories):
        theta = sample("theta", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("part", num_parts):
        phi = sample("phi", dist.Dirichlet(jnp.ones(corpus.num_words)))
    return theta[corpus.category_index], dist.Categorical(phi)


def weighted(function):
    def model(corpus):
        theta, words = topics(corpus)
        observe(corpus, function(theta, corpus), words)

    return model


def fit(model=None, corpus=CORPUS, y=None, checkpoint=None, **settings):
    settings = {"num_warmup": 5, "num_samples": 5, "num_chains": 1, "progress": False} | settings
    run = SharedParts(None if model else 3, model=model or "author_topic", **settings)
    return run.fit(corpus, y, checkpoint=checkpoint)


def truncated(corpus):
    """NumPyro's density is +∞ when the mean is this far out of bounds."""
    with plate("part", 3):
        mean = sample("mean", dist.Uniform(jnp.full(2, -501.0), -500.0).to_event(1))
    observe(corpus, *topics(corpus), dist.TruncatedNormal(mean, 1, low=-9, high=9).to_event(1))


def impossible(corpus):
    sample("count", dist.Poisson(sample("rate", dist.Exponential())), obs=-1)
    observe(corpus, *topics(corpus))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (truncated, "site 'position' is (inf|nan)"),
        (impossible, "site 'count' is -inf"),
        (weighted(lambda theta, _: jnp.log(theta)), "not their logarithms"),
    ],
)
def test_a_density_that_is_not_finite_stops_the_fit_at_once(model, cause, monkeypatch):
    monkeypatch.setattr("sharedparts.inference.history.History.plus", None)  # No sweep is kept.
    with pytest.raises(ValueError, match=f"not finite.*{cause}"):
        fit(model)
    with pytest.raises(ValueError, match=f"not finite.*{cause}"):
        MCMC(BlockedGibbs(model), num_warmup=0, num_samples=1).run(jax.random.key(0), CORPUS)


def wide(corpus):
    with plate("image", corpus.num_images):
        tilt = sample("tilt", dist.Normal())
    logits = tilt[:, None, None] * jnp.ones((500_000, corpus.num_words))
    observe(corpus, jnp.ones(500_000), dist.Categorical(logits=logits))


def subsampled(corpus):
    with plate("readings", 100, subsample_size=2):
        sample("level", dist.Normal())
    observe(corpus, *topics(corpus))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "'readings' is subsampled"),
        (wide, "from 'tilt' differ by image"),
        (weighted(lambda x, _: deterministic("both", {"a": x})["a"]), "'both' holds a dict"),
        (weighted(lambda x, corpus: x * corpus.covariates["age"]), "'age'.*covariate"),
        (weighted(lambda x, corpus: x if x[0, 0] > 0 else 1 - x), "Python's `if`"),
    ],
)
def test_what_is_unsupported_is_refused_before_sampling(model, message, monkeypatch):
    monkeypatch.setattr("sharedparts.fitting.sampling.Chains", None)
    with pytest.raises(ValueError, match=message):
        fit(model)


def test_a_param_that_would_not_be_learned_is_refused():
    with pytest.raises(UnsupportedModelError, match="so 'boost' would keep"):
        fit(weighted(lambda theta, _: theta ** numpyro.param("boost", 1.0)))


def test_the_memory_of_an_edited_model_is_reckoned_from_its_sites(monkeypatch):
    monkeypatch.setattr("sharedparts.fitting.limits.memory_limit", lambda: 2**28)
    with pytest.raises(ValueError, match="GB of memory"):
        fit(weighted(lambda x, _: x * sample("big", dist.LogNormal().expand([10**7])).mean()))


def test_scores_follow_a_covariate_that_float32_cannot_hold():
    days = np.array([0, 1, 2])
    corpus = CORPUS[[0, 0, 0]].with_covariates(time=1_700_000_000_000 + 1000 * days)
    model = weighted(
        lambda x, c: x * jnp.exp((c.covariates["time"][:, None] - 1.7e12) / 1000 * jnp.arange(3))
    )
    shares = special.softmax(np.log(SITES["theta"][0]) + days[:, None] * np.arange(3), axis=1)
    expected = np.log(shares @ SITES["phi"])[:, CORPUS[0].words].sum(axis=1)
    np.testing.assert_allclose(log_likelihood(corpus, SITES, model=model)[:, 0], expected, 1e-5)


def test_a_covariate_that_looks_up_a_missing_row_is_refused():
    model = weighted(lambda x, corpus: x * (1 + jnp.eye(3))[corpus.covariates["lab"]])
    assert (
        np.ptp(log_likelihood(CORPUS[[0, 0]].with_covariates(lab=[1, 2]), SITES, model=model)) > 0
    )
    for use in (lambda x: log_likelihood(x, SITES, model=model), lambda x: fit(model, x)):
        with pytest.raises(ValueError, match="row 7 by the covariate 'lab'"):
            use(CORPUS.with_covariates(lab=np.arange(8) // 7 * 7))


def test_a_score_may_not_depend_on_the_other_images_that_are_scored():
    def sized(corpus):
        observe(corpus, *topics(corpus), dist.Normal(jnp.zeros(2), corpus.spread).to_event(1))

    with pytest.raises(ValueError, match=r"corpus\.spread"):
        log_likelihood(CORPUS, SITES, model=sized)


@pytest.mark.slow
@pytest.mark.rotating
def test_awkward_names_of_sites_plates_and_categories_are_saved(tmp_path):
    names = "draw", "a/b", "a.b", "theta_0", "<odd>", "caf\udce9"

    def model(corpus):
        with plate("chain", 3):
            sample("level", dist.Normal())
        for number, name in enumerate(names):
            deterministic(name, number + 0 * sample(f"x{number}", dist.Normal()))
        theta, words = topics(corpus)
        observe(corpus, theta, words)

    labels = np.array(["a", "caf\udce9"], object)[CORPUS.category_index]
    fit(model, y=labels).save(tmp_path / "run.nc")
    run = load(tmp_path / "run.nc", model=model)
    assert [run.estimates_[name][0] for name in names] == [*range(len(names))]
    assert run.posterior_["posterior"]["draw_"].shape == (1, 5)
    assert set(run.predict(CORPUS)) <= set(labels)


@pytest.mark.slow
@pytest.mark.rotating
def test_a_fit_outlives_a_checkpoint_that_cannot_be_written(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("sharedparts.fitting.checkpoints.write_groups", full_disk)
    with pytest.warns(UserWarning, match="could not be written.*No space"):
        run = fit(checkpoint=tmp_path / "checkpoint")
    np.testing.assert_array_equal(run.assignments_, fit().assignments_)


@pytest.mark.slow
@pytest.mark.rotating
def test_labels_that_have_no_evidence_are_not_given_in_silence():
    empty = Corpus.from_arrays([[2, 3], []], [np.zeros((2, 2)), []], num_words=6)
    with pytest.warns(UserWarning, match="no features"):
        assert [label is None for label in fit().predict(empty)] == [False, True]
    words = [[0] * 9, [1] * 9, [2] * 9]
    corpus = Corpus.from_arrays(words, np.zeros((3, 9, 2)), ["a", "b", "c"])
    with pytest.warns(UserWarning, match="'c' is predicted from its prior alone"):
        fit(corpus=corpus[:2], num_warmup=50).predict(corpus[2])


def test_labels_are_matched_by_name_and_by_type():
    labels = {
        name: str(label) for name, label in zip(CORPUS.names, CORPUS.category_index, strict=True)
    }
    run = fit(y=dict(reversed(labels.items())))
    assert run.corpus_.labels.tolist() == [*labels.values()]
    with pytest.raises(ValueError, match="one is text and the other a number"):
        run.score(CORPUS, CORPUS.category_index)
    with pytest.raises(ValueError, match="Several images are named"):
        run.explain([CORPUS, CORPUS])


def test_the_stages_of_the_wait_are_shown(capsys):
    fit(progress=True)
    shown = capsys.readouterr().err
    stages = "Reading the model", "starting point", "Compiling", "Sampling", "summarising"
    assert sorted(stages, key=shown.index) == [*stages]


MATRICES_PER_IMAGE = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax.numpy as jnp, numpyro.distributions as dist
from numpyro import plate, sample
from sharedparts import SharedParts
from sharedparts.model import observe, simulate

def model(corpus):
    with plate("category", corpus.num_categories):
        cov = sample("cov", dist.InverseWishart(30, jnp.eye(16)))[corpus.category_index]
    with plate("part", 16):
        words = sample("words", dist.Dirichlet(jnp.ones(corpus.num_words)))
    with plate("image", corpus.num_images):
        logits = sample("logits", dist.MultivariateNormal(jnp.zeros(16), cov))
    observe(corpus, jnp.exp(logits), dist.Categorical(words))

corpus = simulate(images_per_category=60, features_per_image=20)[0]
SharedParts(model=model, num_warmup=30, num_samples=30, progress=False).fit(corpus)
"""


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.skipif(sys.platform != "linux", reason="it confines a process to two cores")
def test_a_multivariate_normal_per_image_does_not_deadlock_two_cores():
    subprocess.run([sys.executable, "-c", MATRICES_PER_IMAGE], check=True, timeout=900)
