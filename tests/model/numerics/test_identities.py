"""Exact evaluation finds algebraic identities, and never takes a small difference for none."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sharedparts.model.numerics import identities
from sharedparts.model.numerics.identities import PRIME, Expression, identical

LIKE = {"x": np.zeros(4), "y": np.zeros(4), "m": np.zeros((4, 4))}
ORDER = np.array([2, 0, 3, 1])


def are_identical(pair):
    with jax.enable_x64():
        return identical(*Expression(lambda values: pair(**values), LIKE)())


@pytest.mark.parametrize(
    "pair",
    [
        lambda x, y, m: ((x + y) ** 2, x**2 + 2 * x * y + y * y),
        lambda x, y, m: (x / y * y, x),
        lambda x, y, m: (0.25 * x, x / 4),
        lambda x, y, m: (m @ x, (m * x).sum(axis=1)),
        lambda x, y, m: (jnp.exp(x + y), jnp.exp(y + x)),
        lambda x, y, m: (jax.nn.softmax(x)[ORDER], jax.nn.softmax(x[ORDER])),
        lambda x, y, m: (jnp.where(y > 0, 3 * x, 0), 3 * jnp.where(y > 0, x, 0)),
        lambda x, y, m: (x.cumsum()[-1], x.at[ORDER].add(y).sum() - y.sum()),
        lambda x, y, m: (jnp.pad(x, 1)[1:-1], jnp.concatenate([x[:2], x[2:]])),
    ],
)
def test_identities_hold(pair):
    assert are_identical(pair)


@pytest.mark.parametrize(
    "pair",
    [
        lambda x, y, m: (x + 1e-30, x),
        lambda x, y, m: (x + 1e15 + 2, x + 1e15),
        lambda x, y, m: ((1 + 2**-52) * x, x),
        lambda x, y, m: (jnp.clip(x, -1e12, 1e12), x),
        lambda x, y, m: (jnp.maximum(x, 0.01), jnp.maximum(x, 0.2)),
        lambda x, y, m: (x + jax.nn.relu(y - 1e9), x),
        lambda x, y, m: (jnp.where(y > 1e9, 0, x), x),
        lambda x, y, m: (m @ x, x @ m),
        lambda x, y, m: (jnp.sort(x), x),
        lambda x, y, m: (x[ORDER], x),
        lambda x, y, m: (x[y.argmax()], x[y.argmin()]),
        lambda x, y, m: (jnp.floor(x), x.astype(int)),
        lambda x, y, m: tuple(jnp.linalg.cholesky(a @ a.T) for a in (m, m.T)),
        lambda x, y, m: tuple(jax.lax.fori_loop(0, n, lambda _, a: a * y, x) for n in (2, 3)),
        lambda x, y, m: tuple(jax.pure_callback(f, x, x) for f in (np.sin, np.cos)),
    ],
)
def test_any_difference_is_found(pair):
    assert not are_identical(pair)


def test_the_arithmetic_is_that_of_fractions():
    a = np.random.default_rng(0).integers(1, 1000, (3, 3))
    with jax.enable_x64():
        expression = Expression(lambda v: v["a"] @ v["a"] / (v["a"] + 0.375), {"a": a * 1.0})
    for found, top, bottom in zip(
        expression({"a": a * 1.0}).flat, (a @ a).flat, a.flat, strict=True
    ):
        exact = Fraction(int(top)) / (int(bottom) + Fraction(3, 8))
        assert found == exact.numerator * pow(exact.denominator, -1, PRIME) % PRIME
    assert identities.determinant(a * 1.0) == round(np.linalg.det(a)) % PRIME
