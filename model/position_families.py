"""The parts' position distributions, in forms that are fast to evaluate for many features.

`position_family_of` converts a NumPyro distribution that was given to `observe`. Gaussian and
Student-t distributions become `Elliptical`, whose density is written out. Any other becomes
`AnyFamily`, which traces the distribution's own methods. See `rows.py` for the terms row, owner and
cell.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.families import stirling_remainder
from sharedparts.model.numerics.graphs import Traced
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.precision import log1p
from sharedparts.model.rows import Owner, Rows, row_of
from sharedparts.model.tabulation import Tabulated, is_arithmetic, tabulated

# A function of (position, image, category, part) that returns the log density under that part, or
# under every part if the part is None.
Density = Callable[[Array, Array, Array, Array | None], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Elliptical:
    """Gaussian position distributions, or Student-t ones if `dof` is given."""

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
        tables: list[Rows] = [means, shapes]
        if (dof := self.dof) is not None:
            tails = 1 / dof.values, (dof.values + size) / 2, _log_peak_ratio(dof.values, size)
            tables.append(Rows(tails, dof.owner))

        def of_entries(position: Array, entries: list[Any]) -> Array:
            mean, (precision, log_peak), *tails, _ = entries
            distance = matrices.quadratic(precision, [position[i] - m for i, m in enumerate(mean)])
            # An empty part can draw a covariance so nearly singular that rounding makes this hugely
            # negative, and the part would then take features from far away.
            distance = jnp.abs(distance)
            if not tails:
                return log_peak - distance / 2
            per_dof, power, gain = tails[0]
            return log_peak + gain - power * log1p(distance * per_dof)

        return Tabulated(tables, of_entries, self.num_parts)

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        normal_key, tail_key = jax.random.split(key)
        roots = Rows(matrices.cholesky(self.cov.values), self.cov.owner)
        mean, root = (rows.cell(image, category, part) for rows in (self.loc, roots))
        offset = root @ jax.random.normal(normal_key, mean.shape)
        if self.dof is not None:
            half = self.dof.cell(image, category, part) / 2
            offset *= jnp.sqrt(half / jax.random.gamma(tail_key, half))
        return mean + offset


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AnyFamily:
    """A distribution of any other family, stored as traced functions of its parameters.

    Attributes:
        loc: The mean, where it is known. It is used only for rough summaries.
        variance: The variance, or 1 where it is unknown. It too is used only for rough summaries.
        of_all_parts: A function of (point, row) that returns the log density under every part.
        of_one_part: A function of (point, row, part) that returns the log density under that part.
        draw: A function of (key, row, part) that samples a point, or None if the family cannot be
            sampled.
        owner: What the rows of the batch belong to.
        num_rows: The number of rows in the batch.
    """

    loc: Rows[Array]
    variance: Rows[Array]
    of_all_parts: Traced
    of_one_part: Traced
    draw: Traced | None
    owner: Owner = field(metadata={"static": True})
    num_rows: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        distribution: dist.Distribution,
        owner: Owner,
        num_parts: int,
        unknown_mean: float = 0.0,
    ) -> AnyFamily:
        def moment(name: str, otherwise: float) -> Rows[Array]:
            try:
                value = getattr(distribution, name)
            except NotImplementedError:
                value = jnp.nan
            value = jnp.where(jnp.isfinite(value), value, otherwise)
            return Rows.of(value, owner, (num_parts, *distribution.event_shape))

        def in_cell(function: Callable[..., Array], rank: int, row: Array, part: Any) -> Array:
            """Apply the function to one cell's distribution, or failing that, index its result."""
            try:
                return function(_cell_of(distribution, row, part))
            except _CannotIndexError:
                return _cell(function(distribution), rank, row, part)

        def log_density(point: Array, row: Array, part: Array | None = None) -> Array:
            found = in_cell(partial(_log_density, point, part is not None), 0, row, part)
            return jnp.broadcast_to(found, num_parts) if part is None else found

        def sample(key: Array, row: Array, part: Array) -> Array:
            return in_cell(lambda one: one.sample(key), len(distribution.event_shape), row, part)

        point, index, draw = np.zeros(distribution.event_shape), np.int32(0), None
        with suppress(NotImplementedError):
            draw = Traced.of(sample, np.zeros(2, np.uint32), index, index)
        num_rows = math.prod(distribution.batch_shape[:-1])
        return cls(
            moment("mean", unknown_mean),
            moment("variance", 1.0),
            Traced.of(log_density, point, index),
            Traced.of(log_density, point, index, index),
            draw,
            owner if num_rows > 1 else "all",
            num_rows,
        )

    @property
    def num_parts(self) -> int:
        return self.loc.values.shape[1]

    @property
    def cov(self) -> Rows[Array]:
        return jax.tree.map(lambda x: x[..., None] * jnp.eye(x.shape[-1]), self.variance)

    @property
    def scale(self) -> Rows[Array]:
        return jax.tree.map(jnp.sqrt, self.variance)

    @property
    def is_elementwise(self) -> bool:
        """Whether the density applies only scalar arithmetic to a point, as tabulation needs."""
        return is_arithmetic(self.of_one_part)

    def density(self) -> Density:
        if self.is_elementwise:
            return tabulated(self.of_one_part, self.owner, self.num_rows, self.num_parts)

        def log_density(point: Array, image: Array, category: Array, part: Array | None) -> Array:
            row = row_of(self.owner, image, category)
            return (
                self.of_all_parts(point, row)
                if part is None
                else self.of_one_part(point, row, part)
            )

        return log_density

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        if self.draw is None:
            raise NotImplementedError(
                "A distribution that was given to observe has no sample method."
            )
        return self.draw(jax.random.key_data(key)[:2], row_of(self.owner, image, category), part)


