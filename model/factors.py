"""The standard forms of terms in a log density, from which conjugate conditionals follow.

A site's prior and a piece of the likelihood are often of one form. For example, a normal prior is a
Gaussian term with one observation, and the positions in one part of one image are a Gaussian term
with many. An update that handles the form therefore handles any model that is built from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import multigammaln
from jaxtyping import Array, Float

from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.position_families import is_normal, unexpanded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counts:
    """Categorical observations summarised by counts, with log density Σ counts · log probs."""

    probs: Array
    counts: Array

    def log_density(self) -> Array:
        return self.counts * safe_log(self.probs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gaussians:
    """Sets of observations of Normal(loc, cov), each summarised by its count, mean and scatter.

    Independent normal numbers are held as vectors of length one.
    """

    loc: Float[Array, "*#batch size"]
    cov: Float[Array, "*#batch size size"]
    mean: Float[Array, "*batch size"]
    count: Any = 1.0  # type: ignore[assignment]
    scatter: matrices.Entries | None = None

    @property
    def residual(self) -> Float[Array, "*batch size"]:
        return self.mean - self.loc

    def terms(self) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
        """Return the sum of the squared Mahalanobis distances, and count · log det(cov)."""
        if (size := self.cov.shape[-1]) > matrices.LARGEST_UNROLLED:
            root = matrices.cholesky(self.cov)
            squares = jnp.sum(matrices.solve_lower(root, self.residual[..., None]) ** 2, (-2, -1))
            log_determinant = 2 * jnp.log(jnp.sum(root * jnp.eye(size), axis=-1)).sum(axis=-1)
        else:
            precision, log_determinant = matrices.inverse(self.cov)
            gaps = [self.mean[..., i] - self.loc[..., i] for i in range(size)]
            squares = self.count * matrices.quadratic(precision, gaps)
            if self.scatter is not None:
                squares += matrices.trace_of_product(precision, self.scatter)
        return squares, jnp.broadcast_to(self.count * log_determinant, squares.shape)

    def log_density(self) -> Float[Array, "*batch"]:
        squares, volume = self.terms()
        found = -(squares + volume + self.count * self.cov.shape[-1] * jnp.log(2 * jnp.pi)) / 2
        return jnp.where(self.count > 0, found, 0)

    def as_vectors(self) -> tuple[Float[Array, "*#batch size"], Float[Array, "*#batch size size"]]:
        """Return a mean vector and a covariance matrix, even if the entries are independent."""
        if self.mean.shape[-1] > 1:
            return self.loc, self.cov
        loc, cov = jnp.broadcast_arrays(self.loc[..., 0], self.cov[..., 0, 0], self.mean[..., 0])[
            :2
        ]
        return loc, cov[..., None] * jnp.eye(loc.shape[-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dirichlet:
    """A Dirichlet prior. A beta prior on x is held as one on (x, 1 − x)."""

    concentration: Float[Array, "*#batch entry"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InverseWishart:
    """An inverse-Wishart prior, in SciPy's convention."""

    dof: Float[Array, "*#batch"]
    scale: Float[Array, "*#batch size size"]

    def log_prob(self, cov: Float[Array, "*batch size size"]) -> Float[Array, "*batch"]:
        size, (precision, log_determinant) = cov.shape[-1], matrices.inverse(cov)
        scale = [jnp.unstack(row, axis=-1) for row in jnp.unstack(self.scale, axis=-2)]
        found = self.dof * (matrices.inverse(self.scale)[1] - size * jnp.log(2))
        found -= (self.dof + size + 1) * log_determinant + matrices.trace_of_product(
            precision, scale
        )
        return found / 2 - multigammaln(self.dof / 2, size)


Form = Counts | Gaussians | Dirichlet | InverseWishart


def form_of(distribution: dist.Distribution, value: Array) -> Form | None:
    """Return the standard form of a site's density, or None if it has none.

    A log-normal site is described by the Gaussian form of its logarithm.
    """

    def real(array: Any) -> Array:
        return jnp.asarray(array, float)

    base, normal = unexpanded(distribution), is_normal(distribution)
    while isinstance(base, dist.Independent):
        base = unexpanded(base.base_dist)
    if normal or type(base) is dist.LogNormal:
        value = real(value) if normal else jnp.log(value)
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, distribution.shape()))
        if base.event_shape:
            return Gaussians(real(base.loc), real(base.covariance_matrix), value)
        variance = real(base.scale)[..., None, None] ** 2
        return Gaussians(real(base.loc)[..., None], variance, value[..., None])
    if type(base) is dist.Dirichlet:
        return Dirichlet(real(base.concentration))
    if type(base) is dist.Beta:
        pair = jnp.broadcast_arrays(real(base.concentration1), real(base.concentration0))
        return Dirichlet(jnp.stack(pair, axis=-1))
    if type(base) is dist.InverseWishart:
        return InverseWishart(real(base.concentration), real(base.scale_matrix))
    if type(base) in (dist.BernoulliProbs, dist.CategoricalProbs):
        probs = real(base.probs)
        probs = jnp.stack([1 - probs, probs], -1) if type(base) is dist.BernoulliProbs else probs
        counts = real(value[..., None] == jnp.arange(probs.shape[-1]))
        return Counts(probs, counts * jnp.ones((*distribution.shape(), 1)))
    return None


def log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """Evaluate the distribution's log density, avoiding LAPACK for small covariance matrices."""
    form, base = form_of(distribution, value), unexpanded(distribution)
    size = 0 if isinstance(base, dist.Independent) else (0, *base.event_shape)[-1]
    if isinstance(form, Gaussians | InverseWishart) and 0 < size <= matrices.LARGEST_UNROLLED:
        return form.log_density() if isinstance(form, Gaussians) else form.log_prob(value)
    found = distribution.log_prob(value)
    # A bound can depend on other sites, so a value can leave the support. Masked entries are
    # exempt, because they may take any value.
    if hasattr(support := base.support, "lower_bound") and not isinstance(
        base, dist.MaskedDistribution
    ):
        found = jnp.where(support(value), found, -jnp.inf)
    return found
