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
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.density import (
    Term,
    Terms,
    by_row,
    difference,
    is_likelihood,
    log_terms,
    total,
)
from sharedparts.inference.gibbs.moves.conjugate_proposals import dirichlet_counts, propose
from sharedparts.inference.gibbs.moves.target import (
    Layout,
    Normal,
    Point,
    Whitening,
    expand,
)
from sharedparts.inference.problem import Problem, concentration_of
from sharedparts.inference.sweep import Move, State, acceptance, label_of
from sharedparts.model.call import Draw, coordinates_of, log_jacobian, plates_of
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import log_rising
from sharedparts.model.structure import Step

_TARGET_ACCEPTANCE = 0.8
# A quarter turn makes a Gaussian draw independent. Sites that trade off need to go further.
_QUARTER_TURN, _TURNS_ALONG_A_RIDGE = jnp.pi / 2, 4
_MOST_LEAPS = 24
# A hyperparameter's leaps cost next to nothing, so it takes shorter ones, and makes its full turn.
_LONGEST_LEAP, _LONGEST_CHEAP_LEAP = 1.1, 0.3
_NEWTON_LENGTHS = (0.0, 0.01, 0.1, 0.4, 1.0, 2.5)


class Tuning(NamedTuple):
    log_step_size: Array
    num_adapted: Array
    anchor: Point
    precisions: list[Array]  # Empty for sites of the likelihood.


def hamiltonian_step(step: Step) -> Move:
    name = "Hamiltonian step" + f", {step.plate} by {step.plate}" * bool(step.plate)
    if step.integrated:
        name += f", with {' and '.join(step.integrated)} integrated out"
    update, tuning = partial(_update, step, label_of(name, step.sites)), partial(_tuning, step)
    return Move(name, step.sites, update, tuning=tuning, mode=partial(_mode, step))


class _Target:
    """The step's terms, as a function of its sites' unconstrained coordinates."""

    def __init__(self, step: Step, problem: Problem, state: State) -> None:
        self.step, self.problem, self.state = step, problem, state
        sites = problem.call.trace(state.draw)
        free = {name: x for name, x in coordinates_of(sites).items() if name in step.sites}
        self.point = ravel_pytree(free)[0]
        self.layout = Layout.of(free, plates_of(sites), step.plate)
        self.children = [
            each
            for each in problem.structure.steps
            if each.kind == "dirichlet" and each.sites[0] in step.integrated
        ]
        self.counts = {
            each.sites[0]: dirichlet_counts(each, problem, state) for each in self.children
        }
        self.terms = jax.jit(self._terms)  # Traces the model once for its many uses.

    def log_density(self, point: Point) -> Array:
        return total(self.terms(point))

    def gains(self, new: Terms, old: Terms) -> Array:
        problem = self.problem
        return by_row(difference(new, old), self.step.plate, problem.structure, problem.corpus)

    def values(self, point: Point) -> Draw:
        sites = self.problem.call.trace(self.state.draw, self.layout.unravel(point))
        return {name: sites[name]["value"] for name in self.step.sites}

    def _terms(self, point: Point) -> Terms:
        (draw, assignments, statistics, *_), free = self.state, self.layout.unravel(point)
        sites = self.problem.call.trace(draw, free)
        terms = log_terms(sites, self.problem.corpus, assignments, statistics, self.step.terms)
        for name, counts in self.counts.items():
            concentration, plates = concentration_of(sites[name]), terms[name].plates
            terms[name] = Term(log_rising(concentration, counts), (*plates, None))
            terms[f"{name} total"] = Term(
                -log_rising(concentration.sum(-1), counts.sum(-1)), plates
            )
        for name, value in free.items():
            terms[f"{name} Jacobian"] = Term(log_jacobian(sites[name], value), terms[name].plates)
        return terms


