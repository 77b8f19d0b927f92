"""The fused loop of the blocked sampler, which takes other paths for other numbers of parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from sharedparts.inference.gibbs.moves.assign_in_parallel import Feature, _in_one_kernel


@pytest.mark.parametrize("num_parts", [5, 16, 33])
def test_each_choice_inverts_the_cumulative_distribution(num_parts, unoptimised):
    rng, count = np.random.default_rng(0), 1000  # The last tile is not full.
    logs, uniforms = 3 * rng.normal(size=(count, num_parts)), rng.random(count)
    logs[:, 2] = -np.inf
    unused = jnp.zeros(count, jnp.int32)
    features = Feature(unused, jnp.asarray(logs), unused, unused, jnp.asarray(uniforms))

    choose = jax.jit(
        lambda features: _in_one_kernel(lambda x: x.point, False, features), **unoptimised
    )
    totals = special.softmax(logs, axis=1).cumsum(axis=1)
    gaps = totals - (1 - uniforms[:, None])
    is_clear = np.abs(gaps).min(axis=1) > 1e-4  # The sampler's exponential is good to 1e-5.
    assert is_clear.mean() > 0.99
    np.testing.assert_array_equal(choose(features)[is_clear], (gaps < 0).sum(axis=1)[is_clear])
