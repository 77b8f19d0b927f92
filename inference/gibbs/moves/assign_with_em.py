"""The moves of the paper's Gibbs/EM sampler (Sudderth et al., 2005, section 3.2).

This sampler is approximate: it does not leave the posterior invariant, because it plugs in point
estimates where an exact sampler would integrate or draw. Its moves have no Metropolis test, so they
report an acceptance of 1.

Each feature's part is drawn in turn by collapsed_pass.py, while incremental EM keeps the Gaussian
parameters at their posterior mode. The E-step computes a Gaussian posterior Normal(r̂, R) of an
image's reference position r. The M-step estimates the parts' means μ and covariances Λ, and the
mean and covariance of r in each category.

The pass gets its position densities from a `Tracker`, of which this file has two. For each image it
calls `open`, then `remove`, `weights` and `add` for each feature, and finally `close`. With many
parts, a feature weighs only a *shortlist* of them: its category's heaviest parts, and one `block`
of the rest (see shortlists.py).

Incremental EM repeats the E-step for the current image only, and uses cached moments for all other
images. With M images and P parts, an iteration then costs O(P) instead of O(MP).

A *bank* is one set of parts. The shared model has one, and the unshared model one per category.
"""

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
from sharedparts.inference.gibbs.moves.shortlists import Shortlists, categories_of, listed
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.moments import Moments
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.trees import take


def assign_with_em(per_feature: bool) -> Move:
    """Make the assignment move, with one EM iteration per feature or else one per image."""
    schedule = PerFeatureEM if per_feature else PerImageEM
    return Move("assign in turn, with EM", ("assignments",), partial(_update, schedule))


