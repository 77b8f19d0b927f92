"""An extension of the paper's model that observes continuous descriptors instead of words.

It is an ordinary NumPyro model, which you can copy and edit.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from sharedparts.model.corpus import Corpus
from sharedparts.model.models import refuse_reference
from sharedparts.model.observation import observe, per_category
from sharedparts.model.priors import Priors, concentration


def descriptor_parts(
    corpus: Corpus,
    num_parts: int,
    priors: Priors | None = None,
    reference: bool = False,
    *,
    num_clutter: int = 8,
    flip: bool = True,
    sharing: float = 30.0,
) -> None:
    """A model of shared parts with Gaussian descriptors and positions, and background clutter.

    The first half of a descriptor identifies the part, and has the same mean in all categories.
    For the second half, each category has its own mean for each part, which is shrunk towards a
    mean that the categories share.

    Args:
        corpus: A labelled corpus with descriptors.
        num_parts: The number of parts, not counting clutter.
        priors: The hyperparameters. None uses the defaults of `Priors`.
        reference: It must be false, since the model has no reference positions.
        num_clutter: The number of extra components for clutter. Their positions are uniform, and
            their appearance is the same in all categories.
        flip: Whether an image may show the parts' positions reflected from left to right.
        sharing: How strongly a category's mean descriptor is shrunk towards the shared mean, as a
            prior sample size in features.
    """
    refuse_reference(reference)
    priors = (priors or Priors()).for_corpus(corpus)
    size, half = corpus.descriptor_size, corpus.descriptor_size // 2
    appearance_prior = dist.Normal(jnp.zeros(size), corpus.descriptor_scale).to_event(1)
    sd = numpyro.sample("look_sd", dist.LogNormal(jnp.log(corpus.descriptor_scale), 1))

    alpha = concentration("alpha", priors.alpha, num_parts + num_clutter)
    with numpyro.plate("category", corpus.num_categories):
        weights = numpyro.sample("part_weights", dist.Dirichlet(alpha))

    with numpyro.plate("part", num_parts):
        cov_prior = dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        cov = numpyro.sample("part_cov", cov_prior)
        mean_prior = dist.MultivariateNormal(0 * priors.origin, cov / priors.part_mean_strength)
        mean = numpyro.sample("part_mean", mean_prior)
        appearance = jnp.asarray(numpyro.sample("part_look", appearance_prior))
        with numpyro.plate("category", corpus.num_categories):
            near_the_part = dist.Normal(appearance[:, half:], sd / sharing**0.5).to_event(1)
            own = jnp.asarray(numpyro.sample("category_look", near_the_part))
    appearance = jnp.concatenate([jnp.tile(appearance[:, :half], (len(own), 1, 1)), own], axis=-1)

    signs = jnp.ones((1, 1, corpus.num_axes))
    if flip:
        with numpyro.plate("image", corpus.num_images):
            flipped = jnp.asarray(numpyro.sample("flip", dist.Bernoulli(0.5)))
        signs = 1.0 - 2 * flipped[:, None, None] * (jnp.arange(corpus.num_axes) == 0)
    cov = signs[..., None] * cov * signs[..., None, :]

    appearances = [per_category(dist.Normal(appearance, sd).to_event(1))]
    positions: list[dist.Distribution] = [
        dist.MultivariateNormal(priors.origin + signs * mean, cov)
    ]
    if num_clutter:
        with numpyro.plate("clutter", num_clutter):
            stray = numpyro.sample("clutter_look", appearance_prior)
        # The uniform distribution is wide enough to cover a photo with an aspect ratio of 3 to 1.
        reach = jnp.full((num_clutter, 1), 3 * corpus.spread)
        appearances += [per_category(dist.Normal(stray, sd).to_event(1))]
        positions += [dist.Uniform(priors.origin - reach, priors.origin + reach).to_event(1)]
    observe(corpus, per_category(weights), appearances, positions)
