import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sharedparts.model.numerics import streams
from sharedparts.model.numerics.variates import log_gammas, pick, pick_each, relative_weights


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.every_jax
def test_streams_are_those_of_jax(make_key):
    key = make_key(7)
    ours, theirs = streams.split(key, 3), jax.random.split(key, 3)
    assert ours.dtype == theirs.dtype
    np.testing.assert_array_equal(jax.random.key_data(ours), jax.random.key_data(theirs))
    expected = jax.random.uniform(key, (50, 3)) + 2.0**-24
    np.testing.assert_array_equal(streams.uniform(key, (50, 3)), expected)


def test_streams_in_float64_and_from_other_generators():
    with jax.enable_x64():
        key = jax.random.key(1)
        np.testing.assert_allclose(streams.uniform(key, (9,)), jax.random.uniform(key, (9,)), 1e-12)
    normals = jax.jit(lambda key: streams.normal(streams.split(key)[1], (5000,)))
    assert stats.kstest(normals(jax.random.key(0, impl="rbg")), "norm").pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 3, 20, 70])
@pytest.mark.parametrize("all_at_once", [False, True])
def test_pick_gives_each_index_its_share_of_the_unit_interval(size, all_at_once):
    weights = np.random.default_rng(size).random(size) * (np.arange(size) % 3 != 2)
    levels = np.r_[0, (np.arange(20_000) + 0.5) / 20_000, 1 - 2.0**-24]
    way = pick_each if all_at_once else jax.vmap(pick)
    picked = jax.jit(way)(np.tile(weights, (len(levels), 1)), levels)
    counts = np.bincount(picked, minlength=size)
    np.testing.assert_allclose(counts, weights / weights.sum() * 20_000, atol=2.5)
    assert not counts[weights == 0].any()


def test_relative_weights_are_exponentials_and_never_overflow():
    gaps = np.linspace(-69, 59, 10_001, dtype=np.float32)
    weights = jax.jit(relative_weights)(gaps, 0.0)
    np.testing.assert_allclose(weights, np.exp(gaps.astype(float)), rtol=1e-5)
    lowest, highest = relative_weights(jnp.array([-np.inf, 1e30]), 0.0)
    assert 0 <= lowest < 1e-30 < 1e25 < highest < 1e27
    # From a part that is ruled out, a feature goes to one that is not.
    np.testing.assert_allclose(
        relative_weights(jnp.array([-np.inf, -9]), -np.inf), [lowest, highest]
    )


def test_log_gammas_follow_scipy_from_tiny_shapes_to_huge():
    shapes = np.array([1e-3, 0.2, 1.0, 7.5, 1e6])
    draws = jax.jit(log_gammas)(jax.random.key(0), np.repeat(shapes[:, None], 20_000, axis=1))
    for shape, logs in zip(shapes, np.asarray(draws, float), strict=True):
        assert stats.kstest(logs, stats.loggamma(shape).cdf).pvalue > 1e-3
