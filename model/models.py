"""The shared-parts model and its relatives, from section 2 of Sudderth et al. (2005).

Each is an ordinary NumPyro model. To make a model of your own, copy one and edit it.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.model.corpus import Corpus
from sharedparts.model.observation import observe, per_category
from sharedparts.model.priors import Priors, concentration

# These are the building blocks for a model of your own, as well as the models.
__all__ = [
    "author_topic",
    "concentration",
    "lda",
    "reference_positions",
    "shared_parts",
    "unshared_parts",
]


def shared_parts(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = True
) -> None:
    """The paper's model, in which each category is a mixture of parts that all categories share.

    A part has a distribution over words (`word_probs`) and a Gaussian distribution over positions
    (`part_mean`, `part_cov`). A category has weights over the parts (`part_weights`). Each image
    has a reference position r (`reference`) that shifts all its parts together. It is drawn from
    a Gaussian that belongs to the image's category (`reference_mean`, `reference_cov`).

    Args:
        corpus: The labelled images.
        num_parts: The number of parts.
        priors: The hyperparameters. None uses the defaults of `Priors`.
        reference: Whether each image has a reference position. False fixes r = 0, which suits
            images that are already aligned.

    Example:
        Sample the posterior with four parts::

            mcmc = MCMC(BlockedGibbs(shared_parts), num_warmup=200, num_samples=200)
            mcmc.run(jax.random.key(0), corpus, num_parts=4)
    """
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
    """A variant of `shared_parts` in which each category has parts of its own.

    The sites that describe the parts therefore have the batch shape (category, part).

    Args:
        corpus: The labelled images.
        num_parts: The number of parts per category.
        priors: The hyperparameters. None uses the defaults of `Priors`.
        reference: Whether each image has a reference position. False fixes r = 0.
    """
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
    """The author-topic model, which has shared parts but ignores positions.

    Args:
        corpus: The labelled images. Their categories play the role of authors.
        num_parts: The number of parts, which play the role of topics.
        priors: The hyperparameters, of which only `alpha` and `beta` are used.
        reference: It must be false, since the model has no positions.
    """
    refuse_reference(reference)
    alpha, beta = (priors or Priors()).concentrations(corpus, num_parts)
    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))
    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
    observe(corpus, per_category(part_weights), dist.Categorical(word_probs))


def lda(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """Latent Dirichlet allocation, which ignores positions and has part weights per image.

    Args:
        corpus: The labelled images, which play the role of documents.
        num_parts: The number of parts, which play the role of topics.
        priors: The hyperparameters, of which only `alpha` and `beta` are used.
        reference: It must be false, since the model has no positions.
    """
    refuse_reference(reference)
    alpha, beta = (priors or Priors()).concentrations(corpus, num_parts)
    with numpyro.plate("image", corpus.num_images):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))
    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
    observe(corpus, part_weights, dist.Categorical(word_probs))


def refuse_reference(reference: bool) -> None:
    if reference:
        raise ValueError("This model has no reference positions. Leave reference out.")


def reference_positions(corpus: Corpus, priors: Priors) -> Array:
    """Sample each image's reference position r and its category's parameters, as in eq. (1).

    Call this inside an edited model that keeps the paper's reference positions unchanged.

    Args:
        corpus: The model's corpus.
        priors: The hyperparameters, as returned by `Priors.for_corpus`.

    Returns:
        The reference positions, with one row per image.
    """
    category, zero = corpus.category_index, jnp.zeros(corpus.num_axes)
    with numpyro.plate("category", corpus.num_categories):
        cov_prior = dist.InverseWishart(priors.reference_cov_dof, priors.reference_cov_scale)
        cov = jnp.asarray(numpyro.sample("reference_cov", cov_prior))
        mean_prior = dist.MultivariateNormal(zero, cov / priors.reference_mean_strength)
        mean = jnp.asarray(numpyro.sample("reference_mean", mean_prior))
    with numpyro.plate("image", corpus.num_images):
        prior = dist.MultivariateNormal(mean[category], cov[category])
        return jnp.asarray(numpyro.sample("reference", prior))
