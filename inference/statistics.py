"""The sufficient statistics of an assignment of features to parts."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.appearances import WordTable
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Vector
from sharedparts.model.rows import Rows, joined, row_of

_TILE = 512  # Descriptors are long, so a few at a time stay in the processor's cache.


class Statistics(NamedTuple):
    """All that most moves need of z, so that they never visit the features.

    Attributes:
        word_counts: With a row for each row of the mixture's appearance. Empty for descriptors.
        sums: The `powers` of the features' offsets from the anchors.
        anchors: Roughly where the parts lie. Sums about these points lose little to rounding.
        look_sums: Of the descriptors' offsets from `look_anchors`, and of their squares.
    """

    word_counts: Float[Array, "row word part"]
    sums: Float[Array, "image part power"]
    anchors: Float[Array, "image part axis"]
    look_sums: Float[Array, "row part 2 entry"] | None = None
    look_anchors: Float[Array, "row part entry"] | None = None

    @classmethod
    def of(
        cls,
        mixture: Mixture,
        seen: Array,
        positions: Float[Array, "feature axis"],
        images: Int[Array, " feature"],
        assignments: Int[Array, " feature"],
    ) -> Statistics:
        """A feature whose image is out of range counts for nothing, as padding must."""
        shape = len(mixture.categories), mixture.num_parts, positions.shape[1]
        anchors = mixture.locations() if mixture.places else jnp.zeros(shape)
        offsets = [
            positions[:, axis] - anchors[..., axis][images, assignments] for axis in range(shape[2])
        ]
        terms = powers(offsets)
        sums = jnp.zeros((*shape[:2], terms.shape[1])).at[images, assignments].add(terms)
        rows = row_of(mixture.appearance.owner, images, mixture.categories[images])
        rows = jnp.where(images < shape[0], rows, jnp.iinfo(jnp.int32).max)
        if isinstance(table := mixture.appearance, WordTable):
            counts = jnp.zeros_like(table.probs.values.mT).at[rows, seen, assignments].add(1)
            return cls(counts, sums, anchors)
        means = _look_anchors(mixture)
        return cls(jnp.zeros(0), sums, anchors, _look_sums(means, seen, rows, assignments), means)

    @property
    def counts(self) -> Float[Array, "image part"]:
        """n_mj."""
        return self.sums[..., 0]

    @property
    def image_parts(self) -> Moments:
        """The moments of each image's positions in each part, in the plane."""
        return Moments.of_sums(self.sums, Vector.of(self.anchors))


def _look_anchors(mixture: Mixture) -> Float[Array, "row part entry"]:
    """The looks' means. A scale may have more rows than its mean, so each joins in with no part."""
    scales = [Rows(look.scale.values[:, :0], look.scale.owner) for look in mixture.looks]
    return joined([*(look.loc for look in mixture.looks), *scales], mixture.categories).values


def _look_sums(anchors: Array, descriptors: Array, rows: Array, parts: Array) -> Array:
    count, size = len(parts), min(_TILE, len(parts))

    def add_tile(index: Array, sums: Array) -> Array:
        first = jnp.minimum(index * size, count - size)  # The last tile overlaps the one before.
        own, row, part = (
            jax.lax.dynamic_slice_in_dim(x, first, size) for x in (descriptors, rows, parts)
        )
        row = jnp.where(first + jnp.arange(size) < index * size, len(anchors), row)
        gaps = own - anchors[row, part]
        return sums.at[row, part].add(jnp.stack([gaps, gaps**2], axis=1))

    sums = jnp.zeros((*anchors.shape[:2], 2, anchors.shape[2]))
    return jax.lax.fori_loop(0, -(-count // max(size, 1)), add_tile, sums)
