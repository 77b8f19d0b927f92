"""Draw each feature's part in turn, with θ, φ, μ and Λ integrated out: Student-t predictives."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.inference.conditionals import gaussians_of, part_moments, sampled_references
from sharedparts.inference.gibbs.moves.collapsed_pass import (
    Tracker,
    collapsed_pass,
    density_weights,
)
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import NormalInverseWishart, StudentT
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.moments import Moments
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector, take


def _update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    tracker, moments, priors = Tracker(), None, problem.priors.parts
    belief = sampled_references(problem, state.draw)
    if priors is not None and priors.collapses:
        tracker = StudentTracker(priors, problem.image_bank, belief.mean)
        moments = part_moments(problem, state.statistics.image_parts, belief)
    elif priors is not None:
        mean, cov = take(gaussians_of(problem.parameters(state.draw))["part"], problem.image_bank)
        tracker = _FixedPlaces(Gaussian.of(mean + take(belief.mean, (..., None)), cov))
    uniforms = streams.uniform(key, state.assignments.shape)
    return collapsed_pass(uniforms, problem, state, tracker, moments)[0], 1.0


assign_collapsed = Move("assign in turn, collapsed", ("assignments",), _update)


@dataclass(frozen=True)
class _FixedPlaces(Tracker):
    """If μ or Λ is held, neither is integrated out, and the draw's Gaussians serve."""

    densities: Gaussian  # image × part

    def open(self, shared: None, image: Array) -> Gaussian:
        return read(self.densities, image)

    def weights(self, local: Gaussian, point: Vector, current: Array, block: Array | None) -> Array:
        return density_weights(local, point, current)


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

    def weights(self, local: _Local, point: Vector, current: Array, block: Array | None) -> Array:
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
    predictive = read(local.prior, part).given(moments).predictive()
    predictives = jax.lax.dynamic_update_index_in_dim(
        local.predictives, _packed(predictive, axis=0), part, 1, allow_negative_indices=False
    )
    return local._replace(moments=table, predictives=predictives)


def _packed(tree: Moments | StudentT, axis: int) -> Array:
    return jnp.stack(jax.tree.leaves(tree), axis=axis)


def _moments(table: Float[Array, "*batch 6"]) -> Moments:
    count, x, y, xx, xy, yy = jnp.unstack(table, axis=-1)
    return Moments(count, Vector(x, y), Symmetric(xx, xy, yy))
