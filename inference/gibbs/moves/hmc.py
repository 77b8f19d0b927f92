"""Hamiltonian Monte Carlo (Neal, 2011) for sites that are not conjugate given the assignments.

The target changes whenever the assignments do, so the mass matrix is not estimated from the draws.
It comes from the curvature (the negative Hessian) of the log density instead:

- For sites that enter the likelihood, the curvature is computed under the current statistics at an
  *anchor*, which is a running mean of the warm-up draws. The mass matrix then follows each part's
  number of features, yet is independent of the sites' current values, as HMC requires.
- For sites that enter only the priors of other sites, it is the mean curvature during the warm-up.

The curvature is block diagonal, and the momentum is standard normal in the coordinates that whiten
it (see `Layout` and `Whitening` in target.py).

Anchors and step sizes adapt only during the warm-up. A *row* is one index of a plate, such as one
image or one part. If the rows are independent given the other sites, each row's proposal is
accepted or rejected separately.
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
# For a standard normal target, a trajectory of length π/2 (a quarter of its period) gives an
# independent draw. Sites that trade off against each other form a ridge that the blocks of the
# curvature may not whiten, so their trajectories are longer by the given factor.
_QUARTER_PERIOD, _RIDGE_FACTOR = jnp.pi / 2, 4
_MOST_LEAPFROG_STEPS, _PRODUCTS_PER_SWEEP = 24, 3
# A gradient that involves neither the likelihood nor an urn is very cheap, so those trajectories
# use more and shorter steps.
_LARGEST_STEP_SIZE, _LARGEST_CHEAP_STEP_SIZE = 1.1, 0.3


class Tuning(NamedTuple):
    """The parameters of the move that adapt during the warm-up.

    Attributes:
        log_step_size: The log of the leapfrog step size, in units of the local standard deviation.
        num_adapted: The number of warm-up sweeps so far.
        anchor: A running mean of the unconstrained coordinates, at which the curvature is computed.
        precisions: The running mean of the curvature. It is empty if the sites enter the
            likelihood.
    """

    log_step_size: Array
    num_adapted: Array
    anchor: Point
    precisions: list[Array]


def hamiltonian_step(step: Step) -> Move:
    """Make the move that updates a step's sites by one HMC trajectory."""
    by_rows = f", {step.plate} by {step.plate}" if step.plate else ""
    name = "Hamiltonian step" + by_rows + step.integrated_phrase
    update, tuning = partial(_update, step, label_of(name, step.sites)), partial(_tuning, step)
    return Move(name, step.sites, update, tuning=tuning, mode=partial(newton_step, step))


def _tuning(step: Step, problem: Problem, state: State) -> Tuning:
    """Return the initial tuning, with the anchor at the sites' current values."""
    target = Target(step, problem, state)
    shapes = [(*table.shape, table.shape[1]) for table in target.layout.blocks]
    precisions = [jnp.broadcast_to(jnp.eye(shape[1]), shape) for shape in shapes]
    return Tuning(
        log_step_size=jnp.log(0.5) + jnp.zeros(()),
        num_adapted=jnp.zeros(()),
        anchor=target.point,
        precisions=[] if _enters_likelihood(step) else precisions,
    )


def _enters_likelihood(step: Step) -> bool:
    return any(map(is_likelihood, step.terms))


