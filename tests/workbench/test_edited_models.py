"""An edited model goes through the whole estimator, and is never answered for as another."""

import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import sharedparts
from sharedparts import load, plots
from sharedparts.inference import describe_moves
from sharedparts.model import Corpus, log_likelihood, observe, simulate
from sharedparts.plots.canvas import offscreen

pytestmark = pytest.mark.slow

SPREAD = [0.3]


def drifting(corpus, num_parts, pull=1.0):
    """Each image lies where its covariate says, give or take a shift of its own."""
    slope = numpyro.sample("slope", dist.Laplace(0, pull))
    with numpyro.plate("category", corpus.num_categories):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(num_parts)))
    with numpyro.plate("part", num_parts):
        words = numpyro.sample("words", dist.Dirichlet(jnp.full(corpus.num_words, 0.3)))
        mean = numpyro.sample("mean", dist.Normal(jnp.zeros(2), 2).to_event(1))
    with numpyro.plate("image", corpus.num_images):
        prior = dist.Normal(slope * corpus.covariates["time"][:, None] * jnp.ones(2), SPREAD[0])
        shift = numpyro.sample("shift", prior.to_event(1))
    place = dist.Normal(shift[:, None] + mean, 0.2).to_event(1)
    observe(corpus, weights[corpus.category_index], dist.Categorical(words), place)


@pytest.fixture(scope="module")
def corpora():
    corpus, _ = simulate(images_per_category=16, features_per_image=30)
    time = np.random.default_rng(0).normal(size=len(corpus))
    moved = corpus.positions + 0.5 * time[corpus.image_index, None]
    return corpus.with_observations(corpus.words, moved).with_covariates(time=time).split(0.5)


@pytest.fixture(scope="module")
def run(quick, corpora):
    return quick(model=drifting, model_kwargs={"pull": 2.0}, num_samples=100).fit(corpora[0])


def test_auto_takes_the_blocked_sampler_and_the_slope_is_found(run, fitted):
    assert (run.inference_, fitted.inference_) == ("blocked", "gibbs-em")
    moves = describe_moves(run.posterior_).set_index("sites")["move"]
    assert (moves["weights"], moves["slope"]) == ("Dirichlet draw", "slice sampling")
    slope = run.posterior_["posterior"]["slope"]
    assert abs(slope.mean() - 0.5) < 3 * slope.std() < 0.25
    assert run.estimates_.keys() >= {"slope", "weights", "words", "mean"}


def test_scores_are_the_models_own(run, corpora):
    test = corpora[1]
    scores = run.log_likelihood(test)
    np.testing.assert_allclose(
        scores, log_likelihood(test, run.estimates_, model=drifting, pull=2.0), atol=1e-2
    )
    backwards = test.with_covariates(time=-test.covariates["time"])
    assert (scores - run.log_likelihood(backwards)).mean() > 5
    assert np.mean(run.predict(test) == test.labels) > 0.7
    np.testing.assert_allclose(run.predict_proba(test).sum(axis=1), 1)
    with pytest.raises(ValueError, match="covariate 'time'"):
        run.predict(simulate()[0])
    with pytest.raises(ValueError, match="Pass model= too"):
        log_likelihood(test, run.estimates_)


def test_what_cannot_be_done_is_refused(run):
    with pytest.raises(ValueError, match="not this edited model's"):
        run.detect("anything.png")


def test_a_copy_of_a_category_gets_that_categorys_weights(run):
    first = run.corpus_[run.corpus_.category_index == 0]
    copy = Corpus.from_arrays(
        *(np.split(x, first.offsets[1:-1]) for x in (first.words, first.positions)),
        ["copy"] * len(first),
        first.num_words,
    )
    more = run.add_categories(copy.with_covariates(time=first.covariates["time"]))
    weights = more.posterior_["posterior"]["weights"].mean(["chain", "draw"])
    np.testing.assert_allclose(weights.sel(category="copy"), weights[0], atol=0.03)


