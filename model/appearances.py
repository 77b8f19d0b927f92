"""The parts' appearance distributions: a table of word probabilities, or descriptor densities."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.position_families import AnyFamily, Density, is_normal, unexpanded
from sharedparts.model.rows import OWNERS, Owner, Rows, row_of

# A function of (word or descriptor, image, category) that returns the log density under each part.
LogDensities = Callable[[Array, Array, Array], Float[Array, " part"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WordTable:
    """φ: each part's probability of each word."""

    site: ClassVar[str] = "word"
    probs: Rows[Float[Array, "row part word"]]

    @property
    def owner(self) -> Owner:
        return self.probs.owner

    def density(self) -> LogDensities:
        count, num_parts, num_words = self.probs.values.shape
        logs = safe_log(self.probs.values).mT.reshape(-1, num_parts)
        firsts = Rows(jnp.arange(count) * num_words, self.owner)
        return lambda word, image, category: read(logs, firsts.at(image, category) + word)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagonal:
    """Normal distributions over descriptors, with diagonal covariance.

    If all parts share their `scale`, its part axis has length one.
    """

    loc: Rows[Float[Array, "row part entry"]]
    scale: Rows[Float[Array, "row #part entry"]]

    @property
    def num_parts(self) -> int:
        return self.loc.values.shape[1]

    @property
    def owner(self) -> Owner:
        return max(self.loc.owner, self.scale.owner, key=OWNERS.index)

    def density(self) -> Density:
        """Return the log density function.

        The squared distance is expanded, so that a long descriptor costs one matrix product.
        """
        # Centre the descriptors first, because far from zero the expanded terms would cancel.
        centre = self.loc.values.mean(axis=(0, 1))

        def products(loc: Array, scale: Array) -> tuple[Array, Array]:
            pull = (loc - centre) / scale**2
            constants = pull * (loc - centre) / 2 + jnp.log(scale * jnp.sqrt(2 * jnp.pi))
            return pull, constants.sum(axis=-1)

        mixed = {self.loc.owner, self.scale.owner} == {"category", "image"}
        table = None if mixed else Rows(products(self.loc.values, self.scale.values), self.owner)

        def log_density(point: Array, image: Array, category: Array, part: Array | None) -> Array:
            scale, gap = self.scale.at(image, category), point - centre
            pull, constant = (
                table.at(image, category)
                if table
                else products(self.loc.at(image, category), scale)
            )
            squares = jnp.sum((gap / scale) ** 2, axis=-1)
            found = jnp.matmul(pull, gap, precision="highest") - constant - squares / 2
            return found if part is None else found[part]

        return log_density

    def sample(self, key: PRNGKeyArray, image: Array, category: Array, part: Array) -> Array:
        mean, scale = (
            rows.values[row_of(rows.owner, image, category), part % rows.values.shape[1]]
            for rows in (self.loc, self.scale)
        )
        return mean + scale * jax.random.normal(key, mean.shape)


DescriptorFamily = Diagonal | AnyFamily


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DescriptorFamilies:
    """The distributions over descriptors. Each family covers a consecutive range of parts."""

    site: ClassVar[str] = "descriptor"
    families: tuple[DescriptorFamily, ...]

    @property
    def owner(self) -> Owner:
        return max((family.owner for family in self.families), key=OWNERS.index)

    def density(self) -> LogDensities:
        densities = [family.density() for family in self.families]
        return lambda x, image, category: jnp.hstack(
            [f(x, image, category, None) for f in densities]
        )


Appearance = WordTable | DescriptorFamilies


def descriptor_family_of(
    distribution: dist.Distribution, owner: Owner, num_parts: int
) -> DescriptorFamily:
    """Convert a descriptor distribution, with batch shape (row, part), to its fastest form."""
    base, (size,) = unexpanded(distribution), distribution.event_shape
    if not (is_normal(base) and isinstance(base, dist.Independent)):
        return AnyFamily.of(base, owner, num_parts)
    normal = unexpanded(base.base_dist)
    scale_parts = (1, 1, *jnp.shape(normal.scale))[-2]
    return Diagonal(
        Rows.of(normal.loc, owner, (num_parts, size)),
        Rows.of(normal.scale, owner, (scale_parts, size)),
    )
