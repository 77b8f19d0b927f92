"""The sufficient statistics of an assignment z of features to parts.

Most moves depend on the data only through these counts and sums, so they never have to read the
features. Sums are taken about *anchors*, which are points near each part's mean, because raw second
moments would lose their precision to cancellation in float32.

In the shapes below, the axis "row" runs over the copies of an appearance parameter. There is one
row if all images share the parameter, and otherwise one per category or one per image.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sharedparts.inference.batches import Batches
from sharedparts.inference.shards import Shard, Shards
from sharedparts.model.appearances import Diagonal, WordTable
from sharedparts.model.marks import Mark
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.loops import as_one_kernel, increment, read
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Vector
from sharedparts.model.position_families import has_statistics
from sharedparts.model.rows import Owner, Rows, joined, row_of

# Descriptors are long vectors, so they are summed in tiles that fit in the processor's cache.
_TILE = 512

# A function from a feature's image, part and value to its bin and the amount that it adds there.
Term = Callable[[Array, Array, Array], tuple[Array, Array]]


class Statistics(NamedTuple):
    """The counts and sums that summarise the features, given their assignments.

    Attributes:
        word_counts: How often each word is assigned to each part. It is empty if the features have
            descriptors instead of words.
        sums: Per image and part, the summed `powers` of the positions' offsets from the anchor: the
            count, the sums of the offsets, and the sums of their pairwise products.
        anchors: The approximate position of each part in each image.
        descriptor_sums: The sums of the descriptors' offsets from `descriptor_anchors`, and of
            their squares. It is None if the features have words.
        descriptor_anchors: The mean of each part's appearance distribution, for descriptors.
        mark_sums: One array per mark, over the features for which that mark is observed. It is like
            `word_counts` for a categorical mark, and like `sums` for any other.
        mark_anchors: The anchors of each mark's sums, or None for a categorical mark.
        batches: The features themselves, if some family has no sufficient statistics.
    """

    word_counts: Float[Array, "row word part"]
    sums: Float[Array, "image part power"]
    anchors: Float[Array, "image part axis"]
    descriptor_sums: Float[Array, "row part 2 entry"] | None = None
    descriptor_anchors: Float[Array, "row part entry"] | None = None
    mark_sums: tuple[Array, ...] = ()
    mark_anchors: tuple[Array | None, ...] = ()
    batches: Batches | None = None

    @classmethod
    def of(
        cls,
        mixture: Mixture,
        shards: Shards,
        assignments: Int[Array, " feature"],
        left_out: Bool[Array, " image"] | None = None,
    ) -> Statistics:
        """Compute the statistics of all features, except those of images that are `left_out`."""
        num_images, num_parts = len(mixture.categories), mixture.num_parts

        def features(shard: Shard) -> tuple[Array, Array, Array, Array]:
            appearances, points, images = mixture.features(shard.corpus)
            if left_out is not None:
                images = jnp.where(left_out[images], num_images, images)
            return appearances, points, images, shard.own(assignments)

        def sums(shard: Shard) -> Statistics:
            return cls._of_features(mixture, *features(shard)).map_sums(shard.total)

        def batches(shard: Shard) -> Batches:
            _, points, images, parts = features(shard)
            return Batches.of(images * num_parts + parts, num_images * num_parts, points)

        found = shards.map(sums)
        if all(has_statistics(x) or isinstance(x, Diagonal) for x in mixture.families):
            return found
        return found._replace(batches=shards.map(batches, stays_local=True))

    @classmethod
    def _of_features(
        cls,
        mixture: Mixture,
        appearances: Array,
        points: Float[Array, "feature column"],
        images: Int[Array, " feature"],
        assignments: Int[Array, " feature"],
    ) -> Statistics:
        """Sum over one shard's features, skipping any whose image is out of range (padding)."""
        shape, num_axes = (len(mixture.categories), mixture.num_parts), points.shape[1]
        num_axes -= len(mixture.marks)

        def row_at(owner: Owner, image: Array) -> Array | int:
            return row_of(owner, image, read(mixture.categories, image))

        def tally(size: int, term: Term, values: Any, is_known: Array | None) -> Array:
            def counted(feature: Array) -> tuple[Array, Array]:
                image, part, value, known = read((images, assignments, values, is_known), feature)
                index, amount = term(image, part, value)
                counts = image < shape[0] if known is None else known & (image < shape[0])
                return index, jnp.where(counts, amount, 0)

            return _tally(size, len(images), counted)

        def sums_about(anchors: Array, values: Array, is_known: Array | None = None) -> Array:
            centres = anchors.reshape(-1, anchors.shape[2])

            def term(image: Array, part: Array, value: Array) -> tuple[Array, Array]:
                cell = image * shape[1] + part
                return cell, powers(jnp.unstack(value - read(centres, cell)))

            return tally(math.prod(shape), term, values, is_known).reshape(*shape, -1)

        def counts_in(table: Rows[Array], levels: Array, is_known: Array | None = None) -> Array:
            size = table.values.mT.shape

            def term(image: Array, part: Array, level: Array) -> tuple[Array, Array]:
                return (row_at(table.owner, image) * size[1] + level) * size[2] + part, jnp.ones(())

            return tally(math.prod(size), term, levels, is_known).reshape(size)

        def of_mark(mark: Mark, values: Array) -> tuple[Array, Array | None]:
            is_known, values = ~jnp.isnan(values), mark.point(values)
            if mark.table:
                return counts_in(mark.table, values.astype(jnp.int32), is_known), None
            means = mark.moments(mixture.categories)[0].by_image(mixture.categories)
            anchors = jnp.broadcast_to(jnp.nan_to_num(means), shape)[..., None]
            return sums_about(anchors, values[:, None], is_known), anchors

        anchors = (
            mixture.locations() if mixture.position_families else jnp.zeros((*shape, num_axes))
        )
        of_marks = [of_mark(x, points[:, num_axes + n]) for n, x in enumerate(mixture.marks)]
        found = cls(
            jnp.zeros(0),
            sums_about(anchors, points[:, :num_axes]),
            anchors,
            mark_sums=tuple(sums for sums, _ in of_marks),
            mark_anchors=tuple(centres for _, centres in of_marks),
        )
        if isinstance(table := mixture.appearance, WordTable):
            return found._replace(word_counts=counts_in(table.probs, appearances))
        means = _descriptor_anchors(mixture)
        rows = row_of(table.owner, images, mixture.categories[images])
        rows = jnp.where(images < shape[0], rows, jnp.iinfo(jnp.int32).max)
        return found._replace(
            descriptor_sums=_descriptor_sums(means, appearances, rows, assignments),
            descriptor_anchors=means,
        )

    def map_sums(self, function: Callable[[Array], Array]) -> Statistics:
        """Apply a function to every array of sums or counts, leaving the anchors unchanged."""
        names = "word_counts", "sums", "descriptor_sums", "mark_sums"
        return self._replace(**{x: jax.tree.map(function, getattr(self, x)) for x in names})

    @property
    def counts(self) -> Float[Array, "image part"]:
        """n_mj, the number of features of image m that are assigned to part j."""
        return self.sums[..., 0]

    @property
    def image_parts(self) -> Moments:
        """The count, mean and scatter of two-dimensional positions, per image and part."""
        return Moments.of_sums(self.sums, Vector.of(self.anchors))


