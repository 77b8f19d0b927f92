"""The sufficient statistics of an assignment of features to parts."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Vector
from sharedparts.model.rows import row_of


class Statistics(NamedTuple):
    """All that most moves need of z, so that they never visit the features.

    Attributes:
        word_counts: With a row for each row of the mixture's word probabilities.
        sums: The `powers` of the features' offsets from the anchors.
        anchors: Roughly where the parts lie. Sums about these points lose little to rounding.
    """

    word_counts: Float[Array, "row word part"]
    sums: Float[Array, "image part power"]
    anchors: Float[Array, "image part axis"]

    @classmethod
    def of(
        cls,
        mixture: Mixture,
        words: Int[Array, " feature"],
        positions: Float[Array, "feature axis"],
        images: Int[Array, " feature"],
        assignments: Int[Array, " feature"],
    ) -> Statistics:
        """A feature whose word and image are out of range counts for nothing, as padding must."""
        shape = len(mixture.categories), mixture.num_parts, positions.shape[1]
        anchors = mixture.locations() if mixture.places else jnp.zeros(shape)
        rows = row_of(mixture.word_probs.owner, images, mixture.categories[images])
        word_counts = jnp.zeros_like(mixture.word_probs.values.mT)
        offsets = [
            positions[:, axis] - anchors[..., axis][images, assignments] for axis in range(shape[2])
        ]
        terms = powers(offsets)
        sums = jnp.zeros((*shape[:2], terms.shape[1])).at[images, assignments].add(terms)
        return cls(word_counts.at[rows, words, assignments].add(1), sums, anchors)

    @property
    def counts(self) -> Float[Array, "image part"]:
        """n_mj."""
        return self.sums[..., 0]

    @property
    def image_parts(self) -> Moments:
        """The moments of each image's positions in each part, in the plane."""
        return Moments.of_sums(self.sums, Vector.of(self.anchors))