PositionFamily = Elliptical | AnyFamily


def position_family_of(
    distribution: dist.Distribution, owner: Owner, num_parts: int
) -> PositionFamily:
    """Convert a distribution over vectors, with batch shape (row, part), to its fastest form."""
    found = _normal_parameters(distribution)
    base = unexpanded(distribution)
    if type(base) is dist.MultivariateStudentT:
        found = base.loc, base.scale_tril @ base.scale_tril.mT
    if found is None or (size := distribution.event_shape[0]) > matrices.LARGEST_UNROLLED:
        return AnyFamily.of(base, owner, num_parts)
    return Elliptical(
        Rows.of(found[0], owner, (num_parts, size)),
        Rows.of(found[1], owner, (num_parts, size, size)),
        Rows.of(base.df, owner, (num_parts,)) if hasattr(base, "df") else None,
    )


def has_statistics(family: object) -> bool:
    """Whether the count, mean and scatter of the points are the family's sufficient statistics."""
    return isinstance(family, Elliptical) and family.dof is None


def is_normal(distribution: dist.Distribution) -> bool:
    """Whether the distribution is normal, over scalars or over arrays of any shape."""
    base = unexpanded(distribution)
    if isinstance(base, dist.Independent):
        return is_normal(base.base_dist)
    return type(base) in (dist.Normal, dist.MultivariateNormal)


def _normal_parameters(distribution: dist.Distribution) -> tuple[Array, Array] | None:
    """The mean and covariance, if this is a normal distribution over vectors."""
    if not is_normal(distribution) or len(distribution.event_shape) != 1:
        return None
    if not isinstance(base := unexpanded(distribution), dist.Independent):
        return base.loc, base.covariance_matrix
    normal = unexpanded(base.base_dist)
    return normal.loc, jnp.atleast_1d(normal.scale)[..., None] ** 2 * jnp.eye(base.event_shape[0])


def unexpanded(distribution: dist.Distribution) -> dist.Distribution:
    """Return the distribution without any wrappers that `expand` or a plate has added."""
    while isinstance(distribution, dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _log_peak_ratio(dof: Any, size: int) -> Array:
    """Return the log of a Student-t's peak density over that of the matching Gaussian.

    For many degrees of freedom, the two gamma functions cancel to less than their rounding error. A
    sampler would climb that noise, so Stirling's series takes over.
    """
    half, step = jnp.asarray(dof, float) / 2, size / 2
    few, many = jnp.minimum(half, 9), jnp.maximum(half, 7)

    series = (many + step - 0.5) * jnp.log1p(step / many) - step
    series += stirling_remainder(many + step) - stirling_remainder(many)
    return jnp.where(half < 8, gammaln(few + step) - gammaln(few) - step * jnp.log(few), series)


def _log_density(point: Array, is_one_part: bool, distribution: dist.Distribution) -> Array:
    """Return the log density of a point, which is −∞ outside the support.

    A few independent axes are evaluated one at a time, so that XLA vectorises over the parts.
    """
    is_short = point.ndim == 1 and len(point) <= matrices.LARGEST_UNROLLED
    has_axes = type(distribution) is dist.Independent and not distribution.base_dist.event_shape
    if is_one_part and is_short and has_axes and not distribution.batch_shape:
        axes = [_cell_of(distribution.base_dist, 0, axis) for axis in range(len(point))]
        return sum(
            (_log_density(x, True, one) for x, one in zip(point, axes, strict=True)), jnp.zeros(())
        )
    entry = unexpanded(distribution.base_dist if has_axes else distribution)
    if type(entry) is dist.StudentT:
        dof, z = entry.df, (point - entry.loc) / entry.scale
        log_peak = _log_peak_ratio(dof, 1) - jnp.log(entry.scale * jnp.sqrt(2 * jnp.pi))
        found = log_peak - (dof + 1) / 2 * jnp.log1p(z**2 * (1 / dof))
        found, event_axes = jnp.broadcast_to(found, distribution.shape()), distribution.event_dim
        return found.sum(tuple(range(-event_axes, 0))) if event_axes else found
    # Without validation, NumPyro's `log_prob` can be finite outside the support.
    return jnp.where(distribution.support(point), distribution.log_prob(point), -jnp.inf)


def _cell(array: Array, event_dim: int, row: Array | int, part: Any) -> Array:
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
    distribution: dist.Distribution, row: Array | int, part: Any, inner: int = 0
) -> dist.Distribution:
    """Rebuild the distribution for a single cell, by indexing each of its arguments.

    The last `inner` batch axes are left whole, because they belong to an enclosing distribution
    such as `Independent`.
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
