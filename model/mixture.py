"""Eq. (2) for each image of a corpus, with every site given a value."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.numerics.loops import read
from sharedparts.model.places import Place
from sharedparts.model.rows import Owner, Rows

PerPart = Float[Array, " part"]

_TILE_ENTRIES = 2**17  # Features × parts that stay in the processor's cache.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture:
    """What `observe` was told, in one form. Every use of the likelihood starts from this.

    Attributes:
        weights: Of the parts. They count in proportion to their sum.
        places: Families that together cover the parts, in order. None if positions are left out.
    """

    categories: Int[Array, " image"]
    weights: Rows[Float[Array, "row part"]]
    word_probs: Rows[Float[Array, "row part word"]]
    places: tuple[Place, ...]

    @property
    def num_parts(self) -> int:
        return self.weights.values.shape[-1]

    def spans(self) -> Iterator[tuple[Place, slice]]:
        """Each family of places, with the parts that it covers."""
        first = 0
        for place in self.places:
            yield place, slice(first, first := first + place.num_parts)

    def owners(self) -> set[Owner]:
        """Whose rows its arrays have."""
        of_places = [rows for place in self.places for rows in (place, *vars(place).values())]
        return {x.owner for x in (self.weights, self.word_probs, *of_places) if hasattr(x, "owner")}

    def shares(self) -> Rows[Float[Array, "row part"]]:
        weights = self.weights.values
        return Rows(weights / weights.sum(axis=-1, keepdims=True), self.weights.owner)

    def locations(self) -> Float[Array, "image part axis"]:
        """Where each part lies in each image."""
        pieces = [place.loc.by_image(self.categories) for place in self.places]
        count = len(self.categories)
        return jnp.concatenate([jnp.broadcast_to(p, (count, *p.shape[1:])) for p in pieces], axis=1)

    def word_log_joints(self) -> Callable[[Array, Array], PerPart]:
        """A function from a feature's word and image to log p(z, w)."""
        log_weights = jax.tree.map(safe_log, self.shares())
        _, _, num_words = self.word_probs.values.shape
        log_words = safe_log(self.word_probs.values).mT.reshape(-1, self.num_parts)
        first_words = Rows(
            jnp.arange(len(self.word_probs.values)) * num_words, self.word_probs.owner
        )

        def log_joints(word: Array, image: Array) -> PerPart:
            owners = image, read(self.categories, image)
            return log_weights.at(*owners) + read(log_words, first_words.at(*owners) + word)

        return log_joints

    def log_joints(self) -> Callable[[Array, Array, Array], PerPart]:
        """A function from a feature's word, position and image to log p(z, w, x)."""
        of_word, densities = self.word_log_joints(), [place.density() for place in self.places]

        def log_joints(word: Array, position: Array, image: Array) -> PerPart:
            category = read(self.categories, image)
            pieces = [density(position, image, category, None) for density in densities]
            return of_word(word, image) + (jnp.concatenate(pieces) if pieces else 0)

        return log_joints

    def log_likelihoods(self, words: Array, positions: Array, images: Array) -> Array:
        """log p(w, x) of each feature, a few at a time, to keep no features × parts array."""
        log_joints = self.log_joints()

        @jax.checkpoint
        def of_feature(feature: tuple[Array, Array, Array]) -> Array:
            return jax.nn.logsumexp(log_joints(*feature))

        tile = max(1, _TILE_ENTRIES // self.num_parts)
        return jax.lax.map(of_feature, (words, positions, images), batch_size=tile)


def safe_log(probabilities: Array) -> Array:
    """A probability that underflowed must not make a density, or its gradient, undefined."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))
