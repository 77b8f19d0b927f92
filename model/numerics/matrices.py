"""Linear algebra for batches of small matrices, written as elementwise operations.

`Entries` stores a batch of matrices as one array per matrix entry, as `plane.py` does in two
dimensions.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Entries = list[list[Array]]

LARGEST_UNROLLED = 6  # The code for `Entries` grows with the cube of the size.


def inverse(
    matrix: Float[Array | np.ndarray, "*batch size size"],
) -> tuple[Entries, Float[Array, "*batch"]]:
    """The inverse of a positive definite matrix and its log determinant, by the sweep operator."""
    xp: ModuleType = matrix.__array_namespace__()  # NumPy or JAX.
    axes, log_determinant = range(matrix.shape[-1]), xp.zeros(matrix.shape[:-2], matrix.dtype)
    table: Entries = [[xp.asarray(matrix[..., min(i, j), max(i, j)]) for j in axes] for i in axes]
    for k in axes:
        # Bound the pivot below, so that rounding error cannot make it zero or negative.
        pivot = xp.maximum(table[k][k], xp.finfo(matrix.dtype).eps * matrix[..., k, k])
        log_determinant += xp.log(pivot)
        scaled = [-1 / pivot if i == k else table[i][k] / pivot for i in axes]
        table = [
            [
                scaled[i + j - k] if k in (i, j) else table[i][j] - scaled[i] * table[k][j]
                for j in axes
            ]
            for i in axes
        ]
    return [[-table[min(i, j)][max(i, j)] for j in axes] for i in axes], log_determinant


def quadratic(matrix: Entries, vector: Sequence[Array]) -> Array:
    """vᵀ A v."""
    rows = [
        v * sum((2 * matrix[i][j] * vector[j] for j in range(i + 1, len(vector))), matrix[i][i] * v)
        for i, v in enumerate(vector)
    ]
    return sum(rows[1:], rows[0])


def trace_of_product(first: Entries, second: Sequence[Sequence[Array]]) -> Array:
    """tr(A B) for symmetric matrices, of which only the upper triangles are read."""
    pairs = combinations_with_replacement(range(len(first)), 2)
    terms = [(2 - (i == j)) * first[i][j] * second[i][j] for i, j in pairs]
    return sum(terms[1:], terms[0])


def cholesky(matrix: Float[Array, "*batch size size"]) -> Array:
    """Return the lower Cholesky factor, or NaN if the matrix is not positive definite.

    This function and `solve_lower` replace LAPACK. Its batched routines wait for XLA's own threads,
    and in jaxlib 0.10 two of them running at once can deadlock.
    """
    index = jnp.arange(matrix.shape[-1])

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        column = jnp.where(index >= k, rest[..., k], 0) * jax.lax.rsqrt(rest[..., k, k, None])
        return rest - column[..., None] * column[..., None, :], column

    return jnp.moveaxis(_scan(eliminate, matrix, len(index)), 0, -1)


def solve_lower(lower: Float[Array, "*batch size size"], right: Array) -> Array:
    """L⁻¹ B by forward substitution, for a lower triangular L and a matrix B."""

    def substitute(rest: Array, k: Array) -> tuple[Array, Array]:
        row = rest[..., k, :] / lower[..., k, k, None]
        return rest - lower[..., k, None] * row[..., None, :], row

    batch = jnp.broadcast_shapes(lower.shape[:-2], right.shape[:-2])
    right = jnp.broadcast_to(right, (*batch, *right.shape[-2:]))
    return jnp.moveaxis(_scan(substitute, right, lower.shape[-1]), 0, -2)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    """JAX's primitive of this name, by reducing each case to `solve_lower`."""
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    a = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, a) if unit_diagonal else a
    if lower:
        found = solve_lower(jnp.tril(a), b)
    else:
        found = solve_lower(jnp.tril(a[..., ::-1, ::-1]), b[..., ::-1, :])[..., ::-1, :]
    return found if left_side else found.mT


WITHOUT_LAPACK: dict[str, Callable[..., Array]] = {
    "cholesky": cholesky,
    "triangular_solve": _triangular_solve,
}


def product(first: Array, second: Array) -> Array:
    """The product of small matrices, as arithmetic that XLA can fuse with its neighbours."""
    return (first[..., None] * second[..., None, :, :]).sum(axis=-2)


def _scan(step: Callable[[Array, Any], tuple[Array, Array]], state: Array, count: int) -> Array:
    """Scan over `range(count)`, unrolling a short loop so that it compiles to one operation."""
    if count > 3:
        return jax.lax.scan(step, state, jnp.arange(count))[1]
    results = []
    for k in range(count):
        state, result = step(state, k)
        results.append(result)
    return jnp.stack(results)
