"""The exact collapsed sampler: Student-t predictives, and r as a sampled variable."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sharedparts.inference.adapter import GibbsKernel
from sharedparts.inference.conjugate.conditionals import exact_update
from sharedparts.inference.conjugate.families import Moments, NormalInverseWishart, StudentT
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import (
    part_moments,
    recount,
    sampled_references,
    summarise,
)
from sharedparts.inference.gibbs.collapsed_sweep import Tracker, density_weights, sweep
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.plane import Symmetric, Vector


class CollapsedGibbs(GibbsKernel):
    """Exact Gibbs sampling of each z with θ, φ, μ and Λ integrated out."""

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        return step(problem, state)


def step(problem: Problem, state: GibbsState) -> GibbsState:
    """Sweep over x − r. Then draw the parameters, r and the origin."""
    key, sweep_key, draw_key = streams.split(state.rng_key, 3)
    statistics = recount(problem, state.assignments, state.draw)
    tracker, moments = Tracker(), None
    if problem.parts is not None:
        belief = sampled_references(problem, state.draw)
        tracker = StudentTracker(problem.parts, problem.image_bank, belief.mean)
        moments = part_moments(problem, statistics.image_parts, belief)
    uniforms = streams.uniform(sweep_key, state.assignments.shape)
    assignments, statistics, _ = sweep(
        uniforms, problem, state.draw, state.assignments, statistics, tracker, moments
    )
    draw = exact_update(draw_key, problem, statistics, state.draw)
    return GibbsState(draw, assignments, None, **summarise(problem, statistics, draw), rng_key=key)


class _Local(NamedTuple):
    """Packed into tables, so that a change to one part is one update of each."""

    moments: Float[Array, "part 6"]
    predictives: Float[Array, "7 part"]
    prior: NormalInverseWishart
    reference: Vector


@dataclass(frozen=True)
class StudentTracker(Tracker):
    """Keeps the moments of x − r in each part, and refreshes only the two that a move changes."""

    priors: NormalInverseWishart
    image_bank: Array
    references: Vector

    def open(self, shared: Moments, image: Array) -> _Local:
        moments, prior = read((shared, self.priors), read(self.image_bank, image))
        predictives = _packed(prior.given(moments).predictive(), axis=0)
        return _Local(_packed(moments, axis=1), predictives, prior, read(self.references, image))

    def remove(self, local: _Local, point: Vector, part: Array) -> _Local:
        moments = _moments(read(local.moments, part))
        return _refresh(local, part, moments.minus(Moments.of_point(point - local.reference, 1)))

    def weights(self, local: _Local, point: Vector, current: Array) -> Array:
        x, y, xx, xy, yy, log_peak, power = local.predictives
        predictives = StudentT(Vector(x, y), Symmetric(xx, xy, yy), log_peak, power)
        return density_weights(predictives, point - local.reference, current)

    def add(self, local: _Local, point: Vector, part: Array) -> _Local:
        moments = _moments(read(local.moments, part))
        return _refresh(local, part, moments.plus(Moments.of_point(point - local.reference, 1)))

    def close(self, shared: Moments, local: _Local, image: Array, image_parts: Moments) -> Moments:
        return write(shared, read(self.image_bank, image), _moments(local.moments))


def _refresh(local: _Local, part: Array, moments: Moments) -> _Local:
    table = write(local.moments, part, _packed(moments, axis=0))
    predictive = read(local.prior, part).given(_moments(read(table, part))).predictive()
    predictives = jax.lax.dynamic_update_index_in_dim(
        local.predictives, _packed(predictive, axis=0), part, 1, allow_negative_indices=False
    )
    return local._replace(moments=table, predictives=predictives)


def _packed(tree: Any, axis: int) -> Array:
    return jnp.stack(jax.tree.leaves(tree), axis=axis)


def _moments(table: Float[Array, "*batch 6"]) -> Moments:
    count, x, y, xx, xy, yy = jnp.unstack(table, axis=-1)
    return Moments(count, Vector(x, y), Symmetric(xx, xy, yy))
