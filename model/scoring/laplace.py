"""Laplace's approximation of the integral over an image's reference position r.

The posterior p(r | image, category) can have several modes. Newton's method runs from several
starting points, and each distinct mode contributes a Gaussian integral.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sharedparts.model.numerics.loops import increment, read, write
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector
from sharedparts.model.numerics.trees import take
from sharedparts.model.numerics.variates import relative_weights
from sharedparts.model.scoring.placement import CategoryDensity, Expansion, Tiles

_NUM_VOTES = 6
NUM_STARTS = 2 + _NUM_VOTES
# An image with at most this many features is optimised from every start, because that is cheap and
# its modes often tie.
FEW_FEATURES = 64
_MOST_STEPS = 30
_CONVERGED_GAIN = 0.02


class Mode(NamedTuple):
    """A mode of the posterior of r.

    Attributes:
        log_mass: The log of Laplace's approximation to the integral around this mode.
        point: The value of r at the mode.
        precision: The negative Hessian of the log density there.
        complete: The precision that r would have if the features' parts were known.
    """

    log_mass: Array
    point: Vector
    precision: Symmetric
    complete: Symmetric


_Climb = tuple[Array, Vector, Expansion, Vector]  # Steps so far, the point, and the next step.


def find_modes(mixture: CategoryDensity, prior: Gaussian, tiles: Tiles, most_starts: Array) -> Mode:
    """Find the modes from several starts. A start that gives no new mode has a log mass of −∞."""
    starts, values = _starts(mixture, prior, tiles)
    # The starts were scored on one tile only, so keep any that could plausibly overtake the best.
    margin = 15 + 1.5 * jnp.sqrt(tiles.length)
    promising = (values > values.max() - margin) | (tiles.length <= FEW_FEATURES)
    order = jnp.argsort(-values)

    def visit(rank: Array, modes: Mode) -> Mode:
        start = read(starts, order[rank])

        def is_known(point: Vector, metric: Symmetric, radius: float) -> Array:
            near = metric.quadratic(modes.point - point) < radius**2
            return (near & (modes.log_mass > -jnp.inf)).any()

        def climb() -> Mode:
            mode = _climb(mixture, prior, tiles, start)
            repeated = is_known(mode.point, modes.precision, 1.0)
            return write(
                modes, rank, mode._replace(log_mass=jnp.where(repeated, -jnp.inf, mode.log_mass))
            )

        # A start within a part's width of a known mode would lead there.
        per_feature = modes.complete * (1 / jnp.maximum(tiles.length, 1))
        return jax.lax.cond(is_known(start, per_feature, 1.5), lambda: modes, climb)

    zero = jnp.zeros_like(values)
    unit = Symmetric(zero + 1, zero, zero + 1)
    count = jnp.minimum(promising.sum(), most_starts)
    return jax.lax.fori_loop(0, count, visit, Mode(zero - jnp.inf, starts, unit, unit))


def _starts(mixture: CategoryDensity, prior: Gaussian, tiles: Tiles) -> tuple[Vector, Array]:
    """Return starting values of r, and an estimate of the log density at each.

    The starts are the prior mean, the r that matches the observed and expected centroids, and a few
    votes. A vote is the r that puts one feature at the mean of a part that suits its word.
    """
    words, axes, real = tiles.tile(0)
    points = Vector(*axes)
    count = jnp.maximum(real.sum(), 1)
    of_word = mixture.log_weights + mixture.log_words[words]
    weights = relative_weights(of_word, of_word.max(axis=-1, keepdims=True))
    expected = points.array() - weights @ mixture.mean.array() / weights.sum(axis=-1, keepdims=True)
    centroid = jnp.where(real[:, None], expected, 0).sum(axis=0) / count

    def vote(times_named: Array, of_voter: Array) -> tuple[Array, Array]:
        # Each vote names a new part while any is left, so that equally good modes are all found.
        part = jnp.where(times_named == times_named.min(), of_voter, -jnp.inf).argmax()
        return increment(times_named, part, 1), part

    voters = jnp.arange(_NUM_VOTES) % count
    _, parts = jax.lax.scan(vote, jnp.zeros(of_word.shape[1], int), of_word[voters])
    votes = (take(points, voters) - take(mixture.mean, parts)).array()
    starts = Vector.of(jnp.vstack([prior.mean.array(), centroid, votes]))

    def log_likelihood(start: Vector) -> Array:
        logits = mixture.log_joints(words, points - start)
        peak = logits.max(axis=-1)
        terms = peak + jnp.log(relative_weights(logits, peak[:, None]).sum(axis=-1))
        return jnp.where(real, terms, 0).sum()

    # One start at a time stays in the processor's cache.
    values = jax.lax.map(log_likelihood, starts) * tiles.length / count
    return starts, values + prior.log_density(starts)


def _climb(mixture: CategoryDensity, prior: Gaussian, tiles: Tiles, start: Vector) -> Mode:
    """Maximise by Newton's method, limiting steps to a part's width and shortening failed ones."""

    def expand(point: Vector) -> Expansion:
        value, gradient, complete, missing = mixture.expand(tiles, point)
        gradient += prior.precision @ (prior.mean - point)
        return Expansion(
            value + prior.log_density(point), gradient, complete + prior.precision, missing
        )

    def unfinished(state: _Climb) -> Array:
        count, _, here, step = state
        return (count == 0) | (
            (count < _MOST_STEPS) & (step.dot(here.gradient) > 2 * _CONVERGED_GAIN)
        )

    def advance(state: _Climb) -> _Climb:
        count, point, here, step = state
        there = expand(point + step)
        onward = there.precision().inverse() @ there.gradient
        # An EM step is always safe, however long.
        safe = there.complete.inverse().quadratic(there.gradient) + jnp.maximum(tiles.length, 1)
        onward *= jnp.sqrt(jnp.minimum(safe / there.complete.quadratic(onward), 1))
        point, here, step = jax.tree.map(
            lambda better, worse: jnp.where(there.value >= here.value, better, worse),
            (point + step, there, onward),
            (point, here, step * 0.3),
        )
        return count + 1, point, here, step

    zero = jnp.zeros(())
    nowhere = Expansion(zero - jnp.inf, Vector(zero, zero), prior.precision, prior.precision * 0)
    _, point, here, step = jax.lax.while_loop(
        unfinished, advance, (jnp.int32(0), start, nowhere, nowhere.gradient)
    )
    precision = here.precision()
    log_volume = jnp.log(2 * jnp.pi) - jnp.log(precision.determinant()) / 2
    return Mode(
        here.value + step.dot(here.gradient) / 2 + log_volume,
        point + step,
        precision,
        here.complete,
    )
