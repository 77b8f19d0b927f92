"""Gibbs sampling of the hypotheses, with each part's presence and words integrated out.

An absent part still has a position, which is sampled too, so that the shape stays conjugate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from constellation.scoring import Constellation, log_normal, padded

_MEAN_STRENGTH, _NUM_SEEDS = 0.01, 2000


class Prior(NamedTuple):
    """Lengths are in units of the positions' spread, and strengths in images."""

    word_strength: float = 10.0
    shape_strength: float = 30.0
    part_sd: float = 0.25
    shift_sd: float = 0.25  # Of all parts together.


class Setting(NamedTuple):
    """What all categories share."""

    prior: Prior
    clutter_words: jax.Array
    area: float
    centre: jax.Array
    spread: float


def fit(corpus, background, num_parts, *, prior=None, num_sweeps=100, seed=0):
    """A constellation for each category: posterior means over the second half of the sweeps."""
    counts = np.bincount(background.words, minlength=corpus.num_words) + 1
    # A photo's area is 1 in its own units.
    area = 1.0 if corpus.image_sizes is not None else np.ptp(corpus.positions, axis=0).prod()
    centre, spread = corpus.positions.mean(axis=0), float(corpus.spread)
    setting = Setting(prior or Prior(), counts / counts.sum(), area, centre, spread)
    rng, everything, found = np.random.default_rng(seed), padded(corpus), []
    for category in range(corpus.num_categories):
        images = [array[corpus.category_index == category] for array in everything]
        start, key = _start(rng, setting, num_parts, *images), jax.random.key(rng.integers(2**31))
        found.append(_learn(key, setting, images, *start, num_sweeps))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *found)


def _start(rng, setting, num_parts, words, positions, real):
    """Gibbs steps are local, so start from words that recur at one place far beyond chance."""
    image = np.nonzero(real)[0]
    seeds = rng.permutation(len(image))[:_NUM_SEEDS]
    seed_words, places = words[real][seeds], positions[real][seeds]
    variance = 2 * (setting.spread * np.hypot(setting.prior.part_sd, setting.prior.shift_sd)) ** 2
    seed, feature = np.nonzero(seed_words[:, None] == words[real])
    nearness = np.exp(-((places[seed] - positions[real][feature]) ** 2).sum(axis=1) / variance)
    matches = np.zeros((len(seeds), len(words)))
    np.add.at(matches, (seed, image[feature]), nearness)
    by_chance = setting.clutter_words[seed_words, None] * np.maximum(real.sum(axis=1), 1)
    scores = np.log1p(matches * setting.area / (by_chance * np.pi * variance))
    scores[np.arange(len(seeds)), image[seeds]] = 0
    scores, taken = scores.sum(axis=1), np.full((len(words), num_parts), -1)
    points = np.zeros((len(words), num_parts, 2))
    for part in range(num_parts):
        best, rows = scores.argmax(), np.arange(len(words))
        free = real & (taken[..., None] != np.arange(real.shape[1])).all(axis=1)
        gaps = ((positions - places[best]) ** 2).sum(axis=-1) / variance
        gaps[~free | (words != seed_words[best])] = np.inf
        taken[:, part] = np.where(gaps.min(axis=1) < 2, gaps.argmin(axis=1), -1)
        points[:, part] = np.where(
            taken[:, [part]] < 0, places[best], positions[rows, taken[:, part]]
        )
        distances = ((places - places[best]) ** 2).sum(axis=1) / variance
        scores *= 1 - np.exp(-distances) / 2  # Other words here may well be this part's.
        scores[(distances < 4) & (seed_words == seed_words[best])] = -np.inf
    return taken, points


def shape_posterior(setting, points):
    """The normal-inverse-Wishart's centre, strength, degrees of freedom and scale."""
    (count, num_parts, _), prior = points.shape, setting.prior
    parts = prior.part_sd**2 * jnp.eye(num_parts) + prior.shift_sd**2
    scale = prior.shape_strength * setting.spread**2 * jnp.kron(parts, jnp.eye(2))
    offsets, strength = (points - setting.centre).reshape(count, -1), _MEAN_STRENGTH + count
    mean = offsets.sum(axis=0) / strength
    scale += offsets.T @ offsets - strength * jnp.outer(mean, mean)
    dof = 2 * num_parts + 1 + prior.shape_strength + count
    return mean + jnp.tile(setting.centre, num_parts), strength, dof, scale


