"""Slice sampling (Neal, 2003) along a one-dimensional path through the current state.

One sampler serves every update that has a single degree of freedom. The updates differ only in
their paths:

- A scalar site moves along its own unconstrained coordinate (`_straight`).
- A hyperparameter moves jointly with a site that depends on it, to avoid a funnel. If that site is
  normal and conjugate, it is integrated out and redrawn (`_marginal`). Otherwise it keeps its
  standardised value, as in a non-centred parameterisation (`_non_centred`; Yu and Meng, 2011).
- A scale grows while the sites that it multiplies shrink (`_rescaling`).
- The origin of the positions shifts, if that shift has no normal conditional (`_origin`).

Each path is the orbit of a group of transformations. Sampling along it in proportion to the density
times the Jacobian therefore leaves the posterior invariant (Liu and Sabatti, 2000). No gradient is
needed.

The initial interval is never stepped out. Its width is adapted during the warm-up instead. A path
reads the current state from a `Target` (see target.py), whose `free` holds the unconstrained
coordinates of the step's sites.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from sharedparts.inference.density import Term, Terms, difference, total
from sharedparts.inference.gibbs.moves.gaussian import NormalConditional
from sharedparts.inference.gibbs.moves.target import Target, newton_step
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State, label_of
from sharedparts.inference.symmetries import origin_path, rescaled
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.structure import Step

_FIRST_WIDTH, _MOST_TRIES = 4.0, 40
# The warm-up adapts the interval's width so that an update tries this many points on average. The
# interval then seldom truncates the slice, so successive draws are nearly uncorrelated.
_TARGET_TRIES = 4.5


class PathPoint(NamedTuple):
    """The new state of some sites, at one distance along a path.

    Attributes:
        values: New values of sites that the path moves directly.
        free: New unconstrained coordinates of sites that the path moves in those coordinates. For
            these sites only, the target's density includes the Jacobian of the constraint.
        log_jacobian: The log Jacobian of the path's own transformation.
    """

    values: Draw
    free: Draw
    log_jacobian: ArrayLike = 0.0


# A path maps a signed distance from the current state to the point at that distance.
Path = Callable[[Array], PathPoint]


class Width(NamedTuple):
    """The log width of the initial interval, and the number of warm-up sweeps that adapted it."""

    log_width: Array
    num_adapted: Array


class _Search(NamedTuple):
    """The progress of the search for a point in the slice.

    Attributes:
        num_visited: The number of points evaluated, of which the first is the starting point.
        is_inside: Whether the latest point is in the slice.
        low: The lower end of the interval, as a distance along the path.
        high: Its upper end.
        start_terms: The terms of the log density at the starting point.
        values: The values of the sites at the latest point.
    """

    num_visited: Any
    is_inside: Any
    low: Array
    high: Array
    start_terms: Terms
    values: Draw


def slice_step(step: Step) -> Move:
    """Make the slice sampling move for a step.

    The acceptance that it reports is whether a point in the slice was found in fewer than
    `_MOST_TRIES` tries.
    """
    name, make_path = {
        "slice": ("slice sampling", _straight),
        "marginal slice": ("slice sampling", _marginal),
        "non-centred slice": (f"slice sampling, with {step.sites[-1]} not centred", _non_centred),
        "rescaling": ("joint rescaling", _rescaling),
        "origin": ("shift of the origin, by slice sampling", _origin),
    }[step.kind]
    label = label_of(name := name + step.integrated_phrase, step.sites)

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
        target, (log_width, count) = Target(step, problem, state), state.tuning[label]
        values, tries = _sample(key, target, make_path(key, target), jnp.exp(log_width))
        log_width += (
            state.adapting * (_TARGET_TRIES - jnp.minimum(tries, 10)) / (2 * jnp.sqrt(count + 4))
        )
        tuning = state.tuning | {label: Width(log_width, count + state.adapting)}
        return state.with_values(values)._replace(tuning=tuning), tries < _MOST_TRIES

    def tuning(problem: Problem, state: State) -> Width:
        return Width(jnp.log(jnp.full((), _FIRST_WIDTH, float)), jnp.zeros(()))

    # A move's `mode` optimises its sites, for the starting point and the point estimate.
    mode = partial(newton_step, step) if step.kind == "slice" else None
    return Move(name, step.sites, update, tuning=tuning, mode=mode)


def _sample(key: PRNGKeyArray, target: Target, path: Path, width: Array) -> tuple[Draw, Array]:
    """Place an interval at random, and shrink it towards the start until a point is in the slice.

    Returns:
        The sites' new values, and the number of points that were tried. If no point was in the
        slice after `_MOST_TRIES` tries, the sites keep their values. The update is still
        reversible, because a move and its reverse take the same number of tries.
    """

    @jax.jit
    def visit(distance: Array) -> Any:
        values, free, log_jacobian = path(distance)
        terms = target.terms_at(values, free) | {"path": Term(jnp.asarray(log_jacobian, float), ())}
        return terms, target.values(values, free)

    # Streams 0 and 2 of the key are left for the path's own random numbers.
    uniforms = streams.uniform(key, (_MOST_TRIES + 3,), stream=1)
    level, low = jnp.log(uniforms[-1]), -width * uniforms[-2]

    # Iteration 0 evaluates the starting point, so that the density is compiled only once.
    def try_point(search: _Search) -> _Search:
        number, _, low, high, start_terms, _ = search
        distance = jnp.where(number == 0, 0, low + uniforms[number] * (high - low))
        terms, values = visit(distance)
        start_terms = jax.tree.map(partial(jnp.where, number == 0), terms, start_terms)
        is_inside = (number > 0) & (total(difference(terms, start_terms)) > level)
        low, high = jnp.where(distance < 0, distance, low), jnp.where(distance > 0, distance, high)
        return _Search(number + 1, is_inside, low, high, start_terms, values)

    def is_unfinished(search: _Search) -> Array:
        return ~search.is_inside & (search.num_visited <= _MOST_TRIES)

    blank = jax.tree.map(jnp.zeros_like, visit.eval_shape(low))
    last = jax.lax.while_loop(is_unfinished, try_point, _Search(0, False, low, low + width, *blank))
    current = target.state.draw
    values = {name: jnp.where(last.is_inside, x, current[name]) for name, x in last.values.items()}
    return values, last.num_visited - 1


def _direction(key: PRNGKeyArray, shape: tuple[int, ...]) -> ArrayLike:
    """Return a random unit vector. A scalar needs no sign, as the interval is symmetric."""
    if all(size == 1 for size in shape):
        return jnp.ones(shape)
    normals = streams.normal(key, shape, stream=2)
    return normals / jnp.sqrt(jnp.sum(normals**2))


def _straight(key: PRNGKeyArray, target: Target) -> Path:
    """Return the path that moves the step's first site along a line in its coordinates."""
    start = target.free[name := target.step.sites[0]]
    direction = _direction(key, start.shape)
    return lambda distance: PathPoint({}, {name: start + distance * direction})


