"""Closed-form results for the paper's conjugate model, which the collapsed samplers use.

This module holds the E-step and M-step of the Gibbs/EM sampler, and the log joint density with the
conjugate parameters integrated out. In the model, image m has a category o and a reference position
r_m ~ Normal(ζ_o, Φ_o). Each of its features has a part z = j, a word w, and a position x ~
Normal(r_m + μ_j, Λ_j). EM treats the reference positions as the missing data. Equation numbers
refer to Sudderth et al. (2005), and docs/model.md gives the model in full.

A *bank* is one set of parts: the shared model has one, and the unshared model has one per category.
A *group* is the set of images that share a vector of part weights: a category, or a single image in
LDA.

Two arguments recur. `image_parts` holds the count, mean and scatter of the positions, per image and
part. `reference_posterior` is the Gaussian posterior of each image's reference position.
"""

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
from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters

MeanAndCov = tuple[Vector, Symmetric]
# The key "part" holds (μ, Λ), and the key "reference" holds (ζ, Φ).
Gaussians = dict[str, MeanAndCov]


class ReferencePosterior(NamedTuple):
    """A Gaussian distribution of each reference position r, as the E-step computes it.

    The exact samplers use the same type for a sampled r, with a covariance of zero.

    Attributes:
        mean: The posterior mean, r̂ in eq. (9).
        cov: The posterior covariance, R in eq. (9).
    """

    mean: Vector
    cov: Symmetric

    @classmethod
    def exactly(cls, point: Vector) -> "ReferencePosterior":
        """Return a point mass at `point`."""
        zero = jnp.zeros_like(point.x)
        return cls(point, Symmetric(zero, zero, zero))

    def moments(self) -> Moments:
        """Return the expected moments of r, counting each image as one observation."""
        return Moments(jnp.ones_like(self.mean.x), self.mean, self.cov)

    def relative(self, image_parts: Moments) -> Moments:
        """Convert the moments of x in each part to the expected moments of x − r."""
        mean, cov = take(self, (..., None))
        count = image_parts.count
        return Moments(count, image_parts.mean - mean, image_parts.scatter + cov * count)

    def draw(self, key: PRNGKeyArray) -> Float[Array, "*batch 2"]:
        """Draw each reference position from its Gaussian."""
        noise = Vector(*streams.normal(key, (2, *self.mean.x.shape)))
        return (self.mean + self.cov.root_times(noise)).array()


def sampled_references(problem: Problem, draw: Draw) -> ReferencePosterior:
    """Return point masses at the draw's reference positions, or at zero if the model has none."""
    r = problem.parameters(draw).reference
    return ReferencePosterior.exactly(
        Vector.of(jnp.zeros((problem.corpus.num_images, 2)) if r is None else r)
    )


def weight_counts(problem: Problem, statistics: Statistics) -> Float[Array, "group part"]:
    """Return n_oj, the number of features that group o has in part j."""
    return sum_by(statistics.counts, problem.image_group, len(problem.priors.alpha))


def part_moments(
    problem: Problem, image_parts: Moments, reference_posterior: ReferencePosterior
) -> Moments:
    """Return the expected moments of x − r per bank and part, pooled over the images."""
    return reference_posterior.relative(image_parts).pooled(problem.image_bank, problem.num_banks)


def reference_moments(problem: Problem, reference_posterior: ReferencePosterior) -> Moments:
    """Return the expected moments of r per category."""
    return reference_posterior.moments().pooled(
        problem.corpus.category_index, problem.corpus.num_categories
    )


def gaussian_data(
    problem: Problem, image_parts: Moments, reference_posterior: ReferencePosterior
) -> dict[str, tuple[NormalInverseWishart, Moments]]:
    """Return the prior and the data's moments for each kind of Gaussian in the model.

    The key "part" is for (μ, Λ) and the key "reference" is for (ζ, Φ). A key is absent if the model
    lacks those parameters.
    """
    found, priors = {}, problem.priors
    if priors.parts is not None:
        found["part"] = priors.parts, part_moments(problem, image_parts, reference_posterior)
    if priors.references is not None:
        found["reference"] = priors.references, reference_moments(problem, reference_posterior)
    return found


def m_step(
    problem: Problem, image_parts: Moments, reference_posterior: ReferencePosterior
) -> Gaussians:
    """Estimate the means and covariances of the parts and of the reference positions.

    This is the M-step, eqs. (10) and (11). The paper gives the means flat priors, so the terms of
    their normal priors are added to its formulas.
    """
    data = gaussian_data(problem, image_parts, reference_posterior)
    return {
        owner: prior.given(moments).point_estimate() for owner, (prior, moments) in data.items()
    }


def reference_conditional(
    image_parts: Moments, parts: MeanAndCov, prior: MeanAndCov
) -> ReferencePosterior:
    """Compute the Gaussian posterior of r, given the assignments and the parameters.

    This is the E-step, eq. (9). With n_j features of mean position x̄_j in part j, the covariance
    is R = (Φ⁻¹ + Σ_j n_j Λ_j⁻¹)⁻¹ and the mean is ζ + R Σ_j n_j Λ_j⁻¹ (x̄_j − μ_j − ζ).

    Args:
        image_parts: The moments of the positions in one image or many. The last axis is the part.
        parts: (μ, Λ). The last axis is the part.
        prior: (ζ, Φ) of each image's category.

    Returns:
        The posterior of each image's r.
    """
    (part_mean, part_cov), (prior_mean, prior_cov) = parts, prior
    weights = part_cov.inverse() * image_parts.count
    gaps = image_parts.mean - part_mean - take(prior_mean, (..., None))
    precision, pull = jax.tree.map(lambda leaf: leaf.sum(-1), (weights, weights @ gaps))
    cov = (prior_cov.inverse() + precision).inverse()
    return ReferencePosterior(prior_mean + cov @ pull, cov)


def e_step(problem: Problem, image_parts: Moments, gaussians: Gaussians) -> ReferencePosterior:
    """Compute the posterior of every image's reference position, by `reference_conditional`."""
    parts = take(gaussians["part"], problem.image_bank)
    prior = take(gaussians["reference"], problem.corpus.category_index)
    return reference_conditional(image_parts, parts, prior)


def gaussians_of(parameters: Parameters) -> Gaussians:
    """Extract (μ, Λ) and (ζ, Φ) from the parameters, omitting a pair that the model lacks."""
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
    """Return log p(w, x, z, r), with the conjugate parameters integrated out.

    A parameter that the model conditions on is not integrated out. If α or β is learned, the result
    includes its log prior.
    """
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
    for owner, (prior, moments) in data.items():
        log_joint += prior.log_evidence(moments).sum()
        if not prior.collapses:
            log_joint += jnp.sum(
                jnp.array(prior.given(moments).log_densities(*gaussians_of(parameters)[owner]))
            )
    learned = [
        problem.structure.roles[x] for x in ("alpha", "beta") if x in problem.structure.roles
    ]
    return log_joint + total(problem.prior_terms(draw, learned))
