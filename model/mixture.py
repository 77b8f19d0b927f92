"""Eq. (2) for each image of a corpus, with every site given a value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.appearances import Appearance, Look, Looks
from sharedparts.model.corpus import Corpus, measurements, seen_at
from sharedparts.model.marks import Mark
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.places import Place, has_statistics
from sharedparts.model.rows import Owner, Rows

PerPart = Float[Array, " part"]
# What is seen (words or descriptors), the positions followed by any marks, and the images.
Features = tuple[Array, Array, Array]
Family = TypeVar("Family", bound=Place | Look | Mark)

_TILE_ENTRIES = 2**17  # Features × parts that stay in the processor's cache.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture:
    """What `observe` was told, in one form. Every use of the likelihood starts from this.

    Attributes:
        weights: Of the parts. They count in proportion to their sum.
        places: Families that together cover the parts, in order. None if positions are left out.
        marks: The distribution of each further observation.
    """

    categories: Int[Array, " image"]
    weights: Rows[Float[Array, "row part"]]
    appearance: Appearance
    places: tuple[Place, ...]
    marks: tuple[Mark, ...] = ()

    @property
    def num_parts(self) -> int:
        return self.weights.values.shape[-1]

    @property
    def looks(self) -> tuple[Look, ...]:
        """The families over descriptors, of which a model of words has none."""
        return self.appearance.families if isinstance(self.appearance, Looks) else ()

    @property
    def families(self) -> tuple[Place | Look, ...]:
        """Every family of distributions over positions, descriptors or numeric marks."""
        return *self.places, *self.looks, *(x for mark in self.marks for x in mark.families)

    @property
    def width(self) -> int:
        """Roughly the work that one feature takes, counted in parts, for sizing tiles."""
        size = self.looks[0].loc.values.shape[-1] if self.looks else 0
        return self.num_parts * (1 + size // 8)

    @property
    def is_planar_gaussian(self) -> bool:
        """Whether the positions, if it has any, follow one family of Gaussians in the plane."""
        return len(self.places) <= 1 and all(
            has_statistics(place) and place.loc.values.shape[-1] == 2 for place in self.places
        )

    def features(self, corpus: Corpus) -> Features:
        points = measurements(corpus, [mark.name for mark in self.marks])
        return seen_at(corpus, self.appearance.site), points, corpus.image_index

    def owners(self) -> set[Owner]:
        """Whose rows its arrays have."""
        within = [rows for x in (*self.families, *self.marks) for rows in (x, *vars(x).values())]
        return {x.owner for x in (self.weights, self.appearance, *within) if hasattr(x, "owner")}

    def shares(self) -> Rows[Float[Array, "row part"]]:
        """A negative weight makes its row undefined, since logarithms would also sum to one."""
        weights = jnp.where(self.weights.values < 0, jnp.nan, self.weights.values)
        return Rows(weights / weights.sum(axis=-1, keepdims=True), self.weights.owner)

    def locations(self) -> Float[Array, "image part axis"]:
        """Where each part lies in each image."""
        pieces = [place.loc.by_image(self.categories) for place in self.places]
        count = len(self.categories)
        return jnp.concatenate([jnp.broadcast_to(p, (count, *p.shape[1:])) for p in pieces], axis=1)

    def appearance_log_joints(self) -> Callable[[Array, Array], PerPart]:
        """A function from a feature's word or descriptor and its image to log p(z, w)."""
        log_weights, density = jax.tree.map(safe_log, self.shares()), self.appearance.density()

        def log_joints(seen: Array, image: Array) -> PerPart:
            owners = image, read(self.categories, image)
            return log_weights.at(*owners) + density(seen, *owners)

        return log_joints

    def log_joints(self) -> Callable[[Array, Array, Array], PerPart]:
        """A function from one of the `features` to log p(z, w, x), times that of any marks."""
        of_seen, densities = self.appearance_log_joints(), [x.density() for x in self.places]
        of_marks = self.mark_log_densities()

        def log_joints(seen: Array, point: Array, image: Array) -> PerPart:
            category = read(self.categories, image)
            position = point[: -len(self.marks)] if self.marks else point
            pieces = [density(position, image, category, None) for density in densities]
            found = of_seen(seen, image) + (jnp.concatenate(pieces) if pieces else 0)
            return sum(of_marks(point, image), found)

        return log_joints

    def mark_log_densities(self) -> Callable[[Array, Array], list[PerPart]]:
        """A function from a point that ends in its marks, and its image, to each one's density."""
        densities = list(enumerate((mark.density() for mark in self.marks), -len(self.marks)))
        return lambda point, image: [
            density(point[column], image, read(self.categories, image))
            for column, density in densities
        ]

    def log_likelihoods(self, seen: Array, positions: Array, images: Array) -> Array:
        """log p(w, x) of each feature, a few at a time, to keep no features × parts array."""
        log_joints = self.log_joints()

        @jax.checkpoint
        def of_feature(feature: Features) -> Array:
            return jax.nn.logsumexp(log_joints(*feature))

        tile = max(1, _TILE_ENTRIES // self.width)
        return jax.lax.map(of_feature, (seen, positions, images), batch_size=tile)


def spans(families: Sequence[Family]) -> Iterator[tuple[Family, slice]]:
    """Each family, with the parts that it covers."""
    first = 0
    for family in families:
        yield family, slice(first, first := first + family.num_parts)
