"""The assignment move of `CollapsedGibbs`, which draws each feature's part in turn.

The part weights θ, word probabilities φ, and part means μ and covariances Λ are all integrated out.
Given the other features of a part, a feature's position x relative to its image's reference
position r then has a Student-t predictive distribution. This module keeps those distributions up to
date, while collapsed_pass.py runs the loop and keeps the counts.

A *bank* is one set of parts. The shared model has one, and the unshared model one per category.
"""

from dataclasses import dataclass
from functools import partial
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
from sharedparts.model.numerics.loops import increment, read, write
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.trees import take


def _update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    tracker, moments, priors = Tracker(), None, problem.priors.parts
    reference_posterior = sampled_references(problem, state.draw)
    if priors is not None and priors.collapses:
        tracker = StudentTracker(priors, problem.image_bank, reference_posterior.mean)
        moments = part_moments(problem, state.statistics.image_parts, reference_posterior)
    elif priors is not None:
        mean, cov = take(gaussians_of(problem.parameters(state.draw))["part"], problem.image_bank)
        tracker = _FixedGaussians(
            Gaussian.of(mean + take(reference_posterior.mean, (..., None)), cov)
        )
    uniforms = streams.uniform(key, state.assignments.shape)
    return collapsed_pass(uniforms, problem, state, tracker, moments)[0], 1.0


assign_collapsed = Move("assign in turn, collapsed", ("assignments",), _update)


@dataclass(frozen=True)
class _FixedGaussians(Tracker):
    """Uses the draw's Gaussians as the position distributions, if μ or Λ is held fixed.

    Neither parameter is integrated out in that case.
    """

    densities: Gaussian  # image × part

    def open(self, shared: None, image: Array) -> Gaussian:
        return read(self.densities, image)

    def weights(self, local: Gaussian, point: Vector, current: Array, block: Array | None) -> Array:
        return density_weights(local, point, current)


class _Local(NamedTuple):
    """The parts' statistics while the features of one image are being reassigned.

    Attributes:
        sums: The summed `powers` of x − r in each part, measured from the part's centre.
        centres: Each part's mean before this image. Sums about it lose little to rounding.
        predictives: Each part's predictive distribution of a new x − r.
        prior: The prior of the parts that this image uses.
        reference: This image's reference position r.
    """

    sums: Float[Array, "part 6"]
    centres: Vector
    predictives: StudentT
    prior: NormalInverseWishart
    reference: Vector


@dataclass(frozen=True)
class StudentTracker(Tracker):
    """Maintains each part's moments of x − r, and its Student-t predictive distribution.

    Reassigning a feature updates only the part that it leaves and the part that it joins. The
    shared cache holds the moments per bank and part.
    """

    priors: NormalInverseWishart
    image_bank: Array
    references: Vector

    def open(self, shared: Moments, image: Array) -> _Local:
        moments, prior = read((shared, self.priors), read(self.image_bank, image))
        count, zero, posterior = moments.count, jnp.zeros_like(moments.count), prior.given(moments)
        sums = jnp.stack([count, zero, zero, *jax.tree.leaves(moments.scatter)], axis=1)
        centres = jax.tree.map(partial(jnp.where, count > 0), moments.mean, posterior.centre)
        return _Local(sums, centres, posterior.predictive(), prior, read(self.references, image))

    def remove(self, local: _Local, point: Vector, part: Array) -> _Local:
        return _changed(local, point, part, -1)

    def weights(self, local: _Local, point: Vector, current: Array, block: Array | None) -> Array:
        return density_weights(local.predictives, point - local.reference, current)

    def add(self, local: _Local, point: Vector, part: Array) -> _Local:
        return _changed(local, point, part, 1)

    def close(self, shared: Moments, local: _Local, image: Array, image_parts: Moments) -> Moments:
        return write(shared, read(self.image_bank, image), _moments(local.sums, local.centres))


def _changed(local: _Local, point: Vector, part: Array, sign: int) -> _Local:
    """Add a point to a part (`sign` 1) or remove it (−1), and update that part's predictive."""
    centre = read(local.centres, part)
    sums = increment(local.sums, part, sign * powers(point - local.reference - centre))
    predictive = read(local.prior, part).given(_moments(read(sums, part), centre)).predictive()
    return local._replace(sums=sums, predictives=write(local.predictives, part, predictive))


def _moments(sums: Float[Array, "*batch 6"], centres: Vector) -> Moments:
    """Convert sums to moments, discarding the rounding error that is left in an emptied part."""
    return Moments.of_sums(jnp.where(sums[..., :1] > 0, sums, 0), centres)
