import numpy as np
import pytest
from scipy.stats import multivariate_normal, wishart

from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring import windows
from sharedparts.model.scoring.windows import score_map

STATES, CATEGORIES, PARTS, WORDS = 2, 3, 4, 7
WINDOW, SPACING = np.array([[-1.1, -0.4], [0.9, 0.6]]), 0.5


def make_template(estimates, *arguments, **options):
    parameters = Parameters.of(estimates, unshared=estimates["word_probs"].ndim == 4)
    return windows.make_template(parameters, *arguments, **options)


def random_estimates(rng, shared, reference):
    parts = (STATES, PARTS) if shared else (STATES, CATEGORIES, PARTS)
    estimates = {
        "part_weights": rng.dirichlet(np.ones(PARTS), (STATES, CATEGORIES)),
        "word_probs": rng.dirichlet(np.ones(WORDS), parts),
        "part_mean": rng.normal(0, 0.5, (*parts, 2)),
        "part_cov": wishart(5, 0.04 * np.eye(2)).rvs(parts, rng),
    }
    if reference:
        estimates["reference_mean"] = rng.normal(0, 0.3, (STATES, CATEGORIES, 2))
    return estimates


def literal_score(estimates, category, background, words, positions, place, share, blur):
    low, high = WINDOW[0] - SPACING / 2, WINDOW[1] + SPACING / 2
    inside = ((low < positions - place) & (positions - place < high)).all(axis=1)
    words, positions, density = words[inside], positions[inside], 0
    for state, part in np.ndindex(STATES, PARTS):
        shared = estimates["word_probs"].ndim == 3
        own = (state, part) if shared else (state, category, part)
        r = (
            place
            + estimates.get("reference_mean", np.zeros((STATES, CATEGORIES, 2)))[state, category]
        )
        cov = estimates["part_cov"][own] + blur**2 * np.eye(2)
        density += (
            estimates["part_weights"][state, category, part]
            * estimates["word_probs"][own][words]
            * multivariate_normal(estimates["part_mean"][own], cov).pdf(positions - r)
        ) / STATES
    return np.log(share + (1 - share) * np.prod(high - low) * density / background[words]).sum()


@pytest.mark.parametrize(
    ("shared", "reference", "share", "blur"),
    [(True, True, 0.98, 0.25), (True, False, 0.3, 0), (False, True, 0.5, 0)],
)
def test_every_score_equals_the_formula(shared, reference, share, blur):
    rng = np.random.default_rng(0)
    estimates = random_estimates(rng, shared, reference)
    background = rng.dirichlet(np.ones(WORDS))
    # Some cells are empty, and some hold several features.
    positions = (3.3, -7.2) + SPACING * rng.integers(0, (7, 5), (60, 2))
    words = rng.integers(0, WORDS, 60)

    template = make_template(
        estimates, 1, background, WINDOW, SPACING, clutter_share=share, blur=blur
    )
    scores, corner, spacing = score_map(template, words, positions)

    assert scores.shape == (5 + 3 - 1, 7 + 5 - 1)
    for row, column in np.ndindex(scores.shape):
        place = corner + spacing * np.array([column, row])
        expected = literal_score(estimates, 1, background, words, positions, place, share, blur)
        assert scores[row, column] == pytest.approx(expected, abs=1e-5)


def test_features_off_the_lattice_count_in_the_nearest_cell():
    rng = np.random.default_rng(0)
    estimates = random_estimates(rng, True, True)
    template = make_template(estimates, 0, np.full(WORDS, 1 / WORDS), WINDOW, SPACING)
    cells = np.array([(0, 0), (3, 1), (2, 4)])
    moved = cells + np.array([(0, 0), (-0.4, 0.4), (0.4, -0.4)])
    exact, rounded = (score_map(template, np.arange(3), SPACING * at) for at in (cells, moved))
    np.testing.assert_array_equal(rounded.scores, exact.scores)


def test_the_ratio_averages_one_under_the_background():
    rng = np.random.default_rng(0)
    background = rng.dirichlet(np.ones(WORDS))
    window = np.array([[-5.0, -5.0], [5.0, 5.0]])  # Wide enough to hold the parts.
    estimates = random_estimates(rng, True, True)
    terms = make_template(estimates, 2, background, window, 0.1, clutter_share=0.2).terms
    assert np.exp(terms.astype(float)).mean(axis=(0, 2)) @ background == pytest.approx(1, abs=1e-4)


def test_no_features_give_no_places():
    estimates = random_estimates(np.random.default_rng(0), True, True)
    template = make_template(estimates, 0, np.full(WORDS, 1 / WORDS), WINDOW, SPACING)
    assert score_map(template, np.empty(0, int), np.empty((0, 2))).scores.size == 0
