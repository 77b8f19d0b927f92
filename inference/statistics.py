"""The sufficient statistics of an assignment of features to parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.appearances import WordTable
from sharedparts.model.marks import Mark
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.loops import as_one_kernel, increment, read
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Vector
from sharedparts.model.rows import Owner, Rows, joined, row_of

_TILE = 512  # Descriptors are long, so a few at a time stay in the processor's cache.


class Statistics(NamedTuple):
    """All that most moves need of z, so that they never visit the features.

    Attributes:
        word_counts: With a row for each row of the mixture's appearance. Empty for descriptors.
        sums: The `powers` of the features' offsets from the anchors.
        anchors: Roughly where the parts lie. Sums about these points lose little to rounding.
        look_sums: Of the descriptors' offsets from `look_anchors`, and of their squares.
        mark_sums: For each mark, over the features that have it: counts like `word_counts` if it is
            categorical, and otherwise sums like `sums`, about its `mark_anchors`.
    """

    word_counts: Float[Array, "row word part"]
    sums: Float[Array, "image part power"]
    anchors: Float[Array, "image part axis"]
    look_sums: Float[Array, "row part 2 entry"] | None = None
    look_anchors: Float[Array, "row part entry"] | None = None
    mark_sums: tuple[Array, ...] = ()
    mark_anchors: tuple[Array | None, ...] = ()

    @classmethod
    def of(
        cls,
        mixture: Mixture,
        seen: Array,
        points: Float[Array, "feature column"],
        images: Int[Array, " feature"],
        assignments: Int[Array, " feature"],
    ) -> Statistics:
        """A feature whose image is out of range counts for nothing, as padding must."""
        shape, num_axes = (len(mixture.categories), mixture.num_parts), points.shape[1]
        num_axes -= len(mixture.marks)
        present = images < shape[0]

        def rows_of(owner: Owner) -> Array:
            return jnp.broadcast_to(row_of(owner, images, mixture.categories[images]), images.shape)

        def sums_about(anchors: Array, values: Array, counted: Array) -> Array:
            cells, centres = images * shape[1] + assignments, anchors.reshape(-1, anchors.shape[2])

            def of_feature(feature: Array) -> Array:
                return powers(
                    jnp.unstack(read(values, feature) - read(centres, read(cells, feature)))
                )

            return _tally(math.prod(shape), cells, counted, of_feature).reshape(*shape, -1)

        def counts_in(table: Rows[Array], levels: Array, counted: Array) -> Array:
            size = table.values.mT.shape
            cells = (rows_of(table.owner) * size[1] + levels) * size[2] + assignments
            return _tally(math.prod(size), cells, counted, lambda _: jnp.ones(())).reshape(size)

        def of_mark(mark: Mark, values: Array) -> tuple[Array, Array | None]:
            counted, values = present & ~jnp.isnan(values), mark.point(values)
            if mark.table:
                return counts_in(mark.table, values.astype(jnp.int32), counted), None
            means = mark.moments(mixture.categories)[0].by_image(mixture.categories)
            anchors = jnp.broadcast_to(jnp.nan_to_num(means), shape)[..., None]
            return sums_about(anchors, values[:, None], counted), anchors

        anchors = mixture.locations() if mixture.places else jnp.zeros((*shape, num_axes))
        of_marks = [of_mark(x, points[:, num_axes + n]) for n, x in enumerate(mixture.marks)]
        found = cls(
            jnp.zeros(0),
            sums_about(anchors, points[:, :num_axes], present),
            anchors,
            mark_sums=tuple(sums for sums, _ in of_marks),
            mark_anchors=tuple(centres for _, centres in of_marks),
        )
        if isinstance(table := mixture.appearance, WordTable):
            return found._replace(word_counts=counts_in(table.probs, seen, present))
        means = _look_anchors(mixture)
        rows = jnp.where(present, rows_of(table.owner), jnp.iinfo(jnp.int32).max)
        return found._replace(
            look_sums=_look_sums(means, seen, rows, assignments), look_anchors=means
        )

    def map_sums(self, function: Callable[[Array], Array]) -> Statistics:
        """With a function applied to every sum and count, and the anchors as they are."""
        names = "word_counts", "sums", "look_sums", "mark_sums"
        return self._replace(**{x: jax.tree.map(function, getattr(self, x)) for x in names})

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
