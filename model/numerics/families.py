"""Conjugate families: the normal-inverse-Wishart in the plane, and the Dirichlet."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln, multigammaln
from jaxtyping import Array

from sharedparts.model.numerics.moments import Moments
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.precision import log1p


class StudentT(NamedTuple):
    """The density exp(log_peak) (1 + dᵀ metric d)^(−power / 2), where d = x − mean."""

    mean: Vector
    metric: Symmetric
    log_peak: Array
    power: Array

    def log_density(self, point: Vector) -> Array:
        distance = jnp.abs(self.metric.quadratic(point - self.mean))
        return self.log_peak - self.power / 2 * log1p(distance)


class NormalInverseWishart(NamedTuple):
    """cov ~ InverseWishart(dof, scale), and mean ~ Normal(centre, cov / strength).

    If a model conditions on the mean or the covariance, that is `held_mean` or `held_cov`.
    """

    centre: Vector
    strength: Array
    dof: Array
    scale: Symmetric
    held_mean: Vector | None = None
    held_cov: Symmetric | None = None

    @property
    def collapses(self) -> bool:
        """Whether both the mean and the covariance can be integrated out."""
        return self.held_mean is None and self.held_cov is None

    def given(self, data: Moments) -> NormalInverseWishart:
        """Return the posterior given points with these moments."""
        strength = self.strength + data.count
        gap, share = data.mean - self.centre, data.count / strength
        scale = self.scale + data.scatter + gap.outer() * (self.strength * share)
        centre, dof = self.centre + gap * share, self.dof + data.count
        return self._replace(centre=centre, strength=strength, dof=dof, scale=scale)

    def _given_held_mean(self) -> NormalInverseWishart:
        if self.held_mean is None:
            return self
        scale = self.scale + (self.held_mean - self.centre).outer() * self.strength
        certain = jnp.full_like(self.strength, jnp.inf)
        return self._replace(centre=self.held_mean, strength=certain, dof=self.dof + 1, scale=scale)

    def point_estimate(self) -> tuple[Vector, Symmetric]:
        """The mean and covariance of eqs. (10) and (11), with the paper's "+3"."""
        centre, _, dof, scale, _, held_cov = self._given_held_mean()
        return centre, held_cov or scale * (1 / (dof + 3))

    def predictive(self) -> StudentT:
        """Return a new point's Student-t distribution, whose gamma functions cancel in 2D."""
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
        """Return the log density of the data, with the mean and covariance integrated out."""

        def log_normaliser(family: NormalInverseWishart) -> Array:
            # Γ(ν/2) Γ((ν−1)/2) is Γ(ν−1) 2^−ν times a constant, by the duplication formula.
            log_volume = family.dof / 2 * jnp.log(family.scale.determinant())
            return gammaln(family.dof - 1) - log_volume - jnp.log(family.strength)

        log_ratio = log_normaliser(self.given(data)) - log_normaliser(self)
        return log_ratio - data.count * jnp.log(2 * jnp.pi)


def dirichlet_log_evidence(concentration: Array, counts: Array, axis: int) -> Array:
    """Return the log probability of sequences with these counts, under a Dirichlet prior.

    The probabilities of the categories are integrated out.
    """
    total = concentration.sum(axis)
    entries = (gammaln(concentration + counts) - gammaln(concentration)).sum(axis)
    return (entries + gammaln(total) - gammaln(total + counts.sum(axis))).sum()


def stirling_remainder(x: Array) -> Array:
    """Return log Γ(x) minus Stirling's approximation, from three terms of its series."""
    return (1 / 12 - (1 / 360 - 1 / 1260 / x**2) / x**2) / x


@jax.custom_jvp
def log_rising(start: Array, steps: Array) -> Array:
    """Return log Γ(start + steps) − log Γ(start), up to a term that depends only on `steps`.

    That term is left out because it is large, and would use up float32's precision.
    """
    if jnp.result_type(start, steps) != jnp.float32:
        return jnp.where(steps > 0, -betaln(start, jnp.where(steps > 0, steps, 1)), 0)
    # Stirling's series, three steps further up, is exact to float32's precision and vectorises.
    low, count = start + 3, jnp.where(steps > 0, steps, 1)
    high = low + count

    stepped_over = math.prod((start + i) / (start + i + count) for i in range(3))
    found = (low - 0.5) * jnp.log1p(count / low) + count * jnp.log1p(low / count)
    found = found + jnp.log(stepped_over) + stirling_remainder(high) - stirling_remainder(low)
    return jnp.where(steps > 0, found, 0)


@log_rising.defjvp
def _log_rising_slope(
    point: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Approximate the derivative with respect to `start` only, to four digits.

    The approximation compiles quickly, and is accurate enough because it only guides proposals.
    """

    def digamma(x: Array) -> Array:
        return jnp.log(x + 2.5) + (x + 2.5) ** -2 / 24 - 1 / x - 1 / (x + 1) - 1 / (x + 2)

    start, steps = point
    return log_rising(start, steps), (digamma(start + steps) - digamma(start)) * tangents[0]
