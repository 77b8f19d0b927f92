"""`Mixture`: the likelihood of eq. (2) for every image, at given values of the model's sites."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.appearances import Appearance, DescriptorFamilies, DescriptorFamily
from sharedparts.model.corpus import Corpus, appearances_at, measurements
from sharedparts.model.marks import Mark
from sharedparts.model.numerics.loops import read, tile_by_tile
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.variates import capped_exp
from sharedparts.model.position_families import AnyFamily, PositionFamily, has_statistics
from sharedparts.model.rows import Owner, Rows

PerPart = Float[Array, " part"]
# The features' words or descriptors, their positions followed by any marks, and their images.
Features = tuple[Array, Array, Array]
Family = TypeVar("Family", bound=PositionFamily | DescriptorFamily | Mark)

# The number of (feature, part) pairs that fit in the processor's cache.
_TILE_ENTRIES = 2**17


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture:
    """The arguments of `observe` in a standard form. Every use of the likelihood starts here.

    Attributes:
        categories: The category of each image.
        weights: The parts' weights, which need not be normalised.
        appearance: The parts' distributions over words or descriptors.
        position_families: The position distributions, each covering a consecutive range of parts.
            It is empty if the model ignores positions.
        marks: The distribution of each mark.
    """

    categories: Int[Array, " image"]
    weights: Rows[Float[Array, "row part"]]
    appearance: Appearance
    position_families: tuple[PositionFamily, ...]
    marks: tuple[Mark, ...] = ()

    @property
    def num_parts(self) -> int:
        return self.weights.values.shape[-1]

    @property
    def descriptor_families(self) -> tuple[DescriptorFamily, ...]:
        """The distributions over descriptors. A model of words has none."""
        return self.appearance.families if isinstance(self.appearance, DescriptorFamilies) else ()

    @property
    def families(self) -> tuple[PositionFamily | DescriptorFamily, ...]:
        """Every family of distributions over positions, descriptors or numeric marks."""
        return (
            *self.position_families,
            *self.descriptor_families,
            *(x for mark in self.marks for x in mark.families),
        )

    @property
    def width(self) -> int:
        """The approximate cost of one feature, in units of parts, which sets the batch size."""
        size = self.descriptor_families[0].loc.values.shape[-1] if self.descriptor_families else 0
        return self.num_parts * (1 + size // 8)

    @property
    def is_planar_gaussian(self) -> bool:
        """Whether the positions, if it has any, follow one family of Gaussians in the plane."""
        return len(self.position_families) <= 1 and all(
            has_statistics(family) and family.loc.values.shape[-1] == 2
            for family in self.position_families
        )

    @property
    def is_arithmetic(self) -> bool:
        """Whether the densities need no library calls, so that a loop over them can be fused."""
        others = [family for family in self.families if isinstance(family, AnyFamily)]
        return not self.descriptor_families and all(family.is_elementwise for family in others)

    def features(self, corpus: Corpus) -> Features:
        """Extract the arrays that this mixture observes from a corpus."""
        points = measurements(corpus, [mark.name for mark in self.marks])
        return appearances_at(corpus, self.appearance.site), points, corpus.image_index

    def owners(self) -> set[Owner]:
        """Return the owners of its parameters: any of "all", "category" and "image"."""
        within = [rows for x in (*self.families, *self.marks) for rows in (x, *vars(x).values())]
        return {x.owner for x in (self.weights, self.appearance, *within) if hasattr(x, "owner")}

    def shares(self) -> Rows[Float[Array, "row part"]]:
        """Return the normalised weights.

        A row with a negative weight becomes NaN. Otherwise log weights that were passed by mistake
        would normalise to valid probabilities.
        """
        weights = jnp.where(self.weights.values < 0, jnp.nan, self.weights.values)
        return Rows(weights / weights.sum(axis=-1, keepdims=True), self.weights.owner)

    def locations(self) -> Float[Array, "image part axis"]:
        """Return the centre of each part in each image."""
        pieces = [family.loc.by_image(self.categories) for family in self.position_families]
        count = len(self.categories)
        return jnp.concatenate([jnp.broadcast_to(p, (count, *p.shape[1:])) for p in pieces], axis=1)

    def appearance_log_joints(self) -> Callable[[Array, Array], PerPart]:
        """A function from a feature's word or descriptor and its image to log p(z, w)."""
        log_weights, density = jax.tree.map(safe_log, self.shares()), self.appearance.density()

        def log_joints(appearance: Array, image: Array) -> PerPart:
            owners = image, read(self.categories, image)
            return log_weights.at(*owners) + density(appearance, *owners)

        return log_joints

    def log_joints(self) -> Callable[[Array, Array, Array], PerPart]:
        """Return a function from one feature to log p(z, w, x, marks), for every part z."""
        of_appearance, densities = (
            self.appearance_log_joints(),
            [x.density() for x in self.position_families],
        )
        of_marks = self.mark_log_densities()

        def log_joints(appearance: Array, point: Array, image: Array) -> PerPart:
            category = read(self.categories, image)
            position = point[: -len(self.marks)] if self.marks else point
            pieces = [density(position, image, category, None) for density in densities]
            found = of_appearance(appearance, image) + (jnp.concatenate(pieces) if pieces else 0)
            return sum(of_marks(point, image), found)

        return log_joints

    def mark_log_densities(self) -> Callable[[Array, Array], list[PerPart]]:
        """Return a function that gives each mark's log density under each part.

        Its arguments are a feature's position followed by its marks, and the feature's image.
        """
        densities = list(enumerate((mark.density() for mark in self.marks), -len(self.marks)))
        return lambda point, image: [
            density(point[column], image, read(self.categories, image))
            for column, density in densities
        ]

    def log_likelihoods(self, appearance: Array, positions: Array, images: Array) -> Array:
        """Return log p(w, x) per feature, working in batches to avoid a features × parts array."""
        log_joints = self.log_joints()

        @jax.checkpoint
        def of_feature(feature: Features) -> Array:
            return jax.nn.logsumexp(log_joints(*feature))

        tile = max(1, _TILE_ENTRIES // self.width)
        return jax.lax.map(of_feature, (appearance, positions, images), batch_size=tile)

    def fast_log_likelihoods(self, features: Features) -> Array:
        """A faster `log_likelihoods`, which cannot be differentiated."""
        if not self.is_arithmetic:
            return self.log_likelihoods(*features)
        log_joints = jax.vmap(self.log_joints())

        def of_tile(features: Features) -> Array:
            peaks = (logs := log_joints(*features)).max(axis=1)
            return peaks + jnp.log(capped_exp(logs - peaks[:, None]).sum(axis=1))

        return tile_by_tile(of_tile, features, self.num_parts)


def spans(families: Sequence[Family]) -> Iterator[tuple[Family, slice]]:
    """Yield each family together with the slice of parts that it covers."""
    first = 0
    for family in families:
        yield family, slice(first, first := first + family.num_parts)
