"""Each overrelaxed update keeps SciPy's distribution, and lands on the other side of it."""

import jax
import numpy as np
import pytest
from scipy import stats

from sharedparts.model.numerics import overrelaxation

COUNT = 40_000


@pytest.mark.parametrize("shape", [0.5, 3.0, 20.0, 1e5])
def test_gammas(shape):
    rng, update = np.random.default_rng(0), jax.jit(overrelaxation.gammas)
    logs, shapes = np.log(rng.gamma(shape, size=COUNT)), np.full(COUNT, shape)
    for step in range(5):
        fresh = np.log(rng.gamma(shape, size=COUNT))
        before, logs = logs, np.asarray(update(jax.random.key(step), shapes, logs, fresh), float)
    assert stats.kstest(np.exp(logs), stats.gamma(shape).cdf).pvalue > 1e-3
    assert (np.corrcoef(before, logs)[0, 1] < -0.5) == (shape >= 3)


def test_dirichlet():
    alpha = np.array([0.2, 4.0, 30.0])
    before = np.random.default_rng(0).dirichlet(alpha, COUNT)
    after = jax.jit(overrelaxation.dirichlet)(jax.random.key(0), alpha + 0 * before, before)
    for share, own in zip(np.asarray(after).T, alpha, strict=True):
        assert stats.kstest(share, stats.beta(own, alpha.sum() - own).cdf).pvalue > 1e-3
    assert np.corrcoef(before[:, 1], after[:, 1])[0, 1] < -0.4


def test_choices_keep_their_distribution_exactly_and_seldom_stay():
    weights, levels = np.array([4.0, 0.0, 0.5, 3.5, 2.0]), (np.arange(COUNT) + 0.5) / COUNT
    table, shares = np.tile(weights, (COUNT, 1)), weights / weights.sum()
    moves = [overrelaxation.choices(table, np.full(COUNT, x, np.int32), levels) for x in range(5)]
    transitions = np.array([np.bincount(each, minlength=5) for each in moves]) / COUNT
    np.testing.assert_allclose(shares @ transitions, shares, atol=1e-4)
    assert shares @ transitions.diagonal() < (shares @ shares) / 2


def test_rounding_never_gives_a_choice_of_negligible_weight():
    weights = np.random.default_rng(0).random((COUNT, 6), np.float32)
    weights[:, [0, -1]] = 1e-30
    for level in np.float32([2**-24, 0.05, 0.05 + 2**-24, 1 - 2**-24]):
        for current in np.int32([1, 4]):
            chosen = jax.jit(overrelaxation.choices)(weights, np.full(COUNT, current), level)
            assert {*np.unique(chosen)} <= {1, 2, 3, 4}
