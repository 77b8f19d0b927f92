"""An argument, site or column is honoured or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import logsumexp

from sharedparts import SharedParts
from sharedparts.inference import BlockedGibbs, Move, starting_point
from sharedparts.model import Corpus, observe, shared_parts
from sharedparts.model.corpus import with_features


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "lda", "reference": True}, "no reference positions"),
        ({"features": "colour"}, "describe photos"),
        ({"priors": {"reference_cov_scale": 2}}, "does not use the prior reference_cov_scale"),
        ({"priors": {"alpha": pd.Series([1.0] * 4)}}, "not matched by name"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(quick, planted, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(planted[0].to_frame())


def test_what_a_sampler_would_ignore_is_refused(planted):
    with pytest.raises(ValueError, match="has a mode"):
        BlockedGibbs(shared_parts, moves=[Move("stay", "part_mean", print, mode=print)])
    with pytest.raises(ValueError, match="No starting point"):
        starting_point(
            lambda corpus: numpyro.sample("x", dist.Normal()), jax.random.key(0), planted[0]
        )


def test_new_observations_do_not_keep_the_old_marks():
    corpus = Corpus.from_arrays([[0, 1]], [np.eye(2)], marks={"size": [[1.0, 2.0]]})
    assert np.isnan(corpus.with_observations([1, 0], np.eye(2)).marks["size"]).all()
    again = corpus.with_observations([1, 0], np.eye(2), marks={"size": [5, 6]})
    assert again.marks["size"].tolist() == [5, 6]


def test_an_empty_image_has_no_score_per_feature(fitted, planted):
    test = with_features(planted[1], planted[1].image_index > 0)
    assert np.isnan(fitted.score_samples(test)).tolist() == [True] + [False] * (len(test) - 1)


@pytest.mark.slow
def test_loo_integrates_the_weights_of_lda_out(quick, planted):
    corpus = planted[0]
    tree = quick(num_parts=3, model="lda", num_samples=4).fit(corpus).to_arviz(log_likelihood=True)
    counts = np.array([np.bincount(corpus[m].words, minlength=12) for m in range(len(corpus))])
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 100_000)
    words = tree["posterior"]["word_probs"].values[0, 0]
    expected = logsumexp(np.log(weights @ words) @ counts.T, 0, 1 / len(weights))
    found = tree["log_likelihood"]["features"].sel(image=list(corpus.names))[0, 0]
    assert np.abs(found - expected).mean() < 0.15


@pytest.mark.slow
def test_an_angle_wraps_around(quick):
    def leaning(corpus):
        heading = numpyro.sample("heading", dist.VonMises(0.0, 0.01))
        lean = dist.VonMises(heading + jnp.array([0.7, -0.7]), 8.0)
        observe(corpus, jnp.ones(2), dist.Categorical(jnp.ones(1)), marks={"lean": lean})

    noise = np.random.default_rng(0).vonmises(0.7, 8, 100)
    table = pd.DataFrame({"image": np.arange(200) % 4, "x": 0.0, "y": np.arange(200.0)})
    table["lean"] = np.angle(-np.exp(1j * np.r_[noise, -noise]))
    settings = {"columns": {"marks": "lean"}, "num_samples": 400, "progress": False}
    run = SharedParts(model=leaning, **settings).fit(table)
    sides = (run.posterior_["posterior"]["heading"] > 0).mean("draw")
    np.testing.assert_allclose(sides, 0.5, atol=0.15)
    assert np.cos(run.impute(table, "lean")["mean"]).max() < -0.95
