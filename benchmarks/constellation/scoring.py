"""An image's likelihood ratio to clutter: a sum over hypotheses, by a beam over the parts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector


class Constellation(NamedTuple):
    presence: jax.Array  # part
    word_ratios: jax.Array  # part × word: a word's probability over its density as clutter.
    mean: jax.Array  # x and y of each part in turn.
    cov: jax.Array


def log_ratios(corpus, constellations, width=48):
    """image × category. It is exact if `width` holds every hypothesis, and otherwise too low."""
    images = zip(*padded(corpus), strict=True)
    return np.array([_under_each(constellations, *image, width) for image in images])


def padded(corpus):
    """Words, positions and which of them are real, image × slot."""
    real = np.arange(corpus.lengths.max()) < corpus.lengths[:, None]
    words, positions = np.zeros(real.shape, int), np.zeros((*real.shape, 2))
    words[real], positions[real] = corpus.words, corpus.positions
    return words, positions, real


def log_normal(points, mean, cov):
    return Gaussian.of(Vector.of(mean), Symmetric.of(cov)).log_density(Vector.of(points))


@partial(jax.jit, static_argnames="width")
def _under_each(constellations, words, positions, real, width):
    return jax.lax.map(lambda one: _log_ratio(one, words, positions, real, width), constellations)


def _log_ratio(model, words, positions, real, width):
    """Each hypothesis carries the Gaussian of the parts to come, given those that it has placed."""
    num_parts = len(model.presence)

    def extend(beam, part):
        masses, taken, means, covs = beam
        own = partial(jax.lax.dynamic_slice_in_dim, start_index=2 * part, slice_size=2, axis=-1)
        looks = jnp.where(real, jnp.log(model.word_ratios[part, words]), -jnp.inf)
        alone = looks + log_normal(positions, own(model.mean), own(own(model.cov).T))
        features = jax.lax.top_k(alone, min(width, len(words)))[1]

        across = own(covs)
        spreads = own(across.mT)
        # A present part takes any of the free features with equal prior probability.
        free = jnp.maximum(real.sum() - (taken >= 0).sum(axis=1, keepdims=True), 1)
        gains = jnp.log(model.presence[part] / free) + looks[features]
        gains += log_normal(positions[features], own(means)[:, None], spreads[:, None])
        gains = jnp.where((taken[..., None] == features).any(axis=1), -jnp.inf, gains)
        gains = jnp.column_stack([gains, jnp.full(width, jnp.log1p(-model.presence[part]))])
        masses, best = jax.lax.top_k((masses[:, None] + gains).ravel(), width)

        parent, choice = jnp.divmod(best, gains.shape[1])
        feature = jnp.append(features, -1)[choice]
        across, precision = across[parent], Symmetric.of(spreads[parent]).inverse().array()
        slopes = across @ precision * (feature >= 0)[:, None, None]
        means = means[parent] + jnp.einsum(
            "hij,hj->hi", slopes, positions[feature] - own(means[parent])
        )
        covs = covs[parent] - sum(slopes[:, :, None, k] * across[:, None, :, k] for k in (0, 1))
        return (masses, taken[parent].at[:, part].set(feature), means, covs), None

    start = (
        jnp.full(width, -jnp.inf).at[0].set(0),
        jnp.full((width, num_parts), -1),
        jnp.tile(model.mean, (width, 1)),
        jnp.tile(model.cov, (width, 1, 1)),
    )
    # The parts that are most often there go first, since they tell most about the others.
    return jax.nn.logsumexp(jax.lax.scan(extend, start, jnp.argsort(-model.presence))[0][0])
