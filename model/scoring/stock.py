"""The likelihood of new images under the paper's parameters, eq. (14).

A *state* is one value of all the parameters.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sharedparts.model.corpus import Corpus, check_has_words
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.importance import NUM_REPLICATES, sampled_integral
from sharedparts.model.scoring.laplace import FEW_FEATURES, NUM_STARTS, find_modes
from sharedparts.model.scoring.placement import CategoryDensity, Tiles, for_each_image
from sharedparts.model.scoring.replicates import log_mean_exp, standard_error

Method = Literal["integral", "plug-in"]

_ROOM, _ROOM_ENTRIES = 64, 2**20
# A state whose score lies this many nats below another's adds nothing to their mean.
_NEGLIGIBLE = 7
# A score whose standard error exceeds this is sampled afresh, with several times the samples.
_ROUGH, _NUM_REPEATS = 0.25, 8
# Beyond this many features, Laplace's approximation is usually within 0.01 nats.
MANY_FEATURES = 256


def score_states(
    corpus: Corpus,
    states: Parameters,
    categories: Int[np.ndarray, "image choice"],
    method: Method = "integral",
    sampled_up_to: float = MANY_FEATURES,
    most_starts: int = NUM_STARTS,
) -> tuple[
    Float[np.ndarray, "image state choice replicate"], Float[np.ndarray, "image state choice 2"]
]:
    """Return replicates of the log likelihood of eq. (14), and the best reference position r.

    Both are computed for each image, each state and each category in the image's row of
    `categories`, where −1 is skipped. For an image of at most `sampled_up_to` features, Laplace's
    approximation is corrected by importance sampling under every state that matters to the mean.
    """
    if method not in ("integral", "plug-in"):
        raise ValueError(f"method must be 'integral' or 'plug-in', not {method!r}.")
    check_has_words(corpus)
    if (num_words := states.word_probs.shape[-1]) != corpus.num_words:
        raise ValueError(f"The corpus has {corpus.num_words} words, but the model has {num_words}.")
    float64 = float64_is_on()
    if states.part_cov is not None:
        if (sizes := {corpus.num_axes, states.part_cov.shape[-1]}) != {2}:
            raise ValueError(f"Positions with {max(sizes - {2})} axes need the model: pass model=.")
        width = np.sqrt(np.median(np.asarray(states.part_cov)[..., 0, 0]))
        float64 |= corpus.needs_float64(10 * width)
    with precision(float64):
        tables, heights = _tables(states)
    tiles_of = Tiles.of_each(corpus, "word", _tile_size)
    num_states = len(states.part_weights)
    work = corpus.num_features * num_states * states.part_weights[0].size / 100
    is_estimated = method == "integral" and states.reference_mean is not None
    is_sampled = is_estimated & (corpus.lengths <= sampled_up_to)

    def score(image: int) -> Float[np.ndarray, "state choice entry"]:
        tiles = tiles_of(image)
        cases = np.dstack(np.meshgrid(range(num_states), categories[image], indexing="ij"))
        seed = tiles.seed()

        def run(is_chosen: np.ndarray, how: str, repeat: int = 0) -> np.ndarray:
            key = np.array([repeat, seed], np.uint32)
            order = np.argsort(~is_chosen.ravel(), kind="stable")
            given = _flatten_and_pad(cases.reshape(-1, 1, 2)[order]), key
            with precision(float64):
                found = _score_cases(
                    tables, heights, tiles, *given, is_chosen.sum(), most_starts, how, size=work
                )
            return np.asarray(found, float)[: is_chosen.sum()]

        found, is_chosen = np.zeros((*cases.shape[:2], 3)), cases[..., 1] >= 0
        found[is_chosen] = run(is_chosen, method)
        is_chosen &= found[..., 2] > found[..., 2].max(axis=0) - _NEGLIGIBLE
        found = found[..., [0, 1, *[2] * (NUM_REPLICATES if is_sampled.any() else 1)]]
        if is_sampled[image]:
            found[is_chosen] = run(is_chosen, "sampled")
            if (is_rough := standard_error(found[..., 2:]) > _ROUGH).any():
                again = [run(is_rough, "sampled", 1 + x)[:, 2:] for x in range(_NUM_REPEATS)]
                found[is_rough, 2:] = log_mean_exp(np.array(again), axis=0)
        return found

    found = for_each_image(score, len(corpus))
    return found[..., 2:], found[..., :2]


def _tile_size(length: int) -> int:
    return 32 if length <= FEW_FEATURES else 128 if length <= 128 else 256


def _tables(states: Parameters) -> tuple[Parameters, Parameters]:
    """Prepare the parameters for `_score_cases`, and count each table's rows per state.

    The tables hold log θ in place of θ, and log φ with the axes (word, part) in place of φ.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    states = states._replace(reference=None, alpha=None, beta=None)
    states = jax.tree.map(lambda x: np.asarray(x, dtype), states)
    log_weights, log_words = (np.log(np.maximum(x, np.finfo(dtype).tiny)) for x in states[:2])
    states = states._replace(part_weights=log_weights, word_probs=log_words.mT)
    return jax.device_put(jax.tree.map(_flatten_and_pad, states)), jax.tree.map(
        lambda x: x.shape[1], states
    )