def _tuning(step: Step, problem: Problem, state: State) -> Tuning:
    target = _Target(step, problem, state)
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
    noise_key, uniform_key, *child_keys = streams.split(key, 3 + len(step.integrated))
    target, tuning = _Target(step, problem, state), state.tuning[label]
    blocks, rows = target.layout.blocks, target.layout.rows
    # Early in the warm-up the past is soon forgotten, and later it is averaged.
    rate = jnp.where(state.adapting, 4 / (tuning.num_adapted + 4), 0)

    def blended(old: Array, new: Array) -> Array:
        return jnp.where(jnp.isfinite(new), old + rate * (new - old), old)

    if tuning.precisions:
        latest = jax.lax.cond(
            state.adapting,
            lambda: expand(target.log_density, target.point, blocks).precisions,
            lambda: tuning.precisions,
        )
        precisions = jax.tree.map(blended, tuning.precisions, latest)
        tuning = tuning._replace(precisions=precisions)
    else:
        precisions = expand(target.log_density, tuning.anchor, blocks).precisions

    levels, jitters, lengths = streams.uniform(uniform_key, (3, rows.max() + 1))
    step_size = jnp.exp(tuning.log_step_size)
    duration = (
        _QUARTER_TURN * (0.7 + 0.6 * lengths[0]) * (_TURNS_ALONG_A_RIDGE if step.ridge else 1)
    )
    num_leaps = jnp.clip(jnp.round(duration / step_size), 1, _MOST_LEAPS).astype(int)
    # An occasional small step frees a row that has strayed to where the curvature is far higher.
    sizes = step_size * jnp.where(jitters < 0.1, (10 * jitters) ** 2, 0.75 + jitters / 2)
    momentum = streams.normal(noise_key, target.point.shape)
    point, log_odds = _trajectory(
        target, Whitening.of(precisions, blocks), momentum, sizes[rows], num_leaps
    )

    probability = acceptance(log_odds)
    moved = jnp.where((levels < probability)[rows], point, target.point)
    proposal = {
        # A value at the edge of its support has no finite coordinates to come back from.
        name: jnp.where(jnp.isfinite(value), value, state.draw[name])
        for name, value in target.values(moved).items()
    }
    after = state._replace(draw=state.draw | proposal)
    if target.children:
        # That step was right for the Dirichlet-multinomial. This test makes the whole of it exact.
        drawn = [
            propose(*pair, problem, after)
            for pair in zip(target.children, child_keys, strict=False)
        ]
        proposal |= {name: value for values, _ in drawn for name, value in values.items()}
        log_odds = jnp.array([odds for _, odds in drawn]).sum()
        after, second = state.accepting(child_keys[-1], proposal, log_odds)
    longest = jnp.log(_LONGEST_CHEAP_LEAP if tuning.precisions else _LONGEST_LEAP)
    error = probability.mean() - _TARGET_ACCEPTANCE
    tuning = tuning._replace(
        log_step_size=jnp.minimum(tuning.log_step_size + jnp.sqrt(rate) * error / 2, longest),
        num_adapted=tuning.num_adapted + state.adapting,
        anchor=blended(tuning.anchor, moved),
    )
    probability *= second if target.children else 1
    return after._replace(tuning=state.tuning | {label: tuning}), probability


def _trajectory(
    target: _Target, whitening: Whitening, momentum: Point, sizes: Point, num_leaps: Array
) -> tuple[Point, Array]:
    """The leapfrog's end, and each row's log odds of acceptance. The gradient is compiled once."""

    def with_terms(point: Point) -> tuple[Array, Terms]:
        return total(terms := target.terms(point)), terms

    def leap(index: Array, carry: tuple[Point, Point, Point, Terms, Terms]) -> tuple:
        _, point, momentum, first, _ = carry
        gradient, terms = jax.grad(with_terms, has_aux=True)(point)
        kick = jnp.where((index == 0) | (index == num_leaps), 0.5, 1) * sizes
        momentum += kick * whitening.times(gradient, transposed=True)
        first = jax.tree.map(partial(jnp.where, index == 0), terms, first)
        return point, point + whitening.times(sizes * momentum), momentum, first, terms

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(target.terms, target.point))
    start = target.point, target.point, momentum, blank, blank
    point, _, final, first, last = jax.lax.fori_loop(0, num_leaps + 1, leap, start)
    rows = target.layout.rows
    kinetic = jax.ops.segment_sum((final**2 - momentum**2) / 2, rows, rows.max() + 1)
    return point, target.gains(last, first) - kinetic


def _mode(step: Step, problem: Problem, state: State) -> Draw:
    """One step of Newton's method, of whichever length does best in each row."""
    target = _Target(step, problem, state)
    direction = (
        Normal.at(target.log_density, target.point, target.layout.blocks).mean - target.point
    )
    direction, lengths = jnp.nan_to_num(direction, posinf=0, neginf=0), jnp.array(_NEWTON_LENGTHS)
    tried = jax.lax.map(lambda length: target.terms(target.point + length * direction), lengths)
    gains = jax.vmap(target.gains, (0, None))(tried, jax.tree.map(lambda x: x[0], tried))
    best = jnp.nan_to_num(gains, nan=-jnp.inf).argmax(axis=0)
    return target.values(target.point + lengths[best][target.layout.rows] * direction)