def _update(
    step: Step, label: str, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, Array]:
    """Run one trajectory, accept or reject each row, and adapt if the chain is warming up."""
    target, tuning = Target(step, problem, state), state.tuning[label]
    blocks, row_of_coordinate = target.layout.blocks, target.layout.rows
    num_coordinates, num_rows = len(row_of_coordinate), row_of_coordinate.max() + 1
    # The running means use a decreasing rate, so that they soon forget the first sweeps.
    rate = jnp.where(state.adapting, 4 / (tuning.num_adapted + 4), 0)

    def blended(old: Array, new: Array, rate: Array = rate) -> Array:
        return jnp.where(jnp.isfinite(new), old + rate * (new - old), old)

    if _enters_likelihood(step):
        precisions = expand(target, tuning.anchor).precisions
    else:
        # The curvature costs a gradient per entry of a block, so a large one is seldom measured.
        interval = 1 + sum(table.shape[1] for table in blocks) // _PRODUCTS_PER_SWEEP
        latest = jax.lax.cond(
            state.adapting & (tuning.num_adapted % interval == 0),
            lambda: expand(target, target.point).precisions,
            lambda: tuning.precisions,
        )
        weighted = partial(blended, rate=jnp.minimum(interval * rate, 1))
        precisions = jax.tree.map(weighted, tuning.precisions, latest)
        tuning = tuning._replace(precisions=precisions)

    # All random numbers come from one call, because each call adds to the compile time. There is
    # one per coordinate for the momentum, and three per row.
    uniforms = streams.uniform(key, (num_coordinates + 3 * num_rows,))
    momentum = streams.normal_quantile(uniforms[:num_coordinates])
    for_acceptance, jitters, for_duration = uniforms[num_coordinates:].reshape(3, num_rows)

    # All rows take the same number of leapfrog steps, so the first row's number sets the duration.
    step_size = jnp.exp(tuning.log_step_size)
    duration = (
        _QUARTER_PERIOD * (0.7 + 0.6 * for_duration[0]) * (_RIDGE_FACTOR if step.ridge else 1)
    )
    num_steps = jnp.clip(jnp.round(duration / step_size), 1, _MOST_LEAPFROG_STEPS).astype(int)
    # Each row's step size is jittered, by up to a quarter. One time in ten it is instead shrunk
    # by a random factor, which can be tiny. That frees a row that has strayed to where the
    # curvature is far higher than at the anchor.
    sizes = step_size * jnp.where(jitters < 0.1, (10 * jitters) ** 2, 0.75 + jitters / 2)
    point, log_odds = _trajectory(
        target, Whitening.of(precisions, blocks), momentum, sizes[row_of_coordinate], num_steps
    )

    probability = acceptance(log_odds)
    moved = jnp.where((for_acceptance < probability)[row_of_coordinate], point, target.point)
    after = state.with_values(target.values({}, target.layout.unravel(moved)))
    is_costly = _enters_likelihood(step) or any(x.is_urn for x in step.integrated)
    largest = jnp.log(_LARGEST_STEP_SIZE if is_costly else _LARGEST_CHEAP_STEP_SIZE)
    error = probability.mean() - _TARGET_ACCEPTANCE
    tuning = tuning._replace(
        log_step_size=jnp.minimum(tuning.log_step_size + jnp.sqrt(rate) * error / 2, largest),
        num_adapted=tuning.num_adapted + state.adapting,
        anchor=blended(tuning.anchor, moved),
    )
    return after._replace(tuning=state.tuning | {label: tuning}), probability


class _Leapfrog(NamedTuple):
    """The state of the leapfrog integrator.

    Attributes:
        point: The point at which the latest gradient was taken.
        next_point: The point after the following drift, which is discarded after the last gradient.
        momentum: The momentum, in whitened coordinates.
        first_terms: The terms of the log density at the start of the trajectory.
        terms: The terms at `point`.
    """

    point: Point
    next_point: Point
    momentum: Point
    first_terms: Terms
    terms: Terms


def _trajectory(
    target: Target, whitening: Whitening, momentum: Point, sizes: Point, num_steps: Array
) -> tuple[Point, Array]:
    """Run the leapfrog integrator, and return its end point and each row's log Metropolis ratio.

    The first and last half steps of the momentum are inside the loop, so that the gradient is
    compiled only once. The loop therefore runs `num_steps + 1` times.
    """

    def leapfrog(index: Array, state: _Leapfrog) -> _Leapfrog:
        point = state.next_point
        gradient, terms = target.gradient(point)
        momentum_step = jnp.where((index == 0) | (index == num_steps), 0.5, 1) * sizes
        momentum = state.momentum + momentum_step * whitening.times(gradient, transposed=True)
        first = jax.tree.map(partial(jnp.where, index == 0), terms, state.first_terms)
        return _Leapfrog(point, point + whitening.times(sizes * momentum), momentum, first, terms)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(target.terms, target.point))
    start = _Leapfrog(target.point, target.point, momentum, blank, blank)
    end = jax.lax.fori_loop(0, num_steps + 1, leapfrog, start)
    rows = target.layout.rows
    kinetic = jax.ops.segment_sum((end.momentum**2 - momentum**2) / 2, rows, rows.max() + 1)
    return end.point, target.gains(end.terms, end.first_terms) - kinetic