def _flatten_and_pad(values: np.ndarray) -> np.ndarray:
    """Merge the first two axes and pad with zero rows, so that most sizes share compiled code."""
    rows = np.reshape(values, (-1, *values.shape[2:]))
    spare = max(min(_ROOM, _ROOM_ENTRIES // rows[0].size) - len(rows), 0)
    return np.concatenate([rows, np.zeros((spare, *rows.shape[1:]), rows.dtype)])


@partial(compiled, static=(7,))
def _score_cases(
    tables: Parameters,
    heights: Parameters,
    tiles: Tiles,
    cases: Array,
    key: Array,
    count: int,
    most_starts: Array,
    how: str,
) -> Float[Array, "case entry"]:
    """Return the best r and the log likelihood under each pair of a state and a category."""

    def visit(index: Array, found: Array) -> Array:
        state, category = read(cases, index)

        def row(table: Array, height: int) -> Array:
            return read(table, state * height + category % height)

        # Without this, XLA would repeat the slicing for every feature.
        logs = as_one_kernel(lambda: jax.tree.map(row, tables, heights))
        return write(found, index, jnp.hstack(_score(logs, tiles, how, key, most_starts)[::-1]))

    size = 2 + (NUM_REPLICATES if how == "sampled" else 1)
    return jax.lax.fori_loop(0, count, visit, jnp.zeros((len(cases), size)))


def _score(
    logs: Parameters, tiles: Tiles, how: str, key: Array, most_starts: Array
) -> tuple[Array, Array]:
    origin = jnp.zeros(2)
    if logs.part_mean is None:
        terms = jax.nn.logsumexp(logs.part_weights + logs.word_probs, axis=-1)[
            tiles.appearances.ravel()
        ]
        return jnp.where(jnp.arange(len(terms)) < tiles.length, terms, 0).sum(), origin

    mean, cov = Vector.of(logs.part_mean), Symmetric.of(logs.part_cov)
    density = CategoryDensity(logs.part_weights, logs.word_probs, mean, cov)
    if logs.reference_mean is None:
        return density.log_likelihood(tiles, Vector.of(origin)), origin

    prior = Gaussian.of(Vector.of(logs.reference_mean), Symmetric.of(logs.reference_cov))
    modes = find_modes(density, prior, tiles, most_starts)
    best = read(modes, modes.log_mass.argmax())
    if how == "sampled":
        return sampled_integral(density, prior, tiles, modes, key), best.point.array()
    if how == "integral":
        return jax.nn.logsumexp(modes.log_mass), best.point.array()
    widened = density._replace(cov=density.cov + best.complete.inverse())
    return widened.log_likelihood(tiles, best.point), best.point.array()
