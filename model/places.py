"""Where parts put their features: NumPyro's distributions, in forms that suit many features."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.model.distributions import PlanarNormal
from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.loops import read
from sharedparts.model.rows import Owner, Rows, row_of

# From a position, its image and its category to the density under each part, or under one.
Density = Callable[[Array, Array, Array, Array | None], Array]

_MOST_UNROLLED_AXES = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Elliptical:
    """Gaussian places, or Student-t ones if they have `dof`."""

    loc: Rows[Float[Array, "row part axis"]]
    cov: Rows[Float[Array, "row part axis axis"]]
    dof: Rows[Float[Array, "row part"]] | None = None

    @property
    def num_parts(self) -> int:
        return self.loc.values.shape[1]

    def density(self) -> Density:
        size = self.loc.values.shape[-1]
        means = Rows(jnp.unstack(self.loc.values, axis=-1), self.loc.owner)
        precision, log_determinant = matrices.inverse(self.cov.values)
        shapes = Rows(
            (precision, -(log_determinant + size * jnp.log(2 * jnp.pi)) / 2), self.cov.owner
        )
        if (dof := self.dof) is not None:
            half = dof.values / 2
            gain = gammaln(half + size / 2) - gammaln(half) - size / 2 * jnp.log(half)
            tails = Rows((dof.values, gain), dof.owner)

        def log_density(
            position: Array, image: Array, category: Array, part: Array | None
        ) -> Array:
            mean, (precision, log_peak) = (
                _entries(rows, image, category, part) for rows in (means, shapes)
            )
            distance = matrices.quadratic(precision, [position[i] - m for i, m in enumerate(mean)])
            if dof is None:
                return log_peak - distance / 2
            freedom, gain = _entries(tails, image, category, part)
            return log_peak + gain - (freedom + size) / 2 * jnp.log1p(distance / freedom)

        return log_density

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        normal_key, tail_key = jax.random.split(key)
        roots = Rows(jnp.linalg.cholesky(self.cov.values), self.cov.owner)
        mean, root = (_entries(rows, image, category, part) for rows in (self.loc, roots))
        offset = root @ jax.random.normal(normal_key, mean.shape)
        if self.dof is not None:
            half = _entries(self.dof, image, category, part) / 2
            offset *= jnp.sqrt(half / jax.random.gamma(tail_key, half))
        return mean + offset


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AnyFamily:
    """Any other family over vectors. `loc`, `cov` and `scale` are rough, and serve summaries."""

    distribution: dist.Distribution
    owner: Owner = field(metadata={"static": True})
    num_parts: int = field(metadata={"static": True})

    @property
    def loc(self) -> Rows[Array]:
        return self._moment("mean", 0.0)

    @property
    def cov(self) -> Rows[Array]:
        variance = self._moment("variance", 1.0)
        identity = jnp.eye(variance.values.shape[-1])
        return Rows(variance.values[..., None] * identity, variance.owner)

    @property
    def scale(self) -> Rows[Array]:
        return jax.tree.map(jnp.sqrt, self._moment("variance", 1.0))

    @property
    def is_elementwise(self) -> bool:
        """Whether its density is known to be plain arithmetic, with no call of a library."""
        inner = unexpanded(getattr(self.distribution, "base_dist", self.distribution))
        return type(inner) in (dist.Uniform, dist.Laplace, dist.Cauchy, dist.StudentT)

    def density(self) -> Density:
        def masked(distribution: dist.Distribution, position: Array) -> Array:
            # Without validation, NumPyro's densities go on outside their support.
            inside = distribution.support(position)
            return jnp.where(inside, distribution.log_prob(position), -jnp.inf)

        def log_density(
            position: Array, image: Array, category: Array, part: Array | None
        ) -> Array:
            found = self._evaluate(lambda one: masked(one, position), 0, image, category, part)
            return jnp.broadcast_to(found, self.num_parts) if part is None else found

        return log_density

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        return self._evaluate(lambda one: one.sample(key), 1, image, category, part)

    def _evaluate(
        self,
        function: Callable[[dist.Distribution], Array],
        event_dim: int,
        image: Array,
        category: Array,
        part: Array | None,
    ) -> Array:
        """Cut the distribution down to one cell if that can be done, and otherwise the result."""
        row = row_of(self.owner, image, category)
        try:
            return function(_cell_of(self.distribution, row, part))
        except _CannotIndexError:
            return _cell(function(self.distribution), event_dim, row, part)

    def _moment(self, name: str, otherwise: float) -> Rows[Array]:
        try:
            value = getattr(self.distribution, name)
        except NotImplementedError:
            value = jnp.nan
        value = jnp.where(jnp.isfinite(value), value, otherwise)
        return Rows.of(value, self.owner, (self.num_parts, *self.distribution.event_shape))


Place = Elliptical | AnyFamily


def place_of(distribution: dist.Distribution, owner: Owner, num_parts: int) -> Place:
    """The quickest form of a distribution over vectors with the batch shape (row, part)."""
    found = normal_parameters(distribution)
    base = unexpanded(distribution)
    if type(base) is dist.MultivariateStudentT:
        found = base.loc, base.scale_tril @ base.scale_tril.mT
    if found is None or (size := distribution.event_shape[0]) > _MOST_UNROLLED_AXES:
        return AnyFamily(base, owner, num_parts)
    return Elliptical(
        Rows.of(found[0], owner, (num_parts, size)),
        Rows.of(found[1], owner, (num_parts, size, size)),
        Rows.of(base.df, owner, (num_parts,)) if hasattr(base, "df") else None,
    )


def is_normal(distribution: dist.Distribution) -> bool:
    """Whether it is a normal distribution, over numbers or arrays of any shape."""
    base = unexpanded(distribution)
    if isinstance(base, dist.Independent):
        return is_normal(base.base_dist)
    return type(base) in (dist.Normal, dist.MultivariateNormal, PlanarNormal)


def normal_parameters(distribution: dist.Distribution) -> tuple[Array, Array] | None:
    """The mean and covariance, if this is a normal distribution over vectors."""
    if not is_normal(distribution) or len(distribution.event_shape) != 1:
        return None
    if not isinstance(base := unexpanded(distribution), dist.Independent):
        return base.loc, base.covariance_matrix
    normal = unexpanded(base.base_dist)
    return normal.loc, jnp.atleast_1d(normal.scale)[..., None] ** 2 * jnp.eye(base.event_shape[0])


def unexpanded(distribution: dist.Distribution) -> dist.Distribution:
    while isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _entries(rows: Rows, image: Array, category: Array, part: Array | None) -> Array:
    if part is None:
        return rows.at(image, category)
    row = row_of(rows.owner, image, category)
    return jax.tree.map(lambda leaf: leaf[row, part], rows.values)


def _cell(array: Array, event_dim: int, row: Array | int, part: Array | None) -> Array:
    """Index the batch axes (row, part), either of which may be missing or left to broadcast."""
    array = jnp.asarray(array)
    if (rank := array.ndim - event_dim) <= 0:
        return array
    if rank == 2:
        array = array[0] if len(array) == 1 else read(array, row)
    return array if part is None else array[0] if len(array) == 1 else read(array, part)


class _CannotIndexError(Exception):
    pass


def _cell_of(
    distribution: dist.Distribution, row: Array | int, part: Array | None, inner: int = 0
) -> dist.Distribution:
    """Build the distribution again from one cell of each argument.

    `inner` of its batch axes belong to a distribution around it, such as `Independent`.
    """
    rank = len(distribution.batch_shape)
    if isinstance(distribution, dist.ExpandedDistribution):
        base = _cell_of(distribution.base_dist, row, part, inner)
        return base.expand(
            jnp.broadcast_shapes(base.batch_shape, distribution.batch_shape[rank - inner :])
        )
    arguments = {}
    for name in inspect.signature(type(distribution).__init__).parameters:
        value = getattr(distribution, name, None)
        if name in ("self", "validate_args", "precision_matrix", "covariance_matrix"):
            continue
        if isinstance(value, dist.Distribution):
            extra = max(len(value.batch_shape) - rank, 0)
            arguments[name] = _cell_of(value, row, part, inner + extra)
        elif name in distribution.arg_constraints and value is not None:
            event_dim = distribution.arg_constraints[name].event_dim
            arguments[name] = _cell(value, event_dim + inner, row, part)
        elif isinstance(value, int):
            arguments[name] = value
        else:
            raise _CannotIndexError
    try:
        return type(distribution)(**arguments)
    except TypeError as error:
        raise _CannotIndexError from error
