"""Small symmetric matrices of any size, one array an entry. `plane.py` gives the reason."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
from jaxtyping import Array, Float

Entries = list[list[Array]]


def inverse(
    matrix: Float[Array | np.ndarray, "*batch size size"],
) -> tuple[Entries, Float[Array, "*batch"]]:
    """The inverse of a positive definite matrix and its log determinant, by the sweep operator."""
    xp: ModuleType = matrix.__array_namespace__()  # NumPy or JAX.
    axes, log_determinant = range(matrix.shape[-1]), xp.zeros(matrix.shape[:-2], matrix.dtype)
    table: Entries = [[xp.asarray(matrix[..., min(i, j), max(i, j)]) for j in axes] for i in axes]
    for k in axes:
        # A pivot is held above the level at which rounding takes over.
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
