"""Draw each feature's part in turn, while incremental EM tracks the Gaussians' mode (sec. 3.2)."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.conditionals import (
    MeanAndCov,
    ReferencePosterior,
    e_step,
    m_step,
    part_moments,
    reference_conditional,
    reference_moments,
)
from sharedparts.inference.gibbs.moves.collapsed_pass import (
    Tracker,
    collapsed_pass,
    density_weights,
)
from sharedparts.inference.gibbs.moves.shortlists import Shortlists, listed
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.moments import Moments
from sharedparts.model.numerics.plane import Gaussian, Vector, take


def assign_with_em(per_feature: bool) -> Move:
    """An EM iteration follows each feature, or each image."""
    schedule = PerFeatureEM if per_feature else PerImageEM
    return Move("assign in turn, with EM", ("assignments",), partial(_update, schedule))


def _update(
    schedule: "type[PerImageEM]", key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    uniforms = streams.uniform(key, state.assignments.shape)
    if problem.priors.parts is None:
        return collapsed_pass(uniforms, problem, state, Tracker(), None)[0], 1.0
    assert state.belief is not None
    shortlists = Shortlists.of(problem, state.draw) if schedule is PerImageEM else None
    levels = None if shortlists is None else streams.uniform(key, uniforms.shape, stream=1)
    image_parts = state.statistics.image_parts
    tracker = schedule(problem, image_parts, problem.image_bank, shortlists)
    cache = Cache.build(problem, image_parts, state.belief)
    state, cache = collapsed_pass(uniforms, problem, state, tracker, cache, shortlists, levels)
    return state._replace(belief=cache.belief), 1.0


def em_iteration(reference: str) -> Move:
    """One direct EM iteration for all images, in O(MP), and a draw of r from the new belief."""

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        assert state.belief is not None
        image_parts = state.statistics.image_parts
        belief = e_step(problem, image_parts, m_step(problem, image_parts, state.belief))
        return state.with_values({reference: belief.draw(key)})._replace(belief=belief), 1.0

    return Move("EM iteration and normal draw", (reference,), update)


class Cache(NamedTuple):
    """Every image's belief, and the expected moments that the M-step needs, summed over images."""

    belief: ReferencePosterior
    parts: Moments  # bank × part
    categories: Moments

    @classmethod
    def build(cls, problem: Problem, image_parts: Moments, belief: ReferencePosterior) -> "Cache":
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
    belief: ReferencePosterior
    densities: Gaussian
    ranked: Gaussian | None = None  # The densities in the order of the category's shortlists.


@dataclass(frozen=True)
class PerImageEM(Tracker):
    """Incremental EM: one O(P) iteration after each image, with the other images' beliefs fixed."""

    problem: Problem
    image_parts: Moments  # Before the sweep, which visits each image once.
    image_bank: Array
    shortlists: Shortlists | None = None

    def open(self, shared: Cache, image: Array) -> _Local:
        bank, category = read((self.image_bank, self.problem.corpus.category_index), image)
        image_parts, belief = read((self.image_parts, shared.belief), image)
        parts = read(shared.parts, bank).minus(belief.relative(image_parts))
        references = read(shared.categories, category).minus(belief.moments())
        _, _, of_parts, of_categories = self.problem.priors
        assert of_parts is not None
        prior = (
            read(of_categories, category) if self.problem.structure.samples("reference") else None
        )
        others = _Others(
            parts,
            references,
            read(of_parts, bank).given(parts),
            None if prior is None else prior.given(references),
        )
        estimate = others.part_posterior.given(belief.relative(image_parts)).point_estimate()
        densities = _densities(estimate, belief)
        ranked = self.shortlists and take(densities, read(self.shortlists.order, category))
        return _Local(others, image_parts, belief, densities, ranked)

    def weights(self, local: _Local, point: Vector, current: Array, block: Array | None) -> Array:
        on_list = None if block is None else listed(local.ranked, block)
        return density_weights(local.densities, point, current, on_list)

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


def _densities(parts: MeanAndCov, belief: ReferencePosterior) -> Gaussian:
    """Eq. (12)."""
    mean, cov = parts
    return Gaussian.of(mean + belief.mean, cov + belief.cov)
