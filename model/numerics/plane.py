"""Two-dimensional vectors and symmetric matrices, stored as one array per component.

Written out like this, 2 × 2 algebra vectorises over parts and compiles to plain arithmetic.
Batched `jnp.linalg` calls do neither.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vector:
    """A batch of vectors in the plane."""

    x: Array
    y: Array

    @classmethod
    def of(cls, array: Float[Array, "*batch 2"]) -> Vector:
        return cls(array[..., 0], array[..., 1])

    def array(self) -> Float[Array, "*batch 2"]:
        return jnp.stack(jnp.broadcast_arrays(self.x, self.y), axis=-1)

    def __add__(self, other: Vector) -> Vector:
        return Vector(self.x + other.x, self.y + other.y)

    def __sub__(self, other: Vector) -> Vector:
        return Vector(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: ArrayLike) -> Vector:
        return Vector(self.x * factor, self.y * factor)

    def dot(self, other: Vector) -> Array:
        return self.x * other.x + self.y * other.y

    def outer(self) -> Symmetric:
        return Symmetric(self.x * self.x, self.x * self.y, self.y * self.y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Symmetric:
    """A batch of symmetric 2 × 2 matrices."""

    xx: Array
    xy: Array
    yy: Array

    @classmethod
    def of(cls, array: Float[Array, "*batch 2 2"]) -> Symmetric:
        return cls(array[..., 0, 0], array[..., 0, 1], array[..., 1, 1])

    def array(self) -> Float[Array, "*batch 2 2"]:
        entries = jnp.stack(jnp.broadcast_arrays(self.xx, self.xy, self.xy, self.yy), axis=-1)
        return entries.reshape(*entries.shape[:-1], 2, 2)

    def __add__(self, other: Symmetric) -> Symmetric:
        return Symmetric(self.xx + other.xx, self.xy + other.xy, self.yy + other.yy)

    def __sub__(self, other: Symmetric) -> Symmetric:
        return Symmetric(self.xx - other.xx, self.xy - other.xy, self.yy - other.yy)

    def __mul__(self, factor: ArrayLike) -> Symmetric:
        return Symmetric(self.xx * factor, self.xy * factor, self.yy * factor)

    def __matmul__(self, v: Vector) -> Vector:
        return Vector(self.xx * v.x + self.xy * v.y, self.xy * v.x + self.yy * v.y)

    def determinant(self) -> Array:
        """The determinant of a positive definite matrix, kept positive despite rounding."""
        diagonal = self.xx * self.yy
        return jnp.maximum(diagonal - self.xy * self.xy, jnp.finfo(diagonal.dtype).eps * diagonal)

    def inverse(self) -> Symmetric:
        return Symmetric(self.yy, -self.xy, self.xx) * (1 / self.determinant())

    def quadratic(self, v: Vector) -> Array:
        """vᵀ A v."""
        return v.x * (self.xx * v.x + 2 * self.xy * v.y) + self.yy * v.y * v.y

    def root_times(self, v: Vector) -> Vector:
        """L v for the Cholesky factor L, which turns white noise into noise of this covariance."""
        return Vector(self.xx * v.x, self.xy * v.x + jnp.sqrt(self.determinant()) * v.y) * (
            jax.lax.rsqrt(self.xx)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaussian:
    """A normal distribution on the plane, in the form in which its density is cheapest."""

    mean: Vector
    precision: Symmetric
    log_peak: Array

    @classmethod
    def of(cls, mean: Vector, cov: Symmetric) -> Gaussian:
        return cls(mean, cov.inverse(), -jnp.log(2 * jnp.pi) - 0.5 * jnp.log(cov.determinant()))

    def log_density(self, point: Vector) -> Array:
        return self.log_peak - 0.5 * self.precision.quadratic(point - self.mean)