def test_a_saved_run_needs_its_own_function_and_then_goes_on(run, quick, corpora, tmp_path):
    run.save(path := tmp_path / "run.nc")
    with pytest.raises(ValueError, match=r"load\(path, model=\.\.\.\)"):
        load(path).predict(corpora[1])
    loaded = load(path, model=drifting)
    assert loaded.model_kwargs == {"pull": 2.0}
    assert loaded.posterior_.identical(run.posterior_)
    np.testing.assert_array_equal(loaded.log_likelihood(corpora[1]), run.log_likelihood(corpora[1]))
    longer = quick(model=drifting, model_kwargs={"pull": 2.0}, num_samples=110).fit(corpora[0])
    loaded.progress = False
    assert loaded.extend(10).posterior_["posterior"].equals(longer.posterior_["posterior"])


def test_a_function_that_has_changed_is_noticed(run, quick, corpora, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run.save(tmp_path / "run.nc")
    again, checkpoint = quick(model=drifting, model_kwargs={"pull": 2.0}), tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr("sharedparts.fitting.checkpoints.Checkpoint.write_if_due", interrupt)
        with pytest.raises(KeyboardInterrupt):
            again.fit(corpora[0], checkpoint=checkpoint)
    monkeypatch.setitem(globals(), "SPREAD", [0.4])
    with pytest.raises(ValueError, match="the function has changed"):
        again.fit(corpora[0], checkpoint=checkpoint, resume=True)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        load(tmp_path / "run.nc", model=drifting)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        run.predict(corpora[1])


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_and_prior_sensitivity(run):
    tree = run.to_arviz(log_likelihood=True, log_prior=True)
    slope = tree["posterior"]["slope"].values
    np.testing.assert_allclose(tree["log_prior"]["slope"], -abs(slope) / 2 - np.log(4), atol=1e-5)
    own = run.log_likelihood(run.corpus_)[np.arange(len(run.corpus_)), run.corpus_.category_index]
    assert 0 < own.sum() - arviz_stats.loo(tree).elpd < 150  # About one nat for each parameter.
    assert (
        arviz_stats.psense_summary(tree, var_names="slope", prior_var_names="slope")["prior"].item()
        < 0.05
    )


def test_the_plots_and_the_report(run, corpora, tmp_path):
    with offscreen():
        axes = plots.category_parts(run)
        assert all(ax.patches for ax in np.ravel(axes)[:3])
    sharedparts.write_report(run, tmp_path / "report.html", test=corpora[1])
    assert "custom:drifting" in (tmp_path / "report.html").read_text()


def test_a_model_that_ignores_the_category_refuses_to_predict(quick, planted):
    def blind(corpus, num_parts):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(num_parts)))
        with numpyro.plate("part", num_parts):
            words = numpyro.sample("words", dist.Dirichlet(jnp.ones(corpus.num_words)))
        observe(corpus, weights, dist.Categorical(words))

    run = quick(model=blind).fit(planted[0])
    assert np.ptp(run.log_likelihood(planted[1]), axis=1).max() < 1e-4
    with pytest.raises(ValueError, match="whatever its category"):
        run.predict(planted[1])


@pytest.mark.parametrize("inference", ["blocked", "nuts", "svi"])
@pytest.mark.rotating
def test_positions_with_three_axes(quick, inference):
    corpus, truth = simulate(num_parts=2, images_per_category=4, features_per_image=25)
    heights = np.random.default_rng(0).normal(2 * truth["assignments"], 0.2)
    corpus = corpus.with_observations(corpus.words, np.column_stack([corpus.positions, heights]))
    run = quick(num_parts=2, reference=False, inference=inference, num_chains=1).fit(corpus)
    found = run.posterior_["posterior"]["part_mean"].sel(axis="z").mean(["chain", "draw"])
    np.testing.assert_allclose(np.sort(found), [0, 2], atol=0.1)
    assert np.isfinite(run.log_likelihood(corpus)).all()
