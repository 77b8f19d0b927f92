"""The parameters and reference positions given the assignments. All samplers share these."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.conjugate.families import Moments, NormalInverseWishart, sum_by
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import (
    Belief,
    Statistics,
    part_moments,
    reference_moments,
    sampled_references,
    weight_counts,
)
from sharedparts.inference.gibbs.moves.concentrations import update_concentrations
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.plane import Symmetric, Vector, take
from sharedparts.model.numerics.variates import log_gammas

MeanAndCov = tuple[Vector, Symmetric]


def reference_conditional(image_parts: Moments, parts: MeanAndCov, prior: MeanAndCov) -> Belief:
    """Eq. (9), for one image or many: the last axis of `image_parts` and `parts` is the part."""
    (part_mean, part_cov), (prior_mean, prior_cov) = parts, prior
    weights = part_cov.inverse() * image_parts.count
    gaps = image_parts.mean - part_mean - take(prior_mean, (..., None))
    precision, pull = jax.tree.map(lambda leaf: leaf.sum(-1), (weights, weights @ gaps))
    cov = (prior_cov.inverse() + precision).inverse()
    return Belief(prior_mean + cov @ pull, cov)


def gaussian_posteriors(
    problem: Problem, image_parts: Moments, belief: Belief
) -> dict[str, NormalInverseWishart]:
    """The posteriors of (μ, Λ) and of (ζ, Φ), for those that the model has."""
    posteriors = {}
    if problem.parts is not None:
        posteriors["part"] = problem.parts.given(part_moments(problem, image_parts, belief))
    if problem.references is not None:
        posteriors["reference"] = problem.references.given(reference_moments(problem, belief))
    return posteriors


def all_reference_conditionals(
    problem: Problem, image_parts: Moments, gaussians: dict[str, MeanAndCov]
) -> Belief:
    parts = take(gaussians["part"], problem.image_bank)
    prior = take(gaussians["reference"], problem.corpus.category_index)
    return reference_conditional(image_parts, parts, prior)


def draw_point(key: PRNGKeyArray, belief: Belief) -> Vector:
    return belief.mean + belief.cov.root_times(
        Vector(*streams.normal(key, (2, *belief.mean.x.shape)))
    )


def point_estimate(problem: Problem, statistics: Statistics, belief: Belief, draw: Draw) -> Draw:
    """Θ̂ given z and a belief about r. Learned concentrations are taken from the draw."""
    weights, words = _pseudo_counts(problem, statistics, draw)
    posteriors = gaussian_posteriors(problem, statistics.image_parts, belief)
    gaussians = {owner: posterior.point_estimate() for owner, posterior in posteriors.items()}
    return draw | _sites(problem, jnp.log(weights), jnp.log(words), gaussians, belief.mean)


def draw_parameters(
    key: PRNGKeyArray, problem: Problem, statistics: Statistics, draw: Draw
) -> Draw:
    """Every parameter from its conditional given z and the draw's r."""
    concentration_key, gamma_key, normal_key = streams.split(key, 3)
    draw = draw | update_concentrations(concentration_key, problem, statistics, draw)
    belief = sampled_references(problem, draw)
    posteriors = gaussian_posteriors(problem, statistics.image_parts, belief)
    shapes = {owner: posterior.gamma_shapes() for owner, posterior in posteriors.items()}
    # One call for all gamma variates, because each call takes long to compile.
    weights, words, gammas = log_gammas(
        gamma_key, (*_pseudo_counts(problem, statistics, draw), shapes)
    )
    gaussians = {
        owner: posterior.draw(gammas[owner], streams.normal(subkey, (3, *posterior.dof.shape)))
        for (owner, posterior), subkey in zip(
            posteriors.items(), streams.split(normal_key), strict=False
        )
    }
    return draw | _sites(problem, weights, words, gaussians, belief.mean)


def exact_update(key: PRNGKeyArray, problem: Problem, statistics: Statistics, draw: Draw) -> Draw:
    """What follows z in both exact samplers: the parameters, then r, then the origin."""
    parameter_key, reference_key, origin_key = streams.split(key, 3)
    draw = draw_parameters(parameter_key, problem, statistics, draw)
    if problem.references is None:
        return draw
    belief = all_reference_conditionals(problem, statistics.image_parts, _gaussians(problem, draw))
    draw["reference"] = draw_point(reference_key, belief).array()
    return move_origin(origin_key, problem, draw)


def move_origin(key: PRNGKeyArray, problem: Problem, draw: Draw) -> Draw:
    """Add c to every μ and take it from every r and ζ, with c drawn from its conditional.

    Only the priors of μ and ζ depend on c, and updates of one site at a time hardly move it.
    """
    assert problem.parts is not None
    assert problem.references is not None
    (part_mean, part_cov), (mean, cov) = _gaussians(problem, draw).values()
    part_weights = part_cov.inverse() * problem.parts.strength
    of_parts = part_weights, part_weights @ (problem.parts.centre - part_mean)
    weights = cov.inverse() * problem.references.strength
    of_categories = weights, weights @ (mean - problem.references.centre)
    precision, pull = jax.tree.map(
        lambda parts, categories: parts.sum(-1) + categories,
        of_parts,
        sum_by(of_categories, problem.category_bank, problem.num_banks),
    )
    shift = draw_point(key, Belief(precision.inverse() @ pull, precision.inverse())).array()
    return draw | {
        "part_mean": draw["part_mean"] + problem.unbanked(shift[:, None]),
        "reference_mean": draw["reference_mean"] - shift[problem.category_bank],
        "reference": draw["reference"] - shift[problem.image_bank],
    }


def _pseudo_counts(problem: Problem, statistics: Statistics, draw: Draw) -> tuple[Array, Array]:
    alpha, beta = problem.concentrations(draw)
    return alpha + weight_counts(problem, statistics), beta + statistics.word_counts


def _gaussians(problem: Problem, draw: Draw) -> dict[str, MeanAndCov]:
    mean, cov = problem.banked(draw["part_mean"]), problem.banked(draw["part_cov"])
    return {
        "part": (Vector.of(mean), Symmetric.of(cov)),
        "reference": (Vector.of(draw["reference_mean"]), Symmetric.of(draw["reference_cov"])),
    }


def _sites(
    problem: Problem,
    log_weights: Array,
    log_words: Array,
    gaussians: dict[str, MeanAndCov],
    references: Vector,
) -> Draw:
    def simplex(logs: Array) -> Array:
        # A tiny concentration underflows, and zero is outside the Dirichlet's support.
        return jnp.maximum(jax.nn.softmax(logs, axis=1), jnp.finfo(logs.dtype).tiny)

    sites: dict[str, Any] = {
        "part_weights": simplex(log_weights),
        "word_probs": problem.unbanked(simplex(log_words).mT),
    }
    if "part" in gaussians:
        mean, cov = (problem.unbanked(value.array()) for value in gaussians["part"])
        sites |= {"part_mean": mean, "part_cov": cov}
    if "reference" in gaussians:
        mean, cov = (value.array() for value in gaussians["reference"])
        sites |= {"reference_mean": mean, "reference_cov": cov, "reference": references.array()}
    return sites
