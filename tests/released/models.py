"""The shared-parts model and its relatives (sec. 2), as NumPyro functions.

Each sums the part assignments z out and can still generate data: the word comes first, from
Σ_z θ(z) φ_z(w), and then the position, from the mixture over p(z | word).
"""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.model.corpus import Corpus
from sharedparts.model.distributions import PlanarNormal, RowCategorical
from sharedparts.model.priors import Priors


def shared_parts(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = True
) -> None:
    """Categories as mixtures of shared parts, eqs. (1) and (2). `reference=False` fixes r = 0."""
    corpus, priors = prepared(corpus, priors)
    alpha = concentration("alpha", priors.alpha, num_parts)
    beta = concentration("beta", priors.beta, corpus.num_words)

    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))

    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
        part_cov = numpyro.sample(
            "part_cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        )
        part_mean = numpyro.sample(
            "part_mean",
            dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength),
        )

    if reference:
        part_mean = reference_positions(corpus, priors)[corpus.image_index, None] + part_mean

    category = corpus.category_index[corpus.image_index]
    with numpyro.plate("feature", corpus.num_features):
        word = numpyro.sample(
            "word", RowCategorical(part_weights @ word_probs, category), obs=corpus.words
        )
        part = dist.Categorical(
            logits=jnp.log(part_weights)[category] + jnp.log(word_probs).T[word]
        )
        place = dist.MixtureSameFamily(part, PlanarNormal(part_mean, part_cov))
        numpyro.sample("position", place, obs=corpus.positions)


def unshared_parts(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = True
) -> None:
    """Each category has `num_parts` parts of its own, so the parts' sites are category × part."""
    corpus, priors = prepared(corpus, priors)
    alpha = concentration("alpha", priors.alpha, num_parts)
    beta = concentration("beta", priors.beta, corpus.num_words)

    with numpyro.plate("category", corpus.num_categories):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))

    with numpyro.plate("part", num_parts), numpyro.plate("owner", corpus.num_categories):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
        part_cov = numpyro.sample(
            "part_cov", dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        )
        part_mean = numpyro.sample(
            "part_mean",
            dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength),
        )

    category = corpus.category_index[corpus.image_index]
    part_mean, part_cov = (jnp.asarray(site)[category] for site in (part_mean, part_cov))
    if reference:
        part_mean = reference_positions(corpus, priors)[corpus.image_index, None] + part_mean

    word_table = jnp.einsum("op,opw->ow", part_weights, word_probs)
    with numpyro.plate("feature", corpus.num_features):
        word = numpyro.sample("word", RowCategorical(word_table, category), obs=corpus.words)
        log_joint = jnp.log(part_weights)[..., None] + jnp.log(word_probs)
        part = dist.Categorical(logits=log_joint[category, :, word])
        place = dist.MixtureSameFamily(part, PlanarNormal(part_mean, part_cov))
        numpyro.sample("position", place, obs=corpus.positions)


def author_topic(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """Shared parts without positions. `reference` is accepted for a common signature."""
    _topics(corpus, num_parts, priors, "category", corpus.num_categories, corpus.category_index)


def lda(
    corpus: Corpus, num_parts: int, priors: Priors | None = None, reference: bool = False
) -> None:
    """Latent Dirichlet allocation: no positions, and part weights for each image."""
    _topics(corpus, num_parts, priors, "image", corpus.num_images, jnp.arange(corpus.num_images))


def prepared(corpus: Corpus, priors: Priors | None) -> tuple[Corpus, Priors]:
    """The corpus in JAX's arrays, and priors with nothing left unstated."""
    if not isinstance(corpus, Corpus) or not corpus.categories:
        raise ValueError("A model's first argument must be a Corpus with labels.")
    return jax.tree.map(jnp.asarray, corpus), (priors or Priors()).for_corpus(corpus)


def reference_positions(corpus: Corpus, priors: Priors) -> Array:
    """The reference position r of each image, eq. (1), under its category's priors."""
    with numpyro.plate("category", corpus.num_categories):
        cov = numpyro.sample(
            "reference_cov",
            dist.InverseWishart(priors.reference_cov_dof, priors.reference_cov_scale),
        )
        mean = numpyro.sample(
            "reference_mean",
            dist.MultivariateNormal(jnp.zeros(2), cov / priors.reference_mean_strength),
        )
    with numpyro.plate("image", corpus.num_images):
        mean, cov = (jnp.asarray(site)[corpus.category_index] for site in (mean, cov))
        return jnp.asarray(numpyro.sample("reference", PlanarNormal(mean, cov)))


def concentration(name: str, stated: Any, size: int) -> Array:
    """A Dirichlet concentration of that size: as stated, or sampled if it is a distribution."""
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"The numbers of parts and words must be whole and positive, not {size}.")
    if isinstance(stated, dist.Distribution):
        stated = numpyro.sample(name, stated)
    if jnp.shape(stated) not in [(), (size,)]:
        raise ValueError(f"The prior's {name} has {len(stated)} entries. Give one, or {size}.")
    return jnp.ones(size) * stated


def _topics(
    corpus: Corpus, num_parts: int, priors: Priors | None, owner: str, size: int, owners: Array
) -> None:
    corpus, priors = prepared(corpus, priors)
    alpha = concentration("alpha", priors.alpha, num_parts)
    beta = concentration("beta", priors.beta, corpus.num_words)
    with numpyro.plate(owner, size):
        part_weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))
    with numpyro.plate("part", num_parts):
        word_probs = numpyro.sample("word_probs", dist.Dirichlet(beta))
    with numpyro.plate("feature", corpus.num_features):
        words = RowCategorical(part_weights @ word_probs, jnp.asarray(owners)[corpus.image_index])
        numpyro.sample("word", words, obs=corpus.words)


MODELS = {model.__name__: model for model in (shared_parts, unshared_parts, author_topic, lda)}