def sweep(key, setting, images, taken, points):
    """Draw the shape, and then each part's feature and position in each image."""
    (words, positions, real), (num_images, num_parts) = images, taken.shape
    cov_key, mean_key, pick_key, place_key = jax.random.split(key, 4)
    centre, strength, dof, scale = shape_posterior(setting, points)
    cov = dist.InverseWishart(dof, scale).sample(cov_key)
    mean = jax.random.multivariate_normal(mean_key, centre, cov / strength).reshape(-1, 2)
    precision = jnp.linalg.inv(cov).reshape(num_parts, 2, num_parts, 2)
    spreads = jnp.linalg.inv(jnp.einsum("jajb->jab", precision))
    noise = jax.random.multivariate_normal(place_key, jnp.zeros(2), spreads, taken.shape)
    uniforms, weight = jax.random.uniform(pick_key, taken.shape), setting.prior.word_strength

    def visit(index, state):
        (taken, points, counts), (image, part) = state, jnp.divmod(index, num_parts)
        old, taken = taken[image, part], taken.at[image, part].set(-1)
        counts = counts.at[part, words[image, old]].add(-1.0 * (old >= 0))
        pull = jnp.einsum("ajb,jb->a", precision[part], points[image] - mean)
        expected = points[image, part] - spreads[part] @ pull

        seen = jnp.sum(taken[:, part] >= 0)
        looks = (counts[part] / setting.clutter_words + weight)[words[image]] / (seen + weight)
        places = setting.area * jnp.exp(log_normal(positions[image], expected, spreads[part]))
        free = real[image] & (taken[image, :, None] != jnp.arange(real.shape[1])).all(axis=0)
        present = jnp.where(free, looks * places, 0) * (seen + 1) / jnp.maximum(free.sum(), 1)
        totals = jnp.append(num_images - seen, present).cumsum()  # Absence comes first.
        new = jnp.sum(totals[:-1] < uniforms[image, part] * totals[-1]) - 1

        point = jnp.where(new < 0, expected + noise[image, part], positions[image, new])
        counts = counts.at[part, words[image, new]].add(1.0 * (new >= 0))
        return taken.at[image, part].set(new), points.at[image, part].set(point), counts

    seen_words = jnp.take_along_axis(words, taken, axis=1)
    counts = jnp.zeros((num_parts, len(setting.clutter_words)))
    counts = counts.at[jnp.arange(num_parts), seen_words].add(1.0 * (taken >= 0))
    return jax.lax.fori_loop(0, taken.size, visit, (taken, points, counts))


@jax.jit
def _learn(key, setting, images, taken, points, num_sweeps):
    weight, first = setting.prior.word_strength, num_sweeps // 2

    def step(index, state):
        taken, points, counts = sweep(jax.random.fold_in(key, index), setting, images, *state[:2])
        mean, strength, dof, scale = shape_posterior(setting, points)
        seen = counts.sum(axis=1, keepdims=True)
        estimate = Constellation(
            (seen[:, 0] + 1) / (len(taken) + 2),
            setting.area * (counts / setting.clutter_words + weight) / (seen + weight),
            mean,
            scale * (1 + 1 / strength) / (dof - len(mean) - 1),
        )
        share = 1 / (jnp.maximum(index - first, 0) + 1)
        return taken, points, jax.tree.map(lambda a, b: a + share * (b - a), state[2], estimate)

    num_parts, size = taken.shape[1], points[0].size
    shapes = (num_parts,), (num_parts, len(setting.clutter_words)), (size,), (size, size)
    start = taken, points, Constellation(*map(jnp.zeros, shapes))
    return jax.lax.fori_loop(0, num_sweeps, step, start)[2]
