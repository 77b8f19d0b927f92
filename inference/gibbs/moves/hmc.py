"""Hamiltonian Monte Carlo (Neal, 2011) for sites that are not conjugate, given the assignments.

The target changes with z, so the mass matrix is not learned from the draws. For sites of the
likelihood it is the curvature at an anchor, under the present statistics: it then follows each
part's count, and does not depend on where the sites are. For hyperparameters it is the mean
curvature of the warm-up. Anchors and step sizes adapt during warm-up only. Rows of a plate that are
independent given the other sites are accepted one by one.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.density import Terms
from sharedparts.inference.gibbs.moves.target import Point, Target, Whitening, expand, newton_step
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State, acceptance, label_of
from sharedparts.model.fingerprints import is_likelihood
from sharedparts.model.numerics import streams
from sharedparts.model.structure import Step

_TARGET_ACCEPTANCE = 0.8
# A quarter turn makes a Gaussian draw independent. Sites that trade off need to go further.
_QUARTER_TURN, _TURNS_ALONG_A_RIDGE = jnp.pi / 2, 4
_MOST_LEAPFROG_STEPS = 24
# A hyperparameter's gradient costs next to nothing, so it takes shorter steps, and more of them.
_LARGEST_STEP_SIZE, _LARGEST_CHEAP_STEP_SIZE = 1.1, 0.3


class Tuning(NamedTuple):
    """What the step adapts during warm-up.

    Attributes:
        log_step_size: Of the leapfrog integrator, in units of the local standard deviation.
        num_adapted: How many sweeps of warm-up it has seen.
        anchor: A running mean of the coordinates, at which the curvature is taken.
        precisions: For a hyperparameter, the running mean of that curvature. Otherwise empty.
    """

    log_step_size: Array
    num_adapted: Array
    anchor: Point
    precisions: list[Array]


def hamiltonian_step(step: Step) -> Move:
    name = "Hamiltonian step" + f", {step.plate} by {step.plate}" * bool(step.plate)
    name += step.integrated_phrase
    update, tuning = partial(_update, step, label_of(name, step.sites)), partial(_tuning, step)
    return Move(name, step.sites, update, tuning=tuning, mode=partial(newton_step, step))


def _tuning(step: Step, problem: Problem, state: State) -> Tuning:
    target = Target(step, problem, state)
    shapes = [(*table.shape, table.shape[1]) for table in target.layout.blocks]
    precisions = [jnp.broadcast_to(jnp.eye(shape[1]), shape) for shape in shapes]
    of_likelihood = any(map(is_likelihood, step.terms))
    return Tuning(
        jnp.log(0.5) + jnp.zeros(()),
        jnp.zeros(()),
        target.point,
        [] if of_likelihood else precisions,
    )


def _update(
    step: Step, label: str, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, Array]:
    target, tuning = Target(step, problem, state), state.tuning[label]
    blocks, rows = target.layout.blocks, target.layout.rows
    # Early in the warm-up the past is soon forgotten, and later it is averaged.
    rate = jnp.where(state.adapting, 4 / (tuning.num_adapted + 4), 0)

    def blended(old: Array, new: Array) -> Array:
        return jnp.where(jnp.isfinite(new), old + rate * (new - old), old)

    if tuning.precisions:
        latest = jax.lax.cond(
            state.adapting,
            lambda: expand(target, target.point).precisions,
            lambda: tuning.precisions,
        )
        precisions = jax.tree.map(blended, tuning.precisions, latest)
        tuning = tuning._replace(precisions=precisions)
    else:
        precisions = expand(target, tuning.anchor).precisions

    uniforms, count = streams.uniform(key, (3 * (rows.max() + 1) + len(rows),)), len(rows)
    levels, jitters, lengths = uniforms[count:].reshape(3, -1)
    step_size = jnp.exp(tuning.log_step_size)
    duration = (
        _QUARTER_TURN * (0.7 + 0.6 * lengths[0]) * (_TURNS_ALONG_A_RIDGE if step.ridge else 1)
    )
    num_steps = jnp.clip(jnp.round(duration / step_size), 1, _MOST_LEAPFROG_STEPS).astype(int)
    # An occasional small step frees a row that has strayed to where the curvature is far higher.
    sizes = step_size * jnp.where(jitters < 0.1, (10 * jitters) ** 2, 0.75 + jitters / 2)
    momentum = streams.normal_quantile(uniforms[:count])
    point, log_odds = _trajectory(
        target, Whitening.of(precisions, blocks), momentum, sizes[rows], num_steps
    )

    probability = acceptance(log_odds)
    moved = jnp.where((levels < probability)[rows], point, target.point)
    after = state.with_values(target.values({}, target.layout.unravel(moved)))
    largest = jnp.log(_LARGEST_CHEAP_STEP_SIZE if tuning.precisions else _LARGEST_STEP_SIZE)
    error = probability.mean() - _TARGET_ACCEPTANCE
    tuning = tuning._replace(
        log_step_size=jnp.minimum(tuning.log_step_size + jnp.sqrt(rate) * error / 2, largest),
        num_adapted=tuning.num_adapted + state.adapting,
        anchor=blended(tuning.anchor, moved),
    )
    return after._replace(tuning=state.tuning | {label: tuning}), probability


def _trajectory(
    target: Target, whitening: Whitening, momentum: Point, sizes: Point, num_steps: Array
) -> tuple[Point, Array]:
    """The leapfrog's end, and each row's log odds of acceptance. The gradient is compiled once."""

    def leapfrog(index: Array, carry: tuple[Point, Point, Point, Terms, Terms]) -> tuple:
        _, point, momentum, first, _ = carry
        gradient, terms = target.gradient(point)
        momentum_step = jnp.where((index == 0) | (index == num_steps), 0.5, 1) * sizes
        momentum += momentum_step * whitening.times(gradient, transposed=True)
        first = jax.tree.map(partial(jnp.where, index == 0), terms, first)
        return point, point + whitening.times(sizes * momentum), momentum, first, terms

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(target.terms, target.point))
    start = target.point, target.point, momentum, blank, blank
    point, _, final, first, last = jax.lax.fori_loop(0, num_steps + 1, leapfrog, start)
    rows = target.layout.rows
    kinetic = jax.ops.segment_sum((final**2 - momentum**2) / 2, rows, rows.max() + 1)
    return point, target.gains(last, first) - kinetic
