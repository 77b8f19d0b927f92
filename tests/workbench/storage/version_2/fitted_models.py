"""The edited models of the runs in this folder, exactly as they were fitted. Never edit them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import plate, sample

from sharedparts.model import observe, per_category, shared_parts
from sharedparts.model.models import reference_positions


def popular(corpus, num_parts):
    """Only the priors are edited, so a run scores without this function."""
    popularity = sample("popularity", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("category", corpus.num_categories):
        weights = sample("weights", dist.Dirichlet(10 * popularity))
    with plate("part", num_parts):
        words = sample("words", dist.Dirichlet(jnp.full(corpus.num_words, 0.2)))
        mean = sample("mean", dist.Normal(jnp.zeros(2), 2).to_event(1))
        cov = sample("cov", dist.InverseWishart(6, jnp.eye(2) / 4))
    place = dist.MultivariateNormal(mean, cov)
    observe(corpus, weights[corpus.category_index], dist.Categorical(words), place)


def scaled(corpus, num_parts, priors, clutter_share=0.1):
    """A scale per image, a covariate, clutter and a deterministic site."""
    with plate("category", corpus.num_categories):
        weights = sample("part_weights", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("part", num_parts):
        words = sample("word_probs", dist.Dirichlet(jnp.full(corpus.num_words, 0.2)))
        cov = sample("part_cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale))
        mean = sample("part_mean", dist.MultivariateNormal(priors.origin, 100 * cov))
    spread = sample("spread", dist.LogNormal(-1.5, 0.5))
    with plate("image", corpus.num_images):
        scale = sample("scale", dist.LogNormal(0.1 * corpus.covariates["age"], spread))
    numpyro.deterministic("variance", spread**2)
    scale, r = scale[:, None, None], reference_positions(corpus, priors)[:, None]
    share = jnp.full((corpus.num_categories, 1), clutter_share)
    observe(
        corpus,
        per_category(jnp.hstack([(1 - share) * weights, share])),
        [dist.Categorical(words), dist.Categorical(logits=jnp.zeros(corpus.num_words))],
        [
            dist.MultivariateNormal(r + scale * mean, scale[..., None] ** 2 * cov),
            dist.Uniform(jnp.full(2, -4.0), 4.0).to_event(1),
        ],
    )


def conditioned(corpus, num_parts, priors):
    held = {"part_cov": jnp.tile(0.05 * jnp.eye(2), (num_parts, 1, 1))}
    numpyro.handlers.condition(shared_parts, held)(corpus, num_parts, priors)
