"""The edited models of the runs in this folder, exactly as they were fitted. Never edit them."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import plate, sample

from sharedparts.model import observe


def _parts(corpus, num_parts, priors):
    alpha, beta = priors.concentrations(corpus, num_parts)
    with plate("category", corpus.num_categories):
        weights = sample("part_weights", dist.Dirichlet(alpha))
    with plate("part", num_parts):
        words = sample("word_probs", dist.Dirichlet(beta))
        cov = sample("part_cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale))
        prior = dist.MultivariateNormal(priors.origin, cov / priors.part_mean_strength)
        mean = sample("part_mean", prior)
    return weights, words, dist.MultivariateNormal(mean, cov)


def marks(corpus, num_parts, priors):
    """A numeric mark and a categorical one."""
    weights, words, place = _parts(corpus, num_parts, priors)
    with plate("part", num_parts):
        height = sample("mean_height", dist.Normal(0, 5))
        health = sample("health_probs", dist.Dirichlet(jnp.ones(2)))
    marks = {"height": dist.Normal(height, 1), "health": dist.Categorical(health)}
    observe(corpus, weights[corpus.category_index], dist.Categorical(words), place, marks=marks)


def without_observe(corpus, num_parts, priors):
    """The paper's likelihood, which the release recognised by the names of its sites."""
    weights, words, place = _parts(corpus, num_parts, priors)
    weights = weights[corpus.category_index[corpus.image_index]]
    with plate("feature", corpus.num_features):
        word = sample("word", dist.Categorical(weights @ words), obs=corpus.words)
        part = dist.Categorical(logits=jnp.log(weights) + jnp.log(words).T[word])
        place = place.expand((corpus.num_features, num_parts))
        sample("position", dist.MixtureSameFamily(part, place), obs=corpus.positions)