def _marginal(key: PRNGKeyArray, target: Target) -> Path:
    """Return the path that moves a hyperparameter, with a normal site integrated out.

    One standard normal noise is drawn afresh for the whole path. At each point, the normal site is
    set to its conditional mean plus that noise, scaled by the root of its conditional covariance.
    The joint density times the Jacobian is then proportional to the hyperparameter's marginal
    density. At distance 0 the hyperparameter has its current value, and the normal site has been
    redrawn from its conditional.
    """
    straight = _straight(key, target)
    step, problem, state = target.step, target.problem, target.state
    (hyperparameter, name), (normal_step,) = step.sites, step.integrated
    noise = streams.normal(key, (state.draw[name].size // normal_step.block, 1, normal_step.block))

    def path(distance: Array) -> PathPoint:
        free = straight(distance).free
        there = state.with_values({hyperparameter: target.values({}, free)[hyperparameter]})
        mean, root = NormalConditional.of_site(normal_step, problem, there)
        value = (mean + jnp.sum(root * noise, axis=-1)).reshape(state.draw[name].shape)
        # The root is triangular, so its determinant is the product of its diagonal.
        diagonal = jnp.sum(root * jnp.eye(normal_step.block), axis=-1)
        return PathPoint({name: value}, free, jnp.log(diagonal))

    return path


def _non_centred(key: PRNGKeyArray, target: Target) -> Path:
    """Return the path that moves a hyperparameter, and keeps another site's standardised value."""
    straight, problem, draw = _straight(key, target), target.problem, target.state.draw
    nodes = problem.program.sites[name := target.step.sites[1]].location_scale
    loc, scale = problem.at(draw)(nodes)

    def path(distance: Array) -> PathPoint:
        free = straight(distance).free
        new_loc, new_scale = problem.at(draw, free)(nodes)
        ratio = jnp.broadcast_to(new_scale / scale, target.free[name].shape)
        moved = new_loc + ratio * (target.free[name] - loc)
        return PathPoint({}, free | {name: moved}, jnp.log(ratio))

    return path


def _rescaling(key: PRNGKeyArray, target: Target) -> Path:
    """Return the path that multiplies each site by its own power of a common factor.

    A site that holds a logarithm is marked by the power 0. The log of the factor is added to it,
    which does not change volumes.
    """
    powers = dict(zip(target.step.sites, target.step.powers, strict=True))
    # The Jacobian counts free coordinates, since a covariance matrix has fewer of them than
    # entries.
    growth = sum(power * target.free[name].size for name, power in powers.items())
    return lambda distance: PathPoint(
        rescaled(target.state.draw, powers, distance), {}, growth * distance
    )


def _origin(key: PRNGKeyArray, target: Target) -> Path:
    """Return the path that shifts the origin in a random direction, scaled to the data."""
    problem = target.problem
    moved = origin_path(problem, target.state.draw)
    direction = (
        _direction(key, (problem.num_banks, problem.corpus.num_axes)) * problem.corpus.spread
    )
    return lambda distance: PathPoint(moved(distance * direction), {})
