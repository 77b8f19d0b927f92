"""Eq. (2) for one feature of a training image, under every part."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sharedparts.model.corpus import Corpus
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.plane import Gaussian, Symmetric, Vector

PerPart = Float[Array, " part"]


def feature_log_joints(
    draw: dict[str, Any], corpus: Corpus, image_group: Int[Array, " image"]
) -> Callable[[Array, Array, Array], tuple[PerPart, PerPart]]:
    """A function from a feature's word, position and image to log p(z, w) and log p(z, w, x).

    `image_group` is each image's row of `part_weights`.
    """
    unshared = draw["word_probs"].ndim == 3
    log_weights = jnp.log(draw["part_weights"])
    log_words = jnp.log(draw["word_probs"]).mT.reshape(-1, log_weights.shape[-1])
    parts = None
    if "part_mean" in draw:
        parts = Gaussian.of(Vector.of(draw["part_mean"]), Symmetric.of(draw["part_cov"]))

    def log_joints(word: Array, position: Array, image: Array) -> tuple[PerPart, PerPart]:
        bank = read(corpus.category_index, image) if unshared else 0
        of_word = read(log_weights, read(image_group, image))
        of_word += read(log_words, bank * corpus.num_words + word)
        if parts is None:
            return of_word, of_word
        point = Vector.of(position)
        if "reference" in draw:
            point -= Vector.of(read(draw["reference"], image))
        return of_word, of_word + (read(parts, bank) if unshared else parts).log_density(point)

    return log_joints


def image_groups(
    draw: dict[str, Any], corpus: Corpus, by_image: bool | None = None
) -> Int[Array, " image"]:
    """Each image's row of `part_weights`: its category's, or its own if `by_image`, as in LDA.

    Unless stated, that is read from the shapes, which cannot always tell LDA from author-topic.
    """
    own = np.arange(corpus.num_images, dtype=np.int32)
    if by_image is None:
        by_image = draw["part_weights"].shape[-2] != corpus.num_categories
        if "part_mean" not in draw and corpus.num_images == corpus.num_categories:
            labels = corpus.category_index
            if not isinstance(labels, jax.core.Tracer) and not np.array_equal(labels, own):
                raise ValueError(
                    "With as many images as categories, these draws could be LDA's or "
                    "author-topic's. Pass by_image=True for LDA, or by_image=False."
                )
    return jnp.asarray(own) if by_image else corpus.category_index
