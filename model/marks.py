"""Marks: extra observations per feature, which are independent of the others given the part.

A mark multiplies the likelihood of eq. (2) by p(mark | part). A missing value multiplies it by 1,
which assumes that values are missing at random.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model.numerics.loops import read
from sharedparts.model.position_families import AnyFamily, Elliptical, PositionFamily, unexpanded
from sharedparts.model.rows import Owner, Rows, joined

_CATEGORICAL = dist.CategoricalProbs, dist.CategoricalLogits
_BERNOULLI = dist.BernoulliProbs, dist.BernoulliLogits

# A distribution with the batch shape (row, part), the owner of its rows, and its number of parts.
Piece = tuple[dist.Distribution, Owner, int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mark:
    """One mark's distribution under each part. Values are floats, with NaN for a missing one.

    Attributes:
        name: The mark's name in the corpus.
        is_log: Whether `families` describe the mark's logarithm. This lets a log-normal mark be
            treated as Gaussian.
        table: The probability of each level if the mark is categorical, and otherwise None.
        families: The distributions of a mark that is not categorical. Each covers a consecutive
            range of parts.
        stand_in: A valid value that replaces missing ones, so that gradients stay finite.
        is_circular: Whether the mark is an angle.
    """

    name: str = field(metadata={"static": True})
    is_log: bool = field(metadata={"static": True})
    table: Rows[Float[Array, "row part level"]] | None
    families: tuple[PositionFamily, ...]
    stand_in: Array
    is_circular: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, name: str, pieces: Sequence[Piece], categories: Int[Array, " image"]) -> Mark:
        bases = [unexpanded(distribution) for distribution, _, _ in pieces]
        if all(type(base) in _CATEGORICAL + _BERNOULLI for base in bases):
            tables = [_table(base, *piece[1:]) for base, piece in zip(bases, pieces, strict=True)]
            if len({table.values.shape[-1] for table in tables}) > 1:
                raise ValueError(
                    f"The distributions of the mark {name!r} have different numbers of levels. "
                    "Give each of them one probability per level of the mark."
                )
            return cls(name, False, joined(tables, categories), (), jnp.zeros(()))
        is_log = all(type(base) is dist.LogNormal for base in bases)

        def family(base: dist.Distribution, owner: Owner, count: int) -> PositionFamily:
            if not (is_log or type(base) is dist.Normal):
                return AnyFamily.of(base, owner, count, unknown_mean=jnp.nan)
            loc, scale = (jnp.asarray(x, float)[..., None] for x in (base.loc, base.scale))
            variance = Rows.of(scale[..., None] ** 2, owner, (count, 1, 1))
            return Elliptical(Rows.of(loc, owner, (count, 1)), variance)

        families = (family(base, *piece[1:]) for base, piece in zip(bases, pieces, strict=True))
        stand_in = jnp.asarray(bases[0].support.feasible_like(jnp.zeros(())), float).ravel()[0]
        is_circular = all(base.support is dist.constraints.circular for base in bases)
        return cls(name, is_log, None, tuple(families), stand_in, is_circular)

    @property
    def num_parts(self) -> int:
        return self.table.values.shape[1] if self.table else sum(x.num_parts for x in self.families)

    def point(self, value: Array) -> Array:
        """Transform a value to the scale of `table` or `families`, filling it in if missing."""
        value = jnp.where(jnp.isnan(value), self.stand_in, value)
        return jnp.log(jnp.where(value > 0, value, 1)) if self.is_log else value

    def log_jacobian(self, value: Array) -> Array:
        """Return the log Jacobian of `point`, or −∞ for a value that no part can generate."""
        point, is_valid = self.point(value), (value > 0) | (not self.is_log)
        if self.table:
            is_valid = (point >= 0) & (point < self.table.values.shape[-1]) & (point % 1 == 0)
        return jnp.where(jnp.isnan(value), 0, jnp.where(is_valid, -point * self.is_log, -jnp.inf))

    def density(self) -> Callable[[Array, Array, Array], Float[Array, " part"]]:
        """A function from a value, its image and its category to each part's log density."""
        densities = [(isinstance(x, Elliptical), x.density()) for x in self.families]
        if self.table:
            probs = self.table.values  # A level that is ruled out must get −∞, and no gradient.
            logs = jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1, probs)))
            table = Rows(logs.mT, self.table.owner)

        def log_density(value: Array, image: Array, category: Array) -> Array:
            point = self.point(value)
            if self.table:
                level = jnp.clip(point.astype(jnp.int32), 0, probs.shape[-1] - 1)
                found = read(table.at(image, category), level)
            else:
                found = jnp.hstack(
                    [
                        f(point[None] if wraps else point, image, category, None)
                        for wraps, f in densities
                    ]
                )
            return jnp.where(jnp.isnan(value), 0, found) + self.log_jacobian(value)

        return log_density

    def moments(self, categories: Int[Array, " image"]) -> tuple[Rows[Array], Rows[Array]]:
        """Each part's mean and variance of the `point`, for a mark that is not categorical."""

        def flat(rows: Rows[Array]) -> Rows[Array]:
            return Rows(rows.values.reshape(rows.values.shape[:2]), rows.owner)

        variances = (x.cov if isinstance(x, Elliptical) else x.variance for x in self.families)
        means = joined([flat(family.loc) for family in self.families], categories)
        return means, joined([*map(flat, variances)], categories)

    def expectations(self, categories: Int[Array, " image"]) -> Float[Array, "#image part entry"]:
        """Return each part's level probabilities, or for a numeric mark its mean as one entry.

        For an angle the entries are its mean cosine and sine.
        """
        if self.table:
            return self.table.by_image(categories)
        mean, variance = (rows.by_image(categories) for rows in self.moments(categories))
        if self.is_circular:
            return (1 - variance)[..., None] * jnp.stack([jnp.cos(mean), jnp.sin(mean)], axis=-1)
        return (jnp.exp(mean + variance / 2) if self.is_log else mean)[..., None]

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        if self.table:
            return 1.0 * jax.random.categorical(key, jnp.log(self.table.at(image, category)[part]))
        value, first = jnp.zeros(()), 0
        for family in self.families:
            drawn = family.sample(key, image, category, part - first).reshape(())
            value, first = jnp.where(part >= first, drawn, value), first + family.num_parts
        return jnp.exp(value) if self.is_log else value


def _table(base: dist.Distribution, owner: Owner, num_parts: int) -> Rows[Array]:
    probs = jnp.asarray(base.probs, float)
    probs = jnp.stack([1 - probs, probs], axis=-1) if type(base) in _BERNOULLI else probs
    return Rows.of(probs, owner, (num_parts, probs.shape[-1]))
