import numpy as np

from sharedparts.inference.history import coarsened


def test_a_large_table_of_probabilities_is_kept_to_eight_bits():
    table = np.random.default_rng(0).dirichlet(np.full(600, 0.2), (2, 256)).astype(np.float32)
    kept = coarsened(table)
    assert np.abs(kept.sum(axis=-1, dtype=float) - 1).max() < 1e-7
    assert np.quantile(np.abs(kept - table) / (table + 1e-37), 0.998) < 0.004
    assert np.mean(kept.view(np.uint32) & 0xFFFF == 0) > 0.99
    assert np.array_equal(coarsened(table[:, :100]), table[:, :100])
