"""The sufficient statistics of an assignment of features to parts."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.inference.conjugate.families import Moments, dirichlet_log_evidence, powers, sum_by
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.numerics.plane import Symmetric, Vector, take


class Statistics(NamedTuple):
    """All that the parameters' conditionals need of z, so they never visit the features."""

    word_counts: Float[Array, "bank word part"]
    image_parts: Moments  # image × part: n_mj, and the moments of those features' positions


class Belief(NamedTuple):
    """A Gaussian over reference positions, (r̂, R) of eq. (9). A sampled r has zero covariance."""

    mean: Vector
    cov: Symmetric

    @classmethod
    def exactly(cls, point: Vector) -> "Belief":
        zero = jnp.zeros_like(point.x)
        return cls(point, Symmetric(zero, zero, zero))

    def moments(self) -> Moments:
        """The expected moments of r, as one point."""
        return Moments(jnp.ones_like(self.mean.x), self.mean, self.cov)

    def relative(self, image_parts: Moments) -> Moments:
        """The expected moments of x − r in each part."""
        mean, cov = take(self, (..., None))
        count = image_parts.count
        return Moments(count, image_parts.mean - mean, image_parts.scatter + cov * count)


def sampled_references(problem: Problem, draw: Draw) -> Belief:
    """The draw's r, or zero in an aligned model."""
    zero = jnp.zeros((problem.corpus.num_images, 2))
    return Belief.exactly(Vector.of(draw.get("reference", zero)))


def expected_places(problem: Problem, draw: Draw) -> Vector:
    """r + μ for each image and part. Sums taken about these points lose little to rounding."""
    means = jnp.zeros((problem.num_banks, problem.num_parts, 2))
    if "part_mean" in draw:
        means = problem.banked(draw["part_mean"])
    references = take(sampled_references(problem, draw).mean, (..., None))
    return references + take(Vector.of(means), problem.image_bank)


def feature_sums(
    problem: Problem,
    anchors: Vector,
    words: Int[Array, " feature"],
    positions: Float[Array, "feature 2"],
    images: Int[Array, " feature"],
    assignments: Int[Array, " feature"],
) -> tuple[Array, Array]:
    """Word counts, and summed powers for each image and part. They add up over sets of features.

    A feature whose word and image are out of range counts for nothing, so it can be padding.
    """
    banks = problem.image_bank[images] if problem.unshared else 0
    word_counts = jnp.zeros_like(problem.beta.base).at[banks, words, assignments].add(1)
    offsets = Vector.of(positions) - take(anchors, (images, assignments))
    sums = jnp.zeros((*anchors.x.shape, 6)).at[images, assignments].add(powers(offsets))
    return word_counts, sums


def recount(problem: Problem, assignments: Int[Array, " feature"], draw: Draw) -> Statistics:
    """The statistics from scratch. The draw only says roughly where the parts lie."""
    corpus, anchors = problem.corpus, expected_places(problem, draw)
    word_counts, sums = feature_sums(
        problem, anchors, corpus.words, corpus.positions, corpus.image_index, assignments
    )
    return Statistics(word_counts, Moments.of_sums(sums, anchors))


def weight_counts(problem: Problem, statistics: Statistics) -> Float[Array, "group part"]:
    """n_oj."""
    return sum_by(statistics.image_parts.count, problem.image_group, len(problem.alpha.base))


def part_moments(problem: Problem, image_parts: Moments, belief: Belief) -> Moments:
    """The moments of x − r over all images, for each bank and part."""
    return belief.relative(image_parts).pooled(problem.image_bank, problem.num_banks)


def reference_moments(problem: Problem, belief: Belief) -> Moments:
    """The moments of r in each category."""
    return belief.moments().pooled(problem.corpus.category_index, problem.corpus.num_categories)


def summarise(problem: Problem, statistics: Statistics, draw: Draw) -> dict[str, Array]:
    """log p(w, x, z, r), with the conjugate parameters integrated out, and the parts in use."""
    alpha, beta = problem.concentrations(draw)
    log_joint = dirichlet_log_evidence(alpha, weight_counts(problem, statistics), axis=1)
    log_joint += dirichlet_log_evidence(beta, statistics.word_counts, axis=1)
    belief = sampled_references(problem, draw)
    if problem.parts is not None:
        moments = part_moments(problem, statistics.image_parts, belief)
        log_joint += problem.parts.log_evidence(moments).sum()
    if problem.references is not None:
        log_joint += problem.references.log_evidence(reference_moments(problem, belief)).sum()
    for name, prior in problem.learned.items():
        log_joint += prior.log_prob(draw[name])
    return {"log_joint": log_joint, "occupied_parts": num_occupied(statistics)}


def num_occupied(statistics: Statistics) -> Int[Array, ""]:
    return jnp.sum(statistics.word_counts.sum(axis=1) > 0, dtype=jnp.int32)
