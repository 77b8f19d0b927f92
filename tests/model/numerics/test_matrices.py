"""The stand-ins for LAPACK give its results."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from jax.lax import linalg

from sharedparts.model.numerics.graphs import Traced

A, B = np.random.default_rng(0).normal(size=(2, 3, 5, 5)).astype(np.float32)


def check(function, *arguments):
    traced = Traced.of(function, *arguments)
    np.testing.assert_allclose(traced(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    assert "lapack" not in jax.jit(traced.__call__).lower(*arguments).as_text()


def test_cholesky():
    check(linalg.cholesky, A @ A.mT + np.eye(5, dtype=np.float32))


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_triangular_solve(flags):
    options = dict(zip(("left_side", "lower", "transpose_a", "unit_diagonal"), flags, strict=True))
    check(partial(linalg.triangular_solve, **options), A + 4 * np.eye(5, dtype=np.float32), B)
