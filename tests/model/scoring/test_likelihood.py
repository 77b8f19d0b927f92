import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

from sharedparts.model import Corpus, log_likelihood, simulate
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.contenders import contenders
from sharedparts.model.scoring.replicates import log_mean_exp, standard_error
from sharedparts.model.scoring.scorer import Scorer
from sharedparts.model.scoring.stock import score_states
from sharedparts.model.structure import Structure

CORPUS, TRUTH = simulate(images_per_category=2, features_per_image=50)
TRUTH.pop("assignments")
TRUTH["part_cov"] = TRUTH["part_cov"] + np.multiply.outer([1, -1, 0, 2], [[0, 0.01], [0.01, 0]])
TRUTH["reference_mean"] = np.array([[0.1, 0], [0, -0.2], [0, 0]])
ALIGNED = {name: value for name, value in TRUTH.items() if not name.startswith("reference")}


def log_joints(image, sites, category, references, widening=0):
    """Eq. (2) for each reference position, feature and part."""
    offsets = image.positions - np.reshape(references, (-1, 1, 2))
    places = [
        stats.multivariate_normal(mean, cov + widening).logpdf(offsets).reshape(offsets.shape[:2])
        for mean, cov in zip(sites["part_mean"], sites["part_cov"], strict=True)
    ]
    words = sites["part_weights"][category] * sites["word_probs"][:, image.words].T
    return np.log(words) + np.stack(places, axis=-1)


def integrand(image, sites, category, references):
    prior = sites["reference_mean"][category], sites["reference_cov"][category]
    fit = logsumexp(log_joints(image, sites, category, references), axis=-1).sum(axis=-1)
    return fit + stats.multivariate_normal(*prior).logpdf(references)


def quadrature(image, sites, category, step=0.03):
    grid = np.mgrid[-2.4:2.4:step, -2.4:2.4:step].reshape(2, -1).T
    return logsumexp(integrand(image, sites, category, grid)) + 2 * np.log(step)


def test_aligned_scores_average_likelihoods_over_states_and_not_their_logs():
    other = ALIGNED | {"part_mean": ALIGNED["part_mean"] + 0.02}
    each = [
        [
            [logsumexp(log_joints(CORPUS[m], sites, o, [0, 0]), axis=-1).sum() for o in range(3)]
            for m in range(6)
        ]
        for sites in (ALIGNED, other)
    ]
    both = {name: np.stack([ALIGNED[name], other[name]]) for name in ALIGNED}
    expected = logsumexp(each, axis=0) - np.log(2)
    np.testing.assert_allclose(log_likelihood(CORPUS, both), expected, atol=1e-3)


def test_author_topic_and_unshared_scores():
    topics = {name: TRUTH[name] for name in ("part_weights", "word_probs")}
    table = np.log(topics["part_weights"] @ topics["word_probs"])
    expected = [table[:, CORPUS[m].words].sum(axis=1) for m in range(6)]
    np.testing.assert_allclose(log_likelihood(CORPUS, topics), expected, atol=1e-3)

    banks = {
        name: np.stack([np.roll(value, o, axis=0) for o in range(3)])
        for name, value in ALIGNED.items()
    }
    banks["part_weights"] = np.stack([np.roll(TRUTH["part_weights"][o], o) for o in range(3)])
    expected = [logsumexp(log_joints(CORPUS[0], TRUTH, o, [0, 0]), axis=-1).sum() for o in range(3)]
    np.testing.assert_allclose(log_likelihood(CORPUS, banks)[0], expected, atol=1e-3)


@pytest.mark.parametrize("num_features", [1, 2, 4, 50])
def test_integral_over_r_matches_quadrature(num_features):
    corpus = CORPUS[::2].subsample(features_per_image=num_features)
    expected = [quadrature(corpus[m], TRUTH, 1, step=0.04) for m in range(3)]
    np.testing.assert_allclose(log_likelihood(corpus, TRUTH)[:, 1], expected, atol=0.1)


def test_integral_adds_up_several_modes():
    """Words say nothing and all features lie together, so any part could explain the image."""
    sites = TRUTH | {
        "word_probs": np.full((4, 12), 1 / 12),
        "part_weights": np.full((3, 4), 1 / 4),
        "part_cov": np.tile(0.04 * np.eye(2), (4, 1, 1)),
        "reference_cov": np.tile(np.eye(2), (3, 1, 1)),
    }
    for count in (1, 3, 20):
        positions = np.random.default_rng(0).normal(0, 0.15, (count, 2))
        image = Corpus.from_arrays([[0] * count], [positions], num_words=12)
        expected = quadrature(image, sites, 2)
        np.testing.assert_allclose(log_likelihood(image, sites)[0, 2], expected, atol=0.1)


