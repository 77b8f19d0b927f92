"""The likelihood of one image as a function of its reference position r, with derivatives.

The category and the parameters are fixed. The features are processed in *tiles*, which are batches
of a fixed size, so that images with different numbers of features share compiled code.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from sharedparts.model.corpus import Corpus, appearances_at, measurements, sorted_features
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.moments import powers
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.trees import Tree, stacked, take
from sharedparts.model.numerics.variates import relative_weights


class Tiles(NamedTuple):
    """An image's features, shuffled into equal tiles so that each tile is a random sample."""

    appearances: Shaped[Array, "tile feature *entry"]  # Words or descriptors.
    axes: tuple[Float[Array, "tile feature"], ...]  # The coordinates, followed by any marks.
    length: Int[Array, ""]

    @classmethod
    def of_each(
        cls, corpus: Corpus, site: str, size_for: Callable[[int], int], marks: Sequence[str] = ()
    ) -> Callable[[int], Tiles]:
        """Return a function from an image's index to its tiles.

        They depend neither on the order of its features nor on the other images. `size_for` gives
        the size of a tile for a number of features.
        """
        corpus = jax.device_get(corpus)
        flat, ranked = (
            (appearances_at(corpus, site), measurements(corpus, marks)),
            sorted_features(corpus),
        )

        def tiles(image: int) -> Tiles:
            own, points = take(flat, ranked[slice(*corpus.offsets[image : image + 2])])
            size = size_for(len(own))
            # Unused tiles cost nothing, so a few coarse capacities suffice and keep compilations
            # rare.
            capacity = 16 * size
            while capacity < len(own):
                capacity *= 16
            order = np.zeros((capacity // size, size), int)
            order.flat[: len(own)] = 1 + np.random.default_rng(0).permutation(len(own))
            # Pad with copies of a real feature, so that padding causes no numerical trouble of its
            # own.
            padded = [
                np.concatenate([x[:1] if len(x) else np.zeros((1, *x.shape[1:]), x.dtype), x])
                for x in (own, points)
            ]
            return cls(padded[0][order], tuple(padded[1].T[:, order]), np.int32(len(own)))  # type: ignore[arg-type]

        return tiles

    @property
    def size(self) -> int:
        return self.appearances.shape[1]

    @property
    def num_used(self) -> Array:
        return (self.length + self.size - 1) // self.size

    def seed(self) -> int:
        """A seed for this image's random numbers, which does not depend on units or rounding."""
        ranks = np.argsort(np.asarray(self.axes[-1][0], np.float32), kind="stable")
        return zlib.crc32(ranks.tobytes() + np.asarray(self.appearances[0], np.float32).tobytes())

    def tile(self, index: ArrayLike) -> tuple[Array, tuple[Array, ...], Array]:
        """Return one tile's words or descriptors, its coordinates, and a mask of real features."""
        appearances, axes = read((self.appearances, self.axes), index)
        return appearances, axes, index * self.size + jnp.arange(self.size) < self.length


class Expansion(NamedTuple):
    """The value, gradient and curvature of a log density at one reference position r.

    The negative Hessian is `complete - missing`: the information about r if the features' parts
    were known, minus the information that is lost because they are not.
    """

    value: Array
    gradient: Vector
    complete: Symmetric  # The precision of r if the parts were known, as in eq. (9).
    missing: Symmetric

    def precision(self) -> Symmetric:
        """The negative Hessian, made positive definite where the density is not concave."""
        cov, missing = self.complete.inverse(), self.missing
        half_trace = (cov.xx * missing.xx + cov.yy * missing.yy) / 2 + cov.xy * missing.xy
        gap = half_trace**2 - cov.determinant() * missing.determinant()
        largest_share = half_trace + jnp.sqrt(jnp.maximum(gap, 0))
        return self.complete - missing * (0.99 / jnp.maximum(largest_share, 0.99))


class CategoryDensity(NamedTuple):
    """A category's density of a word w and a position x − r relative to the reference position."""

    log_weights: Float[Array, " part"]
    log_words: Float[Array, "word part"]
    mean: Vector
    cov: Symmetric

    def log_joints(self, words: Array, offsets: Vector) -> Float[Array, "*batch feature part"]:
        gaussians = Gaussian.of(self.mean, self.cov)
        gaussians = Gaussian(self.mean, gaussians.precision, gaussians.log_peak + self.log_weights)
        return self.log_words[words] + gaussians.log_density(take(offsets, (..., None)))

    def log_likelihood(self, tiles: Tiles, reference: Vector) -> Array:
        """Return the image's log likelihood, given its reference position r.

        This is eq. (14) of the paper, evaluated at each feature's relative position x − r.
        """

        def add_tile(index: Array, total: Array) -> Array:
            words, axes, real = tiles.tile(index)
            terms = jax.nn.logsumexp(self.log_joints(words, Vector(*axes) - reference), axis=-1)
            return total + jnp.where(real, terms, 0).sum()

        return jax.lax.fori_loop(0, tiles.num_used, add_tile, jnp.zeros(()))

    def expand(self, tiles: Tiles, reference: Vector) -> Expansion:
        """Evaluate `log_likelihood` together with its gradient and Hessian in r.

        With A = Λ⁻¹ and y = x − r, a feature in part j contributes A_j (y − μ_j) to the gradient.
        The gradient sums the mean of this over each feature's parts, and the missing information
        sums its variance. One matrix product gives each feature's mean, and another gives each
        part's moments of y.
        """
        a = self.cov.inverse()
        coefficients = jnp.stack([jnp.ones_like(a.xx), *jax.tree.leaves((a, a @ self.mean))])

        def add_tile(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            words, axes, real = tiles.tile(index)
            y = Vector(*axes) - reference
            logits = self.log_joints(words, y)
            peak = logits.max(axis=-1)
            weights = relative_weights(logits, peak[:, None])
            # XLA would fold the transposition into the product, which is then three times slower.
            product = jnp.matmul(weights, coefficients.T, precision="highest")
            total, *sums = jax.lax.optimization_barrier(product).T
            share = jnp.where(real, 1 / total, 0)
            pull = (Symmetric(*sums[:3]) @ y - Vector(*sums[3:])) * share
            terms = jnp.where(real, peak + jnp.log(total), 0), pull, pull.outer()
            moments = jnp.matmul(powers(y).T * share, weights, precision="highest")
            return totals[0] + jnp.stack(jax.tree.leaves(terms)).sum(axis=1), totals[1] + moments

        zeros = jnp.zeros(6), jnp.zeros((6, len(a.xx)))
        of_features, (count, *of_parts) = jax.lax.fori_loop(0, tiles.num_used, add_tile, zeros)
        scatter = Symmetric(*of_parts[2:]) - _both(Vector(*of_parts[:2]), self.mean)
        scatter += self.mean.outer() * count
        first, second = Vector(a.xx, a.xy), Vector(a.xy, a.yy)
        squares = Symmetric(
            scatter.quadratic(first), first.dot(scatter @ second), scatter.quadratic(second)
        )
        complete, squares = jax.tree.map(jnp.sum, (a * count, squares))
        missing = squares - Symmetric(*of_features[3:])
        return Expansion(of_features[0], Vector(*of_features[1:3]), complete, missing)


def _both(u: Vector, v: Vector) -> Symmetric:
    """Return the symmetrised outer product u vᵀ + v uᵀ."""
    return Symmetric(2 * u.x * v.x, u.x * v.y + u.y * v.x, 2 * u.y * v.y)


def for_each_image(score: Callable[[int], Tree], num_images: int) -> Tree:
    """Call a compiled function on each image in parallel threads, and stack the results."""
    # The first image goes alone, so that the threads do not all compile the same function.
    first = score(0)
    others = joblib.Parallel(-1, backend="threading")(
        map(joblib.delayed(score), range(1, num_images))
    )
    return stacked([first, *others])
