"""Eq. (2) for one feature of a training image, under every part."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.model.corpus import Corpus
from sharedparts.model.loops import read
from sharedparts.model.plane import Gaussian, Symmetric, Vector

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


def image_groups(draw: dict[str, Any], corpus: Corpus) -> Int[Array, " image"]:
    """Each image's row of `part_weights`: its category's, or in LDA its own."""
    if draw["part_weights"].shape[-2] == corpus.num_categories:
        return corpus.category_index
    return jnp.arange(corpus.num_images)