def test_plug_in_is_equation_12_in_equation_14():
    scores = log_likelihood(CORPUS, TRUTH, method="plug-in")
    for m, o in [(0, 0), (3, 2)]:
        image = CORPUS[m]
        best = optimize.minimize(
            lambda r, image=image, o=o: -integrand(image, TRUTH, o, r)[0], TRUTH["reference"][m]
        ).x
        logs = log_joints(image, TRUTH, o, best)[0]
        counts = np.exp(logs - logsumexp(logs, axis=-1, keepdims=True)).sum(axis=0)
        precision = np.tensordot(counts, np.linalg.inv(TRUTH["part_cov"]), 1)
        cov = np.linalg.inv(np.linalg.inv(TRUTH["reference_cov"][o]) + precision)
        expected = logsumexp(log_joints(image, TRUTH, o, best, cov), axis=-1).sum()
        np.testing.assert_allclose(scores[m, o], expected, atol=0.02)


def test_best_r_follows_the_true_shift_and_an_empty_image_scores_zero():
    states = {name: value[None] for name, value in TRUTH.items()}
    _, places = score_states(
        CORPUS, Parameters.of_stock_sites(states), np.tile(np.arange(3), (6, 1))
    )
    np.testing.assert_allclose(places[:, 0, 2], TRUTH["reference"], atol=0.1)  # 3.5 errors.
    empty = Corpus.from_arrays([[]], [[]], num_words=12)
    np.testing.assert_allclose(log_likelihood(empty, TRUTH), 0, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_reordering_images_and_renaming_categories_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    order, renamed = rng.permutation(6), rng.permutation(3)
    by_category = ("part_weights", "reference_mean", "reference_cov")
    sites = TRUTH | {name: TRUTH[name][renamed] for name in by_category}
    corpus = CORPUS[order].with_categories([CORPUS.categories[o] for o in renamed])
    expected = log_likelihood(CORPUS, TRUTH)[order][:, renamed]
    np.testing.assert_array_equal(log_likelihood(corpus, sites), expected)


def test_other_units_and_origins_change_only_the_jacobian():
    scale, origin = 300.0, np.array([4e6, -7e6])
    corpus = CORPUS.with_observations(CORPUS.words, CORPUS.positions * scale + origin)
    sites = TRUTH | {name: TRUTH[name] * scale**2 for name in ("part_cov", "reference_cov")}
    sites["part_mean"] = TRUTH["part_mean"] * scale + origin
    sites["reference_mean"] = TRUTH["reference_mean"] * scale
    expected = log_likelihood(CORPUS, TRUTH) - 2 * 50 * np.log(scale)
    np.testing.assert_allclose(log_likelihood(corpus, sites), expected, atol=0.01)


def test_a_wrong_method_or_vocabulary_is_refused():
    with pytest.raises(ValueError, match="'integral' or 'plug-in'"):
        log_likelihood(CORPUS, TRUTH, method="mode")
    with pytest.raises(ValueError, match="corpus has 2 words, but the model has 12"):
        log_likelihood(Corpus.from_arrays([[1]], [[(0, 0)]]), TRUTH)


def test_small_images_with_several_modes_are_scored_within_their_errors():
    sizes = {"features_per_image": 4, "images_per_category": 20, "num_words": 3, "num_parts": 4}
    corpus, truth = simulate(**sizes, part_sd=0.3, reference_sd=1)
    states = Parameters.of_stock_sites({name: value[None] for name, value in truth.items()})
    line = np.linspace(-6, 6, 161)
    grid = np.dstack(np.meshgrid(line, line)).reshape(-1, 2)
    expected = [
        logsumexp(integrand(corpus[m], truth, 0, grid)) + 2 * np.log(0.075) for m in range(60)
    ]
    rough, sampled = (
        score_states(corpus, states, np.zeros((60, 1), int), sampled_up_to=most)[0][:, 0, 0]
        for most in (0, 4)
    )
    gaps = np.abs(log_mean_exp(sampled) - expected)
    assert np.abs(rough[:, 0] - expected).max() > 2 * gaps.max()
    assert np.mean(gaps < 2 * standard_error(sampled)) > 0.85


def test_skipping_hopeless_categories_changes_no_label():
    corpus, truth = simulate(images_per_category=4, features_per_image=300)
    sites = {name: np.stack([value] * 5) for name, value in truth.items()}
    scorer = Scorer(Structure({}, 4), corpus, sites, Parameters.of_stock_sites(sites), None)
    for test in corpus, corpus.subsample(features_per_image=12):
        quick, full = (log_mean_exp(x) for x in (contenders(scorer, test), scorer.replicates(test)))
        np.testing.assert_array_equal(quick.argmax(axis=1), full.argmax(axis=1))
        assert np.isinf(quick).any()
