"""The sufficient statistics of an assignment of features to parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.appearances import WordTable
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.loops import as_one_kernel, increment, read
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
        rows = row_of(mixture.appearance.owner, images, mixture.categories[images])
        rows = jnp.broadcast_to(rows, images.shape)
        cells, present = images * shape[1] + assignments, images < shape[0]
        centres = anchors.reshape(-1, shape[2])

        def of_place(feature: Array) -> Array:
            anchor = read(centres, read(cells, feature))
            return powers(jnp.unstack(read(positions, feature) - anchor))

        sums = _tally(shape[0] * shape[1], cells, present, of_place).reshape(*shape[:2], -1)
        if isinstance(table := mixture.appearance, WordTable):
            size = table.probs.values.mT.shape
            places = (rows * size[1] + seen) * size[2] + assignments
            counts = _tally(math.prod(size), places, present, lambda _: jnp.ones(()))
            return cls(counts.reshape(size), sums, anchors)
        means, rows = _look_anchors(mixture), jnp.where(present, rows, jnp.iinfo(jnp.int32).max)
        return cls(jnp.zeros(0), sums, anchors, _look_sums(means, seen, rows, assignments), means)

    @property
    def counts(self) -> Float[Array, "image part"]:
        """n_mj."""
        return self.sums[..., 0]

    @property
    def image_parts(self) -> Moments:
        """The moments of each image's positions in each part, in the plane."""
        return Moments.of_sums(self.sums, Vector.of(self.anchors))


def _tally(size: int, bins: Array, present: Array, terms: Callable[[Array], Array]) -> Array:
    """Each bin's sum of its features' terms. On a CPU, a loop is much faster than a scatter."""
    zeros = jnp.zeros((size, *jax.eval_shape(terms, 0).shape))

    def term(feature: Array) -> Array:
        return jnp.where(read(present, feature), terms(feature), 0)

    def add(feature: Array, sums: Array) -> Array:
        return increment(sums, read(bins, feature), term(feature))

    return jax.lax.platform_dependent(
        cpu=lambda: as_one_kernel(lambda: jax.lax.fori_loop(0, len(bins), add, zeros)),
        default=lambda: zeros.at[bins].add(jax.vmap(term)(jnp.arange(len(bins)))),
    )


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
