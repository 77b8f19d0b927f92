"""Scores that integrate an image's own sites out, and their errors, against exact answers."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import special, stats

from sharedparts.model import Corpus, observe
from sharedparts.model.call import ModelCall
from sharedparts.model.scoring.integration import integrate_states
from sharedparts.model.scoring.replicates import log_mean_exp, pooled, standard_error

pytestmark = pytest.mark.slow

PRIOR, MEANS, COUNT, LENGTH = np.array([0.05, 0.3, 1.0]), np.array([-1.0, 0.0, 1.0]), 300, 7
WORDS = np.array([[0.7, 0.2, 0.1], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]])


def model(corpus, own_weights, shifts):
    weights, shift = PRIOR, np.zeros((1, 1))
    sample("unused", dist.Normal())
    with plate("image", corpus.num_images):
        if own_weights:
            weights = sample("weights", dist.Dirichlet(PRIOR))
        if shifts:
            shift = sample("shift", dist.Normal(0, 0.5))[:, None]
    place = dist.Normal((shift + MEANS)[..., None], 0.7).to_event(1)
    observe(corpus, weights, dist.Categorical(jnp.asarray(WORDS)), place)


def exact(image, own_weights, shifts):
    """A sum over all assignments, given which the positions are jointly normal."""
    z = np.array([*itertools.product(range(3), repeat=LENGTH)])
    counts = np.eye(3)[z].sum(axis=1)
    logs = counts @ np.log(PRIOR / PRIOR.sum())
    if own_weights:
        logs = np.log(special.poch(PRIOR, counts).prod(axis=1) / special.poch(PRIOR.sum(), LENGTH))
    noise = stats.multivariate_normal(np.zeros(LENGTH), 0.49 * np.eye(LENGTH) + 0.25 * shifts)
    logs += np.log(WORDS[z, image.words]).sum(axis=1) + noise.logpdf(image.positions.T - MEANS[z])
    return special.logsumexp(logs)


@pytest.mark.parametrize("edits", [(True, False), (False, True), (True, True)], ids=str)
def test_scores_are_right_and_their_errors_are_honest(edits):
    rng = np.random.default_rng(0)
    corpus = Corpus.from_arrays(
        rng.integers(3, size=(COUNT, LENGTH)), rng.normal(size=(COUNT, LENGTH, 1)), [0] * COUNT
    )
    call, categories = ModelCall(model, (corpus, *edits), {}), np.zeros((COUNT, 1), int)
    replicates = integrate_states(call, corpus, {"unused": np.zeros(1)}, categories)[0][:, 0, 0]
    gaps = log_mean_exp(replicates) - [exact(corpus[m], *edits) for m in range(COUNT)]
    errors = standard_error(replicates)
    assert np.abs(gaps).mean() < 0.1
    # The shares should be 0.70 and 0.95, give or take 0.03 and 0.015.
    assert 0.55 < np.mean(np.abs(gaps) < errors) < 0.8
    assert np.mean(np.abs(gaps) < 2 * errors) > 0.89
    alone = integrate_states(call, corpus[5], {"unused": np.zeros(1)}, categories[:1])[0]
    np.testing.assert_array_equal(alone[0, 0, 0], replicates[5])


def test_errors_that_matter_are_warned_of():
    noise = np.random.default_rng(0).normal(size=(1, 2, 16))
    close, apart = (noise / 4 + np.array([[0], [gap]]) for gap in (0.01, 5))
    with pytest.warns(UserWarning, match="could change the label in 1 of 1 cases"):
        pooled(close, for_labels=True)
    with pytest.warns(UserWarning, match="errors exceed"):
        pooled(6 * noise)
    assert pooled(apart, for_labels=True).argmax() == 1
    assert standard_error(noise[..., :1]).max() == 0
