"""The likelihood of new images under a fitted model, eqs. (13) and (14) of the paper.

Eq. (14) is an image's likelihood under one *state*, which is one value of all the parameters.
Eq. (13) averages that likelihood over several states.
"""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from sharedparts.model.call import Model
from sharedparts.model.corpus import Corpus, check_has_words
from sharedparts.model.descriptor_model import descriptor_parts
from sharedparts.model.models import MODELS
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import at_each_draw
from sharedparts.model.scoring.integration import integrate_states
from sharedparts.model.scoring.laplace import find_modes
from sharedparts.model.scoring.new_images import call_for, obstacle, one_image_program
from sharedparts.model.scoring.placement import CategoryDensity, Tiles, for_each_image
from sharedparts.model.scoring.planar import is_planar, planar_parameters
from sharedparts.model.scoring.replicates import log_mean_exp, pooled

Method = Literal["integral", "plug-in"]

_ROOM, _ROOM_ENTRIES = 64, 2**20


def log_likelihood(
    corpus: Corpus,
    estimates: Mapping[str, ArrayLike],
    *,
    method: Method = "integral",
    model: Model | None = None,
    **model_kwargs: object,
) -> Float[np.ndarray, "image category"]:
    """Compute log p(words, positions | category) for every image and every category.

    The likelihood under each set of parameters is eq. (14) of the paper. If there are several
    sets, their likelihoods are averaged before the logarithm is taken, as in eq. (13).

    Args:
        corpus: The images to score. Their labels, if any, are not used.
        estimates: The values of the model's sites, such as point estimates Θ̂ or
            `mcmc.get_samples()`. Give one value per site, or several along a leading axis.
        method: How to treat an image's reference position r. "integral" integrates r out against
            its prior, by Laplace's method around each mode. "plug-in" is the paper's method, which
            evaluates eq. (12) at the best r and ignores the prior density of r.
        model: The model function, if you have edited it. Its sites in the plate "image" are
            integrated out. Its likelihood must not use `corpus.spread`, because that would be the
            spread of the images being scored rather than of the training corpus. The exception is
            `descriptor_parts`, whose clutter then covers the images being scored.
        **model_kwargs: The model's arguments, as in the fit. You can leave out `num_parts`, which
            is read from the estimates.

    Returns:
        An array of log likelihoods in nats, with shape (image, category).

    Example:
        Classify new images by their most likely category::

            scores = log_likelihood(test, mcmc.get_samples())
            predicted = [train.categories[i] for i in scores.argmax(axis=1)]
    """
    sites = {name: np.asarray(value) for name, value in estimates.items()}
    if model is None or model in MODELS.values():
        if model is None and model_kwargs:
            raise TypeError(f"The argument {next(iter(model_kwargs))!r} needs model= too.")
        states = Parameters.of_stock_sites(sites)
        states = take(states, None) if states.part_weights.ndim == 2 else states
    else:
        call, draws = call_for(model, corpus, sites, model_kwargs)
        if reason := obstacle(call):
            raise ValueError(f"This model cannot score new images: {reason}")
        program = call.program
        used = program.mixture, [program.sites[name].log_prob for name in program.image_sites]
        scales = "spread", "axis_spreads", "descriptor_scale"
        follows = any(program.depends_on(used, field) for field in scales)
        if follows and model is not descriptor_parts:
            raise ValueError(
                "This model's likelihood uses corpus.spread or corpus.descriptor_scale, which "
                "would be that of the images being scored. Pass the training corpus's as an "
                "argument of the model, or score with the estimator, which keeps it."
            )
        if not is_planar(call):
            check_integral(method)
            choices = every_category(corpus, call.corpus.num_categories)
            return pooled(averaged(integrate_states(call, corpus, draws, choices)[0]))
        with precision(float64_is_on() or corpus.needs_float64()):
            states = at_each_draw(planar_parameters, draws, 1, one_image_program(call))
    choices = every_category(corpus, states.part_weights.shape[1])
    return averaged(score_states(corpus, states, choices, method)[0])


def every_category(corpus: Corpus, num_categories: int) -> Int[np.ndarray, "image category"]:
    """Return the indices of all categories, repeated in one row per image."""
    return np.tile(np.arange(num_categories), (len(corpus), 1))


def averaged(
    scores: Float[np.ndarray, "image state *choice"],
) -> Float[np.ndarray, "image *choice"]:
    """Average the likelihoods over the states, as in eq. (13). Input and output are logarithms."""
    return log_mean_exp(scores, axis=1)


def check_integral(method: Method) -> None:
    if method != "integral":
        raise ValueError(f"An edited likelihood is scored by method='integral', not {method!r}.")


def score_states(
    corpus: Corpus,
    states: Parameters,
    categories: Int[np.ndarray, "image choice"],
    method: Method = "integral",
) -> tuple[Float[np.ndarray, "image state choice"], Float[np.ndarray, "image state choice 2"]]:
    """Return the log likelihood of eq. (14) and the best reference position r.

    Both are computed for each image, each state and each category in the image's row of
    `categories`.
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
    tiles_of, num_states = Tiles.of_each(corpus, corpus.words, 256), len(states.part_weights)
    work = corpus.num_features * num_states * states.part_weights[0].size / 100

    def score(image: int) -> Float[np.ndarray, "state choice 3"]:
        cases = np.dstack(np.meshgrid(range(num_states), categories[image], indexing="ij"))
        given = tiles_of(image), _flatten_and_pad(cases), num_states * categories.shape[1]
        with precision(float64):
            found = np.asarray(_score_cases(tables, heights, *given, method, size=work), float)
        return found[: given[2]].reshape(*cases.shape[:2], 3)

    found = for_each_image(score, len(corpus))
    return found[..., 0], found[..., 1:]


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


@partial(compiled, static=(5,), is_long=True)
def _score_cases(
    tables: Parameters, heights: Parameters, tiles: Tiles, cases: Array, count: int, method: Method
) -> Float[Array, "case 3"]:
    """Return the log likelihood and the best r under each pair of a state and a category."""

    def visit(index: Array, found: Array) -> Array:
        state, category = read(cases, index)

        def row(table: Array, height: int) -> Array:
            return read(table, state * height + category % height)

        # Without this, XLA would repeat the slicing for every feature.
        logs = as_one_kernel(lambda: jax.tree.map(row, tables, heights))
        return write(found, index, jnp.hstack(_score(logs, tiles, method)))

    return jax.lax.fori_loop(0, count, visit, jnp.zeros((len(cases), 3)))


def _score(logs: Parameters, tiles: Tiles, method: Method) -> tuple[Array, Array]:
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
    modes = find_modes(density, prior, tiles)
    best = read(modes, modes.log_mass.argmax())
    if method == "integral":
        return jax.nn.logsumexp(modes.log_mass), best.point.array()
    widened = density._replace(cov=density.cov + best.complete.inverse())
    return widened.log_likelihood(tiles, best.point), best.point.array()