def _update(
    schedule: "type[PerImageEM]", key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    uniforms = streams.uniform(key, state.assignments.shape)
    if problem.priors.parts is None:  # A model without positions needs no EM.
        return collapsed_pass(uniforms, problem, state, Tracker(), None)[0], 1.0
    assert state.reference_posterior is not None
    # EM after every feature changes all the densities, so shortlists would save it little.
    shortlists = Shortlists.of(problem, state.draw) if schedule is PerImageEM else None
    categories = categories_of(problem.corpus.category_index, problem.corpus.image_index)
    blocks = None if shortlists is None else shortlists.blocks(key, categories, state.assignments)
    image_parts = state.statistics.image_parts
    tracker = schedule(problem, image_parts, problem.image_bank, shortlists)
    cache = Cache.build(problem, image_parts, state.reference_posterior)
    state, cache = collapsed_pass(uniforms, problem, state, tracker, cache, shortlists, blocks)
    return state._replace(reference_posterior=cache.r_posterior), 1.0


def em_iteration(reference: str) -> Move:
    """Make the move that runs one full EM iteration, and draws r from the E-step's Gaussian.

    The iteration covers all images, and costs O(MP). `reference` is the name of the site of r.
    """

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        assert state.reference_posterior is not None
        image_parts = state.statistics.image_parts
        r_posterior = e_step(
            problem, image_parts, m_step(problem, image_parts, state.reference_posterior)
        )
        after = state.with_values({reference: r_posterior.draw(key)})
        return after._replace(reference_posterior=r_posterior), 1.0

    return Move("EM iteration and normal draw", (reference,), update)


class Cache(NamedTuple):
    """The results of the E-step for the whole corpus, which incremental EM keeps up to date.

    Attributes:
        r_posterior: The posterior of each image's reference position r.
        parts: The expected moments of x − r per bank and part, pooled over the images.
        categories: The expected moments of r per category.
    """

    r_posterior: ReferencePosterior
    parts: Moments
    categories: Moments

    @classmethod
    def build(
        cls, problem: Problem, image_parts: Moments, r_posterior: ReferencePosterior
    ) -> "Cache":
        parts = part_moments(problem, image_parts, r_posterior)
        return cls(r_posterior, parts, reference_moments(problem, r_posterior))


class _Others(NamedTuple):
    """The contribution of all images except the current one.

    Attributes:
        parts: Their expected moments of x − r in each part.
        category: Their expected moments of r in the current image's category.
        part_posterior: The posterior of the parts' means and covariances, given `parts`.
        category_posterior: The posterior of the mean and covariance of r, given `category`. It is
            None if r is not sampled.
    """

    parts: Moments
    category: Moments
    part_posterior: NormalInverseWishart
    category_posterior: NormalInverseWishart | None


class _Local(NamedTuple):
    """The state of EM while the features of one image are being reassigned.

    Attributes:
        others: The contribution of the other images.
        image_parts: The moments of this image's positions in each part.
        r_posterior: The posterior of this image's reference position.
        densities: Each part's position distribution in this image.
        ranked: With shortlists, the same distributions sorted by the category's part weights, so
            that a shortlist can be sliced from them.
    """

    others: _Others
    image_parts: Moments
    r_posterior: ReferencePosterior
    densities: Gaussian
    ranked: Gaussian | None = None


@dataclass(frozen=True)
class PerImageEM(Tracker):
    """Runs one incremental EM iteration after each image, with the other images fixed.

    The densities stay fixed while an image's features are reassigned, so they still include the
    feature that is being moved.
    """

    problem: Problem
    # The moments from before the sweep. An image's entry is still current when its turn comes.
    image_parts: Moments
    image_bank: Array
    shortlists: Shortlists | None = None

    def open(self, shared: Cache, image: Array) -> _Local:
        """Subtract the image's moments from the cache, and compute its position densities."""
        bank, category = read((self.image_bank, self.problem.corpus.category_index), image)
        image_parts, r_posterior = read((self.image_parts, shared.r_posterior), image)
        of_offsets = r_posterior.relative(image_parts)  # The expected moments of x − r.
        parts = read(shared.parts, bank).minus(of_offsets)
        references = read(shared.categories, category).minus(r_posterior.moments())
        priors, category_posterior = self.problem.priors, None
        assert priors.parts is not None
        if priors.references is not None and self.problem.structure.samples("reference"):
            category_posterior = read(priors.references, category).given(references)
        others = _Others(
            parts, references, read(priors.parts, bank).given(parts), category_posterior
        )
        densities = _densities(
            others.part_posterior.given(of_offsets).point_estimate(), r_posterior
        )
        lists = self.shortlists
        ranked = None if lists is None else take(densities, read(lists.order, category))
        return _Local(others, image_parts, r_posterior, densities, ranked)

    def weights(self, local: _Local, point: Vector, current: Array, block: Array | None) -> Array:
        on_list = None if block is None else listed(local.ranked, block)
        return density_weights(local.densities, point, current, on_list)

    def close(self, shared: Cache, local: _Local, image: Array, image_parts: Moments) -> Cache:
        """Run one EM iteration with the image's new moments, and add them back to the cache."""
        bank, category = read((self.image_bank, self.problem.corpus.category_index), image)
        r_posterior, others = _iterate(local, image_parts).r_posterior, local.others
        return Cache(
            write(shared.r_posterior, image, r_posterior),
            write(shared.parts, bank, others.parts.plus(r_posterior.relative(image_parts))),
            write(shared.categories, category, others.category.plus(r_posterior.moments())),
        )


class PerFeatureEM(PerImageEM):
    """Runs one EM iteration per feature, with that feature removed, as the paper does.

    It also inherits the iteration after each image.
    """

    def remove(self, local: _Local, point: Vector, part: Array) -> _Local:
        return _iterate(local, local.image_parts.minus(_only_in(part, point, local)))

    def add(self, local: _Local, point: Vector, part: Array) -> _Local:
        return local._replace(image_parts=local.image_parts.plus(_only_in(part, point, local)))


def _only_in(part: Array, point: Vector, local: _Local) -> Moments:
    """Return moments per part that hold one point in `part`, and nothing in the others."""
    return Moments.of_point(point, jnp.arange(len(local.image_parts.count)) == part)


def _iterate(local: _Local, image_parts: Moments) -> _Local:
    """Run an M-step, and then the E-step for the current image alone.

    The result has no `ranked` densities, because no shortlist is weighed after an iteration.
    """
    others, r_posterior = local.others, local.r_posterior
    parts = others.part_posterior.given(r_posterior.relative(image_parts)).point_estimate()
    if others.category_posterior is not None:
        mean_and_cov_of_r = others.category_posterior.given(r_posterior.moments()).point_estimate()
        r_posterior = reference_conditional(image_parts, parts, mean_and_cov_of_r)
    return _Local(others, image_parts, r_posterior, _densities(parts, r_posterior))


def _densities(parts: MeanAndCov, r_posterior: ReferencePosterior) -> Gaussian:
    """Return each part's predictive distribution of a position, Normal(r̂ + μ, R + Λ).

    This is eq. (12) of the paper. It is the part's Gaussian, with r integrated over its posterior.
    """
    mean, cov = parts
    return Gaussian.of(mean + r_posterior.mean, cov + r_posterior.cov)
