import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.model.numerics.loops import as_one_kernel, increment, read


def test_one_kernel_survives_vmap_and_an_input_that_goes_unused():
    def histogram(values, unused):
        def visit(index, counts):
            return increment(counts, read((values, unused), index)[0], 1)

        return as_one_kernel(lambda: jax.lax.fori_loop(0, len(values), visit, jnp.zeros(4)))

    values = np.random.default_rng(0).integers(4, size=(2, 5000))
    counts = jax.jit(jax.vmap(histogram))(values, values + 1)
    np.testing.assert_array_equal(counts, [np.bincount(row) for row in values])
