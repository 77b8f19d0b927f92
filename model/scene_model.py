"""A model of scenes that contain several objects, each made of parts: the paper's third level.

It is an ordinary NumPyro model, which you can copy and edit.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sharedparts.model.corpus import OBJECT, Corpus
from sharedparts.model.defaults import Defaults
from sharedparts.model.observation import observe
from sharedparts.model.priors import Priors, concentration


@Defaults(num_parts=lambda stated: 16 if stated.get("shared") else 4, segments=True)
def scene_parts(
    corpus: Corpus,
    num_parts: int,
    priors: Priors | None = None,
    reference: bool = True,
    *,
    shared: bool = False,
    correlated: bool = True,
    likeness: float | None = 10.0,
    descriptor_width: float = 2.2,
) -> None:
    """A model of scenes, in which each image contains several objects that are made of parts.

    Each feature chooses an object and then one of that object's parts. Its position is drawn
    around the part's mean, shifted by the object's reference position in the image. The objects
    are the levels of the mark "object", and an image's category is its kind of scene.

    Args:
        corpus: A corpus of words or descriptors that has the mark "object".
        num_parts: The number of parts per object.
        priors: The hyperparameters, as for `shared_parts`. Those of the reference position apply to
            each object's reference position.
        reference: Whether each object has a reference position in each image.
        shared: Whether all objects use the same parts, as in the paper.
        correlated: Whether the objects' reference positions are correlated with each other.
        likeness: The total Dirichlet concentration of an image's object proportions around those of
            its kind of scene. A larger value keeps them closer, and None makes them equal.
        descriptor_width: The standard deviation of descriptors within a part, as a multiple of
            `corpus.descriptor_scale`.
    """
    if OBJECT not in corpus.mark_levels:
        raise ValueError(
            "scene_parts needs the mark 'object', a text mark that names the object to which each "
            "feature belongs. For photos, pass their segmentation masks, as in fit(photos, "
            "masks=...)."
        )
    priors, num_objects = (priors or Priors()).for_corpus(corpus), len(corpus.mark_levels[OBJECT])
    # A component is a pair of an object and one of its parts.
    objects = jnp.arange(num_objects).repeat(num_parts)
    parts = jnp.arange(len(objects)) % (num_parts if shared else len(objects))

    with numpyro.plate("category", corpus.num_categories):
        typical = numpyro.sample("typical_proportions", dist.Dirichlet(jnp.ones(num_objects)))
    proportions = jnp.asarray(typical)[corpus.category_index]
    if likeness is not None:
        with numpyro.plate("image", corpus.num_images):
            prior = dist.Dirichlet(likeness * proportions)
            proportions = jnp.asarray(numpyro.sample("proportions", prior))
    alpha = concentration("alpha", priors.alpha, num_parts)
    with numpyro.plate("objects", num_objects):
        weights = numpyro.sample("object_weights", dist.Dirichlet(alpha))

    beta = concentration("beta", priors.beta, corpus.num_words) if corpus.num_words else None
    with numpyro.plate(*(("shared_part", num_parts) if shared else ("part", len(objects)))):
        cov_prior = dist.InverseWishart(priors.part_cov_dof, priors.part_cov_scale)
        cov = jnp.asarray(numpyro.sample("part_cov", cov_prior))
        mean_prior = dist.MultivariateNormal(priors.origin, cov / priors.part_mean_strength)
        mean = jnp.asarray(numpyro.sample("part_mean", mean_prior))
        if beta is not None:
            words = jnp.asarray(numpyro.sample("word_probs", dist.Dirichlet(beta)))
            appearance = dist.Categorical(words[parts])
        else:
            scale, zero = corpus.descriptor_scale, jnp.zeros(corpus.descriptor_size)
            centres = numpyro.sample("part_descriptor", dist.Normal(zero, scale).to_event(1))
            sd = descriptor_width * scale
            appearance = dist.Normal(jnp.asarray(centres)[parts], sd).to_event(1)

    r = _object_positions(corpus, priors, num_objects, correlated)[:, objects] if reference else 0
    observe(
        corpus,
        weights=(proportions[:, :, None] * weights).reshape(corpus.num_images, -1),
        appearance=appearance,
        place=dist.MultivariateNormal(r + mean[parts], cov[parts]),
        marks={OBJECT: dist.Categorical(jnp.eye(num_objects)[objects])},
    )


def _object_positions(corpus: Corpus, priors: Priors, num_objects: int, correlated: bool) -> Array:
    """Sample every object's reference position in every image, as in eq. (1).

    Correlated objects share one long Gaussian vector. Otherwise each object has its own.
    """
    together = num_objects if correlated else 1
    size, category = together * corpus.num_axes, corpus.category_index
    # Each object's own covariance gets the same prior, however many are modelled together.
    dof = priors.reference_cov_dof + size + 4
    cov_prior = dist.InverseWishart(
        dof, jnp.kron(jnp.eye(together), 10 * priors.reference_cov_scale)
    )
    with numpyro.plate("object_set", num_objects // together):
        with numpyro.plate("category", corpus.num_categories):
            cov = jnp.asarray(numpyro.sample("reference_cov", cov_prior))
            prior = dist.MultivariateNormal(jnp.zeros(size), cov / priors.reference_mean_strength)
            mean = jnp.asarray(numpyro.sample("reference_mean", prior))
        with numpyro.plate("image", corpus.num_images):
            r = numpyro.sample("reference", dist.MultivariateNormal(mean[category], cov[category]))
    return jnp.reshape(r, (corpus.num_images, num_objects, corpus.num_axes))