def _tally(size: int, num_features: int, term: Callable[[Array], tuple[Array, Array]]) -> Array:
    """Add each feature's amount to its bin. On a CPU, a loop is much faster than a scatter."""
    zeros = jnp.zeros((size, *jax.eval_shape(term, 0)[1].shape))

    def in_turn() -> Array:
        return jax.lax.fori_loop(0, num_features, lambda i, x: increment(x, *term(i)), zeros)

    def at_once() -> Array:
        bins, amounts = jax.vmap(term)(jnp.arange(num_features))
        return zeros.at[bins].add(amounts)

    return jax.lax.platform_dependent(cpu=lambda: as_one_kernel(in_turn), default=at_once)


def _descriptor_anchors(mixture: Mixture) -> Float[Array, "row part entry"]:
    """Return the means of the appearance distributions, as anchors for the descriptors.

    A scale may have more rows than its mean, for example one per image against one in all. Joining
    in an empty slice of each scale broadcasts the means to that number of rows.
    """
    scales = [
        Rows(family.scale.values[:, :0], family.scale.owner)
        for family in mixture.descriptor_families
    ]
    return joined(
        [*(family.loc for family in mixture.descriptor_families), *scales], mixture.categories
    ).values


def _descriptor_sums(anchors: Array, descriptors: Array, rows: Array, parts: Array) -> Array:
    """Sum the descriptors' offsets from their anchors, and the squares, per row and part."""
    count, size = len(parts), min(_TILE, len(parts))

    def add_tile(index: Array, sums: Array) -> Array:
        # The last tile overlaps the one before. Its repeated features are dropped below.
        first = jnp.minimum(index * size, count - size)
        own, row, part = (
            jax.lax.dynamic_slice_in_dim(x, first, size) for x in (descriptors, rows, parts)
        )
        row = jnp.where(first + jnp.arange(size) < index * size, len(anchors), row)
        gaps = own - anchors[row, part]
        return sums.at[row, part].add(jnp.stack([gaps, gaps**2], axis=1))

    sums = jnp.zeros((*anchors.shape[:2], 2, anchors.shape[2]))
    return jax.lax.fori_loop(0, -(-count // max(size, 1)), add_tile, sums)
