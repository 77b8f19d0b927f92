"""What the collapsed samplers need of the paper's model: EM's two steps, and the evidence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.inference.density import total
from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import NormalInverseWishart, dirichlet_log_evidence
from sharedparts.model.numerics.moments import Moments, sum_by
from sharedparts.model.numerics.plane import Symmetric, Vector, take
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.parameters import Parameters

MeanAndCov = tuple[Vector, Symmetric]
Gaussians = dict[str, MeanAndCov]  # (μ, Λ) as "part", and (ζ, Φ) as "reference".


class ReferencePosterior(NamedTuple):
    """A Gaussian over reference positions, (r̂, R) of eq. (9). A sampled r has zero covariance."""

    mean: Vector
    cov: Symmetric

    @classmethod
    def exactly(cls, point: Vector) -> "ReferencePosterior":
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

    def draw(self, key: PRNGKeyArray) -> Float[Array, "*batch 2"]:
        noise = Vector(*streams.normal(key, (2, *self.mean.x.shape)))
        return (self.mean + self.cov.root_times(noise)).array()


def sampled_references(problem: Problem, draw: Draw) -> ReferencePosterior:
    """The draw's r, or zero in an aligned model."""
    r = problem.parameters(draw).reference
    return ReferencePosterior.exactly(
        Vector.of(jnp.zeros((problem.corpus.num_images, 2)) if r is None else r)
    )


def weight_counts(problem: Problem, statistics: Statistics) -> Float[Array, "group part"]:
    """n_oj."""
    return sum_by(statistics.counts, problem.image_group, len(problem.priors.alpha))


def part_moments(problem: Problem, image_parts: Moments, belief: ReferencePosterior) -> Moments:
    """The moments of x − r over all images, for each bank and part."""
    return belief.relative(image_parts).pooled(problem.image_bank, problem.num_banks)


def reference_moments(problem: Problem, belief: ReferencePosterior) -> Moments:
    """The moments of r in each category."""
    return belief.moments().pooled(problem.corpus.category_index, problem.corpus.num_categories)


def gaussian_data(
    problem: Problem, image_parts: Moments, belief: ReferencePosterior
) -> dict[str, tuple[NormalInverseWishart, Moments]]:
    """The prior and the data of (μ, Λ) and of (ζ, Φ), for those that the model has."""
    found, priors = {}, problem.priors
    if priors.parts is not None:
        found["part"] = priors.parts, part_moments(problem, image_parts, belief)
    if priors.references is not None:
        found["reference"] = priors.references, reference_moments(problem, belief)
    return found


def m_step(problem: Problem, image_parts: Moments, belief: ReferencePosterior) -> Gaussians:
    """Eqs. (10) and (11), with the terms of the means' priors added."""
    data = gaussian_data(problem, image_parts, belief)
    return {owner: prior.given(seen).point_estimate() for owner, (prior, seen) in data.items()}


def reference_conditional(
    image_parts: Moments, parts: MeanAndCov, prior: MeanAndCov
) -> ReferencePosterior:
    """Eq. (9), for one image or many: the last axis of `image_parts` and `parts` is the part."""
    (part_mean, part_cov), (prior_mean, prior_cov) = parts, prior
    weights = part_cov.inverse() * image_parts.count
    gaps = image_parts.mean - part_mean - take(prior_mean, (..., None))
    precision, pull = jax.tree.map(lambda leaf: leaf.sum(-1), (weights, weights @ gaps))
    cov = (prior_cov.inverse() + precision).inverse()
    return ReferencePosterior(prior_mean + cov @ pull, cov)


def e_step(problem: Problem, image_parts: Moments, gaussians: Gaussians) -> ReferencePosterior:
    """Eq. (9) for every image."""
    parts = take(gaussians["part"], problem.image_bank)
    prior = take(gaussians["reference"], problem.corpus.category_index)
    return reference_conditional(image_parts, parts, prior)


def gaussians_of(parameters: Parameters) -> Gaussians:
    pairs = {
        "part": (parameters.part_mean, parameters.part_cov),
        "reference": (parameters.reference_mean, parameters.reference_cov),
    }
    return {
        owner: (Vector.of(mean), Symmetric.of(cov))
        for owner, (mean, cov) in pairs.items()
        if mean is not None
    }


def collapsed_log_joint(problem: Problem, statistics: Statistics, draw: Draw) -> Float[Array, ""]:
    """log p(w, x, z, r), with the conjugate parameters integrated out unless they are held."""
    priors, parameters = problem.priors, problem.parameters(draw)
    alpha, beta = priors.concentrations(parameters)
    log_joint = jnp.zeros(())
    for role, concentration, counts, probs in [
        ("part_weights", alpha, weight_counts(problem, statistics), parameters.part_weights),
        ("word_probs", beta, statistics.word_counts, parameters.word_probs.mT),
    ]:
        if problem.structure.samples(role):
            log_joint += dirichlet_log_evidence(concentration, counts, axis=1)
        else:
            log_joint += jnp.sum(counts * safe_log(probs))
    data = gaussian_data(problem, statistics.image_parts, sampled_references(problem, draw))
    for owner, (prior, seen) in data.items():
        log_joint += prior.log_evidence(seen).sum()
        if not prior.collapses:
            log_joint += jnp.sum(
                jnp.array(prior.given(seen).log_densities(*gaussians_of(parameters)[owner]))
            )
    learned = [
        problem.structure.roles[x] for x in ("alpha", "beta") if x in problem.structure.roles
    ]
    return log_joint + total(problem.prior_terms(draw, learned))
