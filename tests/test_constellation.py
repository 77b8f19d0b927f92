import itertools
import math

import constellation
import jax
import numpy as np
import pytest
from constellation import learning
from constellation.scoring import Constellation, padded
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from sharedparts.model import Corpus


def hypotheses(num_features, num_parts):
    for taken in itertools.product(range(-1, num_features), repeat=num_parts):
        used = [feature for feature in taken if feature >= 0]
        if len(set(used)) == len(used):
            yield np.array(taken), used


def test_the_likelihood_ratio_is_the_sum_over_all_hypotheses():
    rng = np.random.default_rng(0)
    words, positions = [[0, 2, 1, 2], [1, 0, 1]], [rng.normal(size=(n, 2)) for n in (4, 3)]
    cov = stats.wishart(9, np.eye(6) / 9).rvs(random_state=rng)
    model = Constellation(np.array([0.3, 0.9, 0.6]), 40 * rng.random((3, 3)), rng.random(6), cov)

    def enumerated(words, positions):
        total = 0
        for taken, used in hypotheses(len(words), 3):
            axes, there = np.repeat(taken >= 0, 2), taken >= 0
            term = np.where(there, model.presence, 1 - model.presence).prod()
            term *= model.word_ratios[there, np.array(words)[used]].prod()
            if used:
                shape = stats.multivariate_normal(model.mean[axes], cov[axes][:, axes])
                term *= shape.pdf(positions[used].ravel())
            total += term / math.perm(len(words), len(used))
        return np.log(total)

    corpus, models = Corpus.from_arrays(words, positions), jax.tree.map(lambda x: x[None], model)
    expected = list(map(enumerated, words, positions))
    assert constellation.log_ratios(corpus, models, 80)[:, 0] == pytest.approx(expected, abs=1e-4)
    assert (constellation.log_ratios(corpus, models, 2)[:, 0] < np.array(expected) - 0.01).all()


@pytest.mark.slow
@pytest.mark.rotating
def test_hypotheses_follow_their_enumerated_posterior():
    """One part, whose positions in the images where it is present have a closed-form evidence."""
    words, positions = [[0, 1], [0, 1], [1, 1]], np.random.default_rng(0).normal(0, 0.4, (3, 2, 2))
    clutter, prior = np.array([0.3, 0.7]), learning.Prior(2.0, 3.0, 0.3, 0.4)
    setting = learning.Setting(prior, clutter, 60.0, np.zeros(2), 1.0)

    def log_joint(taken):
        there = [(image, feature) for image, feature in enumerate(taken) if feature >= 0]
        total, earlier = special.betaln(1 + len(there), 4 - len(there)), []
        for count, (image, feature) in enumerate(there):
            word, points = words[image][feature], positions[tuple(np.array(there).T)][:count]
            total += np.log((earlier.count(word) / clutter[word] + 2) / (count + 2) * 60 / 2)
            strength, dof = 0.01 + count, 5 + count
            mean = points.sum(axis=0) / strength
            scale = 0.75 * np.eye(2) + points.T @ points - strength * np.outer(mean, mean)
            student = stats.multivariate_t(mean, scale * (1 + 1 / strength) / dof, df=dof)
            total += student.logpdf(positions[image, feature])
            earlier.append(word)
        return total

    posterior = special.softmax([log_joint(h) for h in itertools.product([-1, 0, 1], repeat=3)])
    images = jax.device_put(padded(Corpus.from_arrays(words, positions)))

    def step(state, key):
        state = learning.sweep(key, setting, images, *state)[:2]
        return state, state[0][:, 0]

    start = np.zeros((3, 1), np.int32), positions[:, :1].astype(np.float32)
    visited = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 200_000))[1]
    shares = np.bincount((visited + 1) @ np.array([9, 3, 1]), minlength=27) / len(visited)
    assert np.abs(shares - posterior).sum() / 2 < 0.03


@pytest.mark.slow
@pytest.mark.rotating
def test_a_planted_constellation_is_recovered_among_clutter():
    rng, shape = np.random.default_rng(0), np.array([[-2, -1], [2, -1], [0, 0], [0, 2]]) / 10
    presence, own_words = np.array([0.95, 0.9, 0.8, 0.6]), np.arange(8).reshape(4, 2)

    def scenes(count, planted):
        words, positions = rng.integers(60, size=(count, 50)), rng.random((count, 50, 2)) - 0.5
        there = (rng.random((count, 4)) < presence) & planted
        places = shape + rng.normal(0, 0.06, (count, 1, 2)) + rng.normal(0, 0.015, (count, 4, 2))
        positions[:, :4][there] = places[there]
        words[:, :4][there] = own_words[np.arange(4), rng.integers(2, size=(count, 4))][there]
        return Corpus.from_arrays(words, positions, ["object"] * count, 60)

    # Under the broader priors that suit photos, a part takes clutter instead of being absent.
    prior = learning.Prior(word_strength=1.0, shape_strength=5.0, part_sd=0.1)
    found = constellation.fit(scenes(80, True), scenes(80, False), 4, prior=prior)
    means = found.mean.reshape(4, 2)
    order = np.linalg.norm(shape[:, None] - means, axis=-1).argmin(axis=1)
    np.testing.assert_allclose(means[order], shape, atol=0.03)
    np.testing.assert_allclose(found.presence[0, order], presence, atol=0.15)
    assert np.array_equal(np.sort(np.argsort(found.word_ratios[0, order])[:, -2:]), own_words)
    scores = [constellation.log_ratios(scenes(100, planted), found) for planted in (False, True)]
    assert roc_auc_score(np.arange(200) >= 100, np.vstack(scores)[:, 0]) > 0.95
