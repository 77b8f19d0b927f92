"""Likelihoods of new images, eqs. (13) and (14)."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray
from scipy.special import logsumexp

from sharedparts.model.corpus import Corpus
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.precision import float64_is_on, needs_float64, precision
from sharedparts.model.scoring.laplace import find_modes
from sharedparts.model.scoring.placement import Mixture, Tiles

Method = Literal["integral", "plug-in"]


def log_likelihood(
    corpus: Corpus, estimates: Mapping[str, Any], *, method: Method = "integral"
) -> Float[np.ndarray, "image category"]:
    """log p(words, positions | category) of each image: eq. (14), averaged as in eq. (13).

    Args:
        corpus: The images. Their labels, if any, are not used.
        estimates: The model's sites, for one state or with a leading axis of states: point
            estimates Θ̂, or `mcmc.get_samples()`.
        method: "integral" integrates r out against its prior, by Laplace's method around each
            mode. "plug-in" is the paper's: eq. (12) at the best r, which ignores r's prior density.
    """
    if np.ndim(estimates["part_weights"]) == 2:
        estimates = {name: np.asarray(value)[None] for name, value in estimates.items()}
    num_states, num_categories, _ = np.shape(estimates["part_weights"])
    categories = np.broadcast_to(np.arange(num_categories), (len(corpus), num_categories))
    scores, _ = score_states(corpus, estimates, categories, method)
    return logsumexp(scores, axis=1) - np.log(num_states)


def score_states(
    corpus: Corpus,
    estimates: Mapping[str, Any],
    categories: Int[np.ndarray, "image choice"],
    method: Method = "integral",
) -> tuple[Float[np.ndarray, "image state choice"], Float[np.ndarray, "image state choice 2"]]:
    """Eq. (14) and the best r, for each image and state, under that image's chosen categories."""
    if method not in ("integral", "plug-in"):
        raise ValueError(f"method must be 'integral' or 'plug-in', not {method!r}.")
    if (num_words := np.shape(estimates["word_probs"])[-1]) != corpus.num_words:
        raise ValueError(f"The corpus has {corpus.num_words} words, but the model has {num_words}.")
    words, positions, offsets = jax.device_get((corpus.words, corpus.positions, corpus.offsets))
    float64 = float64_is_on()
    if "part_cov" in estimates:
        width = np.sqrt(np.median(np.asarray(estimates["part_cov"])[..., 0, 0]))
        float64 |= needs_float64(positions, 10 * width)
    with precision(float64):
        tables = _tables({name: value for name, value in estimates.items() if name != "reference"})
    tile_size = 32 if np.diff(offsets).max() <= 64 else 256

    def score(image: int) -> Any:
        features = slice(offsets[image], offsets[image + 1])
        tiles = _tiled(words[features], positions[features], tile_size)
        with precision(float64):
            return jax.device_get(_score_image(tables, tiles, categories[image], method))

    # The first image goes alone, so that the threads do not all compile the same function.
    results = [score(0)]
    results += joblib.Parallel(n_jobs=-1, backend="threading")(
        joblib.delayed(score)(image) for image in range(1, len(corpus))
    )
    scores, references = (np.array(column, float) for column in zip(*results, strict=True))
    return scores, references


def _tiled(words: NDArray[Any], positions: NDArray[Any], tile_size: int) -> Tiles:
    """Unused tiles cost nothing, so capacities can be few, and so can compilations."""
    capacity = 16 * tile_size
    while capacity < len(words):
        capacity *= 16
    order = np.zeros((capacity // tile_size, tile_size), int)
    order.flat[: len(words)] = 1 + np.random.default_rng(0).permutation(len(words))
    # Padding repeats a feature, so that it is as harmless as one.
    padding = positions[:1] if len(words) else np.zeros((1, 2))
    points: Any = np.vstack([padding, positions])[order]
    length: Any = np.int32(len(words))
    return Tiles(np.r_[0, words].astype(np.int32)[order], Vector.of(points), length)


@jax.jit
def _tables(estimates: dict[str, Array]) -> dict[str, Array]:
    """Probabilities as logs, and the parts' sites with an axis of banks: one, or one a category."""
    tables = dict(estimates)
    if estimates["word_probs"].ndim == 3:
        for name in tables.keys() & {"word_probs", "part_mean", "part_cov"}:
            tables[name] = tables[name][:, None]
    tiny = jnp.finfo(float).tiny
    tables["log_weights"] = jnp.log(jnp.maximum(tables.pop("part_weights"), tiny))
    tables["log_words"] = jnp.log(jnp.maximum(tables.pop("word_probs"), tiny)).mT
    return tables


@partial(jax.jit, static_argnames="method")
def _score_image(
    tables: dict[str, Array], tiles: Tiles, categories: Array, method: Method
) -> tuple[Array, Array]:
    def under_state(state: dict[str, Array]) -> tuple[Array, Array]:
        return jax.lax.map(partial(_score, state, tiles, method), categories)

    return jax.lax.map(under_state, tables)


def _score(
    state: dict[str, Array], tiles: Tiles, method: Method, category: Array
) -> tuple[Array, Array]:
    def of_bank(name: str) -> Array:
        return state[name][0] if len(state[name]) == 1 else read(state[name], category)

    log_weights, log_words = read(state["log_weights"], category), of_bank("log_words")
    origin = jnp.zeros(2)
    if "part_mean" not in state:
        terms = jax.nn.logsumexp(log_weights + log_words, axis=-1)[tiles.words.ravel()]
        return jnp.where(jnp.arange(len(terms)) < tiles.length, terms, 0).sum(), origin

    mean, cov = Vector.of(of_bank("part_mean")), Symmetric.of(of_bank("part_cov"))
    mixture = Mixture(log_weights, log_words, mean, cov)
    if "reference_mean" not in state:
        return mixture.log_likelihood(tiles, Vector.of(origin)), origin

    mean, cov = read((state["reference_mean"], state["reference_cov"]), category)
    modes = find_modes(mixture, Gaussian.of(Vector.of(mean), Symmetric.of(cov)), tiles)
    best = read(modes, modes.log_mass.argmax())
    if method == "integral":
        return jax.nn.logsumexp(modes.log_mass), best.point.array()
    widened = mixture._replace(cov=mixture.cov + best.complete.inverse())
    return widened.log_likelihood(tiles, best.point), best.point.array()
