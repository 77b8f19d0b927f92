"""Moments of points in the plane, and the normal-inverse-Wishart family that they update."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, multigammaln
from jaxtyping import Array, Float, Int

from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector, take


class Moments(NamedTuple):
    """The count, mean and scatter Σ (x − mean)(x − mean)ᵀ of a set of points.

    Raw sums of squares would cancel badly in float32, so the scatter is kept about the mean.
    """

    count: Array  # type: ignore[assignment]
    mean: Vector
    scatter: Symmetric

    @classmethod
    def of_point(cls, point: Vector, weight: Any) -> Moments:
        zero = jnp.zeros_like(point.x)
        return cls(weight + zero, point, Symmetric(zero, zero, zero))

    @classmethod
    def of_sums(cls, sums: Float[Array, "*batch 6"], anchor: Vector) -> Moments:
        """From summed `powers` of the points' offsets from `anchor`."""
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
        # What is left of an emptied set is rounding error.
        return Moments(count, mean, _nonnegative(scatter * (count > 0)))

    def pooled(self, groups: Int[Array, " set"], num_groups: int) -> Moments:
        """The moments of the union of each group of sets, along the first axis."""

        def total(tree: Any) -> Any:
            return sum_by(tree, groups, num_groups)

        count = total(self.count)
        mean = total(self.mean * self.count) * (1 / jnp.maximum(count, 1))
        between = (self.mean - take(mean, groups)).outer() * self.count
        return Moments(count, mean, total(self.scatter + between))


def powers(offset: Vector) -> Float[Array, "*batch 6"]:
    """1, x, y, x², xy and y²."""
    square = offset.outer()
    return jnp.stack(
        [jnp.ones_like(offset.x), offset.x, offset.y, square.xx, square.xy, square.yy], axis=-1
    )


def sum_by(tree: Any, groups: Int[Array, " row"], num_groups: int) -> Any:
    """Sum the rows of every array of a pytree by group."""
    if num_groups == 1:
        return jax.tree.map(lambda leaf: leaf.sum(0, keepdims=True), tree)
    return jax.tree.map(lambda leaf: jax.ops.segment_sum(leaf, groups, num_groups), tree)


def _nonnegative(scatter: Symmetric) -> Symmetric:
    return Symmetric(jnp.maximum(scatter.xx, 0), scatter.xy, jnp.maximum(scatter.yy, 0))


class StudentT(NamedTuple):
    """The density exp(log_peak) (1 + dᵀ metric d)^(−power / 2), where d = x − mean."""

    mean: Vector
    metric: Symmetric
    log_peak: Array
    power: Array

    def log_density(self, point: Vector) -> Array:
        distance = jnp.abs(self.metric.quadratic(point - self.mean))
        return self.log_peak - self.power / 2 * jnp.log1p(distance)


class NormalInverseWishart(NamedTuple):
    """cov ~ InverseWishart(dof, scale), and mean ~ Normal(centre, cov / strength)."""

    centre: Vector
    strength: Array
    dof: Array
    scale: Symmetric

    def given(self, data: Moments) -> NormalInverseWishart:
        strength = self.strength + data.count
        gap, share = data.mean - self.centre, data.count / strength
        scale = self.scale + data.scatter + gap.outer() * (self.strength * share)
        return NormalInverseWishart(
            self.centre + gap * share, strength, self.dof + data.count, scale
        )

    def point_estimate(self) -> tuple[Vector, Symmetric]:
        """The mean and covariance of eqs. (10) and (11), with the paper's "+3"."""
        return self.centre, self.scale * (1 / (self.dof + 3))

    def predictive(self) -> StudentT:
        """The distribution of a new point. In the plane its gamma functions cancel."""
        shrink = self.strength / (self.strength + 1)
        peak = (self.dof - 1) * shrink * jax.lax.rsqrt(self.scale.determinant()) / (2 * jnp.pi)
        return StudentT(self.centre, self.scale.inverse() * shrink, jnp.log(peak), self.dof + 1)

    def log_densities(self, mean: Vector, cov: Symmetric) -> tuple[Array, Array]:
        """log p(mean | cov) and log p(cov)."""
        of_mean = Gaussian.of(self.centre, cov * (1 / self.strength)).log_density(mean)
        precision = cov.inverse()
        trace = (self.scale @ Vector(precision.xx, precision.xy)).x
        trace += (self.scale @ Vector(precision.xy, precision.yy)).y
        of_cov = self.dof * jnp.log(self.scale.determinant() / 4) - trace
        of_cov -= (self.dof + 3) * jnp.log(cov.determinant())
        return of_mean, of_cov / 2 - multigammaln(self.dof / 2, 2)

    def log_evidence(self, data: Moments) -> Array:
        """The density of the data, with the mean and covariance integrated out."""

        def log_normaliser(family: NormalInverseWishart) -> Array:
            # Γ(ν/2) Γ((ν−1)/2) is Γ(ν−1) 2^−ν times a constant, by the duplication formula.
            log_volume = family.dof / 2 * jnp.log(family.scale.determinant())
            return gammaln(family.dof - 1) - log_volume - jnp.log(family.strength)

        log_ratio = log_normaliser(self.given(data)) - log_normaliser(self)
        return log_ratio - data.count * jnp.log(2 * jnp.pi)

    def gamma_shapes(self) -> Float[Array, "2 *batch"]:
        """The shapes of the gamma variates that `draw` needs."""
        return jnp.stack([self.dof, self.dof - 1]) / 2

    def draw(
        self, log_gammas: Float[Array, "2 *batch"], normals: Float[Array, "3 *batch"]
    ) -> tuple[Vector, Symmetric]:
        """A mean and a covariance, by Bartlett's decomposition of the Wishart precision."""
        first, second = jnp.exp(-0.5 * log_gammas) / jnp.sqrt(2)
        # The two rows of the inverse Bartlett factor, coloured by the scale.
        across = self.scale.root_times(Vector(first, jnp.zeros_like(first)))
        along = self.scale.root_times(Vector(-normals[0] * first * second, second))
        offset = (across * normals[1] + along * normals[2]) * jax.lax.rsqrt(self.strength)
        return self.centre + offset, across.outer() + along.outer()


def dirichlet_log_evidence(concentration: Array, counts: Array, axis: int) -> Array:
    """The probability of sequences with these counts, their frequencies integrated out."""
    total = concentration.sum(axis)
    entries = (gammaln(concentration + counts) - gammaln(concentration)).sum(axis)
    return (entries + gammaln(total) - gammaln(total + counts.sum(axis))).sum()
