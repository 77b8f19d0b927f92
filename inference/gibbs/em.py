"""EM for the Gaussian parameters, with the reference positions as missing data (sec. 3.2)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from sharedparts.inference.conjugate.conditionals import (
    MeanAndCov,
    all_reference_conditionals,
    gaussian_posteriors,
    reference_conditional,
)
from sharedparts.inference.conjugate.families import Moments, NormalInverseWishart
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import Belief, part_moments, reference_moments
from sharedparts.inference.gibbs.collapsed_sweep import Tracker, density_weights
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.plane import Gaussian, Vector


def m_step(problem: Problem, image_parts: Moments, belief: Belief) -> dict[str, MeanAndCov]:
    """Eqs. (10) and (11), with the terms of the means' priors added."""
    posteriors = gaussian_posteriors(problem, image_parts, belief)
    return {owner: posterior.point_estimate() for owner, posterior in posteriors.items()}


def direct_iteration(problem: Problem, image_parts: Moments, belief: Belief) -> Belief:
    """An M-step and then an E-step for all images, in O(MP)."""
    if problem.references is None:
        return belief
    return all_reference_conditionals(problem, image_parts, m_step(problem, image_parts, belief))


class Cache(NamedTuple):
    """Every image's belief, and the expected moments that the M-step needs, summed over images."""

    belief: Belief
    parts: Moments  # bank × part
    categories: Moments

    @classmethod
    def build(cls, problem: Problem, image_parts: Moments, belief: Belief) -> "Cache":
        parts = part_moments(problem, image_parts, belief)
        return cls(belief, parts, reference_moments(problem, belief))


class _Others(NamedTuple):
    """All that is not one image: the other images' moments, and the posteriors given those."""

    parts: Moments
    category: Moments
    part_posterior: NormalInverseWishart
    category_posterior: NormalInverseWishart | None


class _Local(NamedTuple):
    others: _Others
    image_parts: Moments
    belief: Belief
    densities: Gaussian


@dataclass(frozen=True)
class PerImageEM(Tracker):
    """Incremental EM: one O(P) iteration after each image, with the other images' beliefs fixed."""

    problem: Problem
    image_parts: Moments  # Before the sweep, which visits each image once.
    image_bank: Array

    def open(self, shared: Cache, image: Array) -> _Local:
        bank, category = read((self.image_bank, self.problem.corpus.category_index), image)
        image_parts, belief = read((self.image_parts, shared.belief), image)
        parts = read(shared.parts, bank).minus(belief.relative(image_parts))
        references = read(shared.categories, category).minus(belief.moments())
        prior = read(self.problem.references, category)
        others = _Others(
            parts,
            references,
            read(self.problem.parts, bank).given(parts),
            None if prior is None else prior.given(references),
        )
        estimate = others.part_posterior.given(belief.relative(image_parts)).point_estimate()
        return _Local(others, image_parts, belief, _densities(estimate, belief))

    def weights(self, local: _Local, point: Vector, current: Array) -> Array:
        return density_weights(local.densities, point, current)

    def close(self, shared: Cache, local: _Local, image: Array, image_parts: Moments) -> Cache:
        bank, category = read((self.image_bank, self.problem.corpus.category_index), image)
        belief = _iterate(local, image_parts).belief
        return Cache(
            write(shared.belief, image, belief),
            write(shared.parts, bank, local.others.parts.plus(belief.relative(image_parts))),
            write(shared.categories, category, local.others.category.plus(belief.moments())),
        )


class PerFeatureEM(PerImageEM):
    """The paper's schedule: an iteration for each feature, with that feature taken out."""

    def remove(self, local: _Local, point: Vector, part: Array) -> _Local:
        return _iterate(local, local.image_parts.minus(_only_in(part, point, local)))

    def add(self, local: _Local, point: Vector, part: Array) -> _Local:
        return local._replace(image_parts=local.image_parts.plus(_only_in(part, point, local)))


def _only_in(part: Array, point: Vector, local: _Local) -> Moments:
    return Moments.of_point(point, jnp.arange(len(local.image_parts.count)) == part)


def _iterate(local: _Local, image_parts: Moments) -> _Local:
    """An M-step, and then the E-step for this image alone."""
    others, belief = local.others, local.belief
    parts = others.part_posterior.given(belief.relative(image_parts)).point_estimate()
    if others.category_posterior is not None:
        prior = others.category_posterior.given(belief.moments()).point_estimate()
        belief = reference_conditional(image_parts, parts, prior)
    return _Local(others, image_parts, belief, _densities(parts, belief))


def _densities(parts: MeanAndCov, belief: Belief) -> Gaussian:
    """Eq. (12)."""
    mean, cov = parts
    return Gaussian.of(mean + belief.mean, cov + belief.cov)
