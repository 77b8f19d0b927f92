import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sharedparts.model.numerics.loops import as_one_kernel, increment, read, tile_by_tile


@pytest.mark.every_jax
def test_one_kernel_survives_vmap_and_an_input_that_goes_unused():
    def histogram(values, unused):
        def visit(index, counts):
            return increment(counts, read((values, unused), index)[0], 1)

        return as_one_kernel(lambda: jax.lax.fori_loop(0, len(values), visit, jnp.zeros(4)))

    values = np.random.default_rng(0).integers(4, size=(2, 5000))
    counts = jax.jit(jax.vmap(histogram))(values, values + 1)
    np.testing.assert_array_equal(counts, [np.bincount(row) for row in values])


@pytest.mark.parametrize("width", [3, 256, 5000])
@pytest.mark.every_jax
def test_tiles_give_the_whole_result_at_any_width(width):
    rows = np.random.default_rng(0).normal(size=(70, width)).astype(np.float32)
    found = jax.jit(lambda x: tile_by_tile(lambda tile: tile.max(axis=1), x, width))(rows)
    np.testing.assert_array_equal(found, rows.max(axis=1))
