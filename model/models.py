"""The shared-parts model and its relatives (sec. 2). Copy one and change it."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.model.corpus import Corpus
from sharedparts.model.observation import observe, per_category
from sharedparts.model.priors import Priors, concentration

__all__ = [
    "MODELS",
    "author_topic",
    "concentration",
    "lda",
    "prepared",
    "reference_positions",
    "shared_parts",
    "unshared_parts",
]


def shared_parts(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = True
) -> None:
    """Categories as mixtures of shared parts. `reference=False` fixes r = 0."""
    priors = (priors or Priors()).for_corpus(corpus)
    alpha, beta = priors.concentrations(corpus, num_parts)
    category = corpus.category_index

    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))

    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
        cov_prior = dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        part_cov = numpyro.sample("part_cov", cov_prior)
        mean_prior = dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength)
        part_mean = numpyro.sample("part_mean", mean_prior)

    r = jnp.zeros((1, corpus.num_axes))
    if reference:  # Eq. (1).
        with numpyro.plate("category", corpus.num_categories):
            cov_prior = dist.InverseWishart(priors.reference_cov_dof, priors.reference_cov_scale)
            cov = numpyro.sample("reference_cov", cov_prior)
            mean_prior = dist.MultivariateNormal(r[0], cov / priors.reference_mean_strength)
            mean = numpyro.sample("reference_mean", mean_prior)
        with numpyro.plate("image", corpus.num_images):
            r = numpyro.sample("reference", dist.MultivariateNormal(mean[category], cov[category]))

    observe(  # Eq. (2).
        corpus,
        weights=part_weights[category],
        appearance=dist.Categorical(word_probs),
        place=dist.MultivariateNormal(r[:, None] + part_mean, part_cov),
    )


def unshared_parts(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = True
) -> None:
    """Each category has `num_parts` parts of its own, so the parts' sites are category × part."""
    priors = (priors or Priors()).for_corpus(corpus)
    alpha, beta = priors.concentrations(corpus, num_parts)
    category = corpus.category_index

    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))

    with numpyro.plate("part", num_parts), numpyro.plate("category", corpus.num_categories):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
        cov_prior = dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        part_cov = numpyro.sample("part_cov", cov_prior)
        mean_prior = dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength)
        part_mean = numpyro.sample("part_mean", mean_prior)

    r = reference_positions(corpus, priors)[:, None] if reference else 0
    observe(
        corpus,
        weights=per_category(part_weights),
        appearance=per_category(dist.Categorical(word_probs)),
        place=dist.MultivariateNormal(r + part_mean[category], part_cov[category]),
    )


def author_topic(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """Shared parts without positions. `reference` is accepted for a common signature."""
    alpha, beta = (priors or Priors()).concentrations(corpus, num_parts)
    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))
    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
    observe(corpus, per_category(part_weights), dist.Categorical(word_probs))


def lda(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """Latent Dirichlet allocation: no positions, and part weights for each image."""
    alpha, beta = (priors or Priors()).concentrations(corpus, num_parts)
    with numpyro.plate("image", corpus.num_images):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))
    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
    observe(corpus, part_weights, dist.Categorical(word_probs))


def reference_positions(corpus: Corpus, priors: Priors) -> Array:
    """The reference position r of each image, eq. (1), for a model that leaves it as it is."""
    category, zero = corpus.category_index, jnp.zeros(corpus.num_axes)
    with numpyro.plate("category", corpus.num_categories):
        cov_prior = dist.InverseWishart(priors.reference_cov_dof, priors.reference_cov_scale)
        cov = jnp.asarray(numpyro.sample("reference_cov", cov_prior))
        mean_prior = dist.MultivariateNormal(zero, cov / priors.reference_mean_strength)
        mean = jnp.asarray(numpyro.sample("reference_mean", mean_prior))
    with numpyro.plate("image", corpus.num_images):
        prior = dist.MultivariateNormal(mean[category], cov[category])
        return jnp.asarray(numpyro.sample("reference", prior))


def prepared(corpus: Corpus, priors: Priors | None) -> tuple[Corpus, Priors]:
    """The corpus in JAX's arrays, and priors with nothing left unstated."""
    if not isinstance(corpus, Corpus) or not corpus.categories:
        raise ValueError("A model's first argument must be a Corpus with labels.")
    return jax.tree.map(jnp.asarray, corpus), (priors or Priors()).for_corpus(corpus)


MODELS = {model.__name__: model for model in (shared_parts, unshared_parts, author_topic, lda)}
