"""The starting point for a model of descriptors: assignments by k-means, and the images' flips."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model import Corpus
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.moments import sum_by

_MOST_SAMPLED, _NUM_STEPS, _NUM_TRIES = 10_000, 15, 3
_TRIAL_CLUSTERS = 48


@partial(compiled, static=(2, 3))
def clustered(
    key: PRNGKeyArray, corpus: Corpus, num_parts: int, clutter: tuple[int, int]
) -> Int[Array, " feature"]:
    """Assign the features to components by k-means on their descriptors.

    If the model has clutter components, the features are first divided into a foreground half and a
    background half, which are clustered separately. No part is then wasted on the background.

    Args:
        key: A JAX random key.
        corpus: A corpus with descriptors.
        num_parts: The number of parts.
        clutter: The numbers of clutter components that come before and after the parts.

    Returns:
        The component of each feature.
    """
    descriptors, keys = corpus.descriptors - corpus.descriptors.mean(0), jax.random.split(key, 3)
    everywhere = jnp.ones(corpus.num_features, bool)
    if not sum(clutter):
        return _k_means(keys[0], descriptors, everywhere, num_parts)
    stray = _is_stray(_k_means(keys[0], descriptors, everywhere, _TRIAL_CLUSTERS), corpus)
    parts = _k_means(keys[1], descriptors, ~stray, num_parts) + clutter[0]
    others = _k_means(keys[2], descriptors, stray, sum(clutter))
    return jnp.where(stray, others + num_parts * (others >= clutter[0]), parts)


@partial(compiled, static=(2, 3))
def initial_flips(
    corpus: Corpus, assignments: Int[Array, " feature"], num_parts: int, first_part: int
) -> Int[Array, " image"]:
    """Guess which images are mirrored, from the horizontal positions of their parts.

    Each image is described by how far each of its parts lies from that part's average x. The sign
    of the first principal component of these offsets divides the images in two, and the smaller set
    is marked as flipped. A chain that started with no flips would not find this division, because
    some features are tied to the image's frame.
    """
    parts = assignments - first_part
    own = (parts >= 0) & (parts < num_parts)
    cells = jnp.zeros((corpus.num_images, num_parts)).at[corpus.image_index, parts]
    count, total = cells.add(own * 1.0), cells.add(own * corpus.positions[:, 0])
    typical = total.sum(axis=0) / jnp.maximum(count.sum(axis=0), 1)
    gaps = (total - count * typical) / jnp.sqrt(jnp.maximum(count, 1))
    sides = gaps @ jnp.linalg.eigh(gaps.T @ gaps).eigenvectors[:, -1] > 0
    return (sides ^ (sides.mean() > 0.5)).astype(int)


def _is_stray(clusters: Array, corpus: Corpus) -> Array:
    """Mark about half of the features as background, a whole cluster at a time.

    A part is concentrated at one position within an image, whereas background is scattered and lies
    further from the centre. Clusters are therefore ranked by their variance within images times
    their mean squared distance from the centre, and the highest are marked.
    """
    offsets = corpus.positions - corpus.positions.mean(axis=0)
    cells = corpus.image_index * _TRIAL_CLUSTERS + clusters
    powers = jnp.ones(len(cells)), offsets, jnp.sum(offsets**2, axis=1)
    count, first, second = sum_by(powers, cells, corpus.num_images * _TRIAL_CLUSTERS)

    def total(by_cell: Array) -> Array:
        return by_cell.reshape(-1, _TRIAL_CLUSTERS).sum(axis=0)

    scatter = total(second - jnp.sum(first**2, axis=1) / jnp.maximum(count, 1))
    within = scatter / jnp.maximum(total(jnp.maximum(count - 1, 0)), 1)
    order = jnp.argsort(within * total(second) / jnp.maximum(total(count), 1))
    return (total(count)[order].cumsum() > len(clusters) / 2)[jnp.argsort(order)][clusters]


def _k_means(
    key: PRNGKeyArray, points: Float[Array, "feature entry"], among: Array, count: int
) -> Int[Array, " feature"]:
    """Cluster the points that `among` marks, and return the nearest centre of every point.

    The `count` centres are the best of a few runs of k-means on a random sample of those points.
    """
    sample_key, key = jax.random.split(key)
    size = min(_MOST_SAMPLED, 2 * len(points))
    sample = points[jax.random.choice(sample_key, len(points), (size,), p=among + 1e-9)]

    def closeness(points: Array, centres: Array) -> Array:
        return points @ centres.T - jnp.sum(centres**2, axis=1) / 2

    def seed(distances: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Choose the next initial centre by k-means++ (Arthur and Vassilvitskii, 2007)."""
        centre = sample[jax.random.choice(key, size, p=distances / distances.max() + 1e-9)]
        return jnp.minimum(distances, jnp.sum((sample - centre) ** 2, axis=1) + 1e-30), centre

    def step(_: Array, centres: Array) -> Array:
        members = jax.nn.one_hot(closeness(sample, centres).argmax(axis=1), count).T
        sizes = members.sum(axis=1, keepdims=True)
        return jnp.where(sizes > 0, members @ sample / jnp.maximum(sizes, 1), centres)

    def one_try(key: PRNGKeyArray) -> tuple[Array, Array]:
        _, centres = jax.lax.scan(seed, jnp.full(size, 1e35), jax.random.split(key, count))
        centres = jax.lax.fori_loop(0, _NUM_STEPS, step, centres)
        return closeness(sample, centres).max(axis=1).sum(), centres

    fits, tries = jax.lax.map(one_try, jax.random.split(key, _NUM_TRIES))
    return closeness(points, tries[fits.argmax()]).argmax(axis=1).astype(jnp.int32)
