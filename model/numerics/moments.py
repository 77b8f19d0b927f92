"""The count, mean and scatter of sets of points: a Gaussian's sufficient statistics."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.numerics.trees import Tree, take


class Moments(NamedTuple):
    """The count, mean and scatter Σ (x − mean)(x − mean)ᵀ of a set of points.

    Raw sums of squares would cancel badly in float32, so the scatter is kept about the mean.
    """

    count: Array  # type: ignore[assignment]
    mean: Vector
    scatter: Symmetric

    @classmethod
    def of_point(cls, point: Vector, weight: ArrayLike) -> Moments:
        zero = jnp.zeros_like(point.x)
        return cls(zero + weight, point, Symmetric(zero, zero, zero))

    @classmethod
    def of_sums(cls, sums: Float[Array, "*batch 6"], anchor: Vector) -> Moments:
        """Build from the summed `powers` of the points' offsets from `anchor`."""
        count, x, y, xx, xy, yy = jnp.unstack(sums, axis=-1)
        offset = Vector(x, y) * (1 / jnp.maximum(count, 1))
        scatter = Symmetric(xx, xy, yy) - offset.outer() * count
        return cls(count, anchor + offset, _nonnegative(scatter))

    def plus(self, other: Moments) -> Moments:
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / jnp.maximum(count, 1)
        scatter = self.scatter + other.scatter + gap.outer() * (self.count * share)
        return Moments(count, self.mean + gap * share, scatter)

    def minus(self, other: Moments) -> Moments:
        count, mean, scatter = self.plus(Moments(-other.count, other.mean, other.scatter * -1))
        # If the set is now empty, any remaining scatter is rounding error, so set it to zero.
        return Moments(count, mean, _nonnegative(scatter * (count > 0)))

    def pooled(self, groups: Int[Array, " set"], num_groups: int) -> Moments:
        """The moments of the union of each group of sets, along the first axis."""

        def total(tree: Tree) -> Tree:
            return sum_by(tree, groups, num_groups)

        count = total(self.count)
        mean = total(self.mean * self.count) * (1 / jnp.maximum(count, 1))
        between = (self.mean - take(mean, groups)).outer() * self.count
        return Moments(count, mean, total(self.scatter + between))


def powers(offset: Vector | Sequence[Array]) -> Float[Array, "*batch power"]:
    """1, the offset along each axis, and their products. In the plane: 1, x, y, x², xy and y²."""
    axes = [offset.x, offset.y] if isinstance(offset, Vector) else offset
    products = [first * second for first, second in combinations_with_replacement(axes, 2)]
    return jnp.stack([jnp.ones_like(axes[0]), *axes, *products], axis=-1)


def sum_by(tree: Tree, groups: Int[Array, " row"], num_groups: int) -> Tree:
    """Sum the rows of every array of a pytree by group."""
    if num_groups == 1:
        return jax.tree.map(lambda leaf: leaf.sum(0, keepdims=True), tree)
    return jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, groups, num_groups), tree)


def _nonnegative(scatter: Symmetric) -> Symmetric:
    return Symmetric(jnp.maximum(scatter.xx, 0), scatter.xy, jnp.maximum(scatter.yy, 0))
