"""Synthetic corpora with known parameters, for examples and for testing recovery."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.corpus import Corpus


def simulate(
    *,
    num_categories: int = 3,
    num_parts: int = 4,
    num_words: int = 12,
    images_per_category: int = 10,
    features_per_image: int = 40,
    part_sd: float = 0.2,
    reference_sd: float = 0.3,
    seed: int = 0,
) -> tuple[Corpus, dict[str, NDArray[Any]]]:
    """Simulate a corpus from the shared-parts model, and return it with its true parameters.

    The parts' means lie on the unit circle and each part favours its own words, so a small
    `part_sd` separates the parts well. To draw from the prior, use `numpyro.infer.Predictive`.

    >>> corpus, truth = simulate(num_parts=5)
    >>> corpus, truth["part_mean"].shape
    (Corpus(30 images, 1200 features, 3 categories, 12 words), (5, 2))

    Args:
        num_categories: The number of categories.
        num_parts: The number of parts.
        num_words: The size of the vocabulary.
        images_per_category: The number of images per category.
        features_per_image: The number of features per image.
        part_sd: The standard deviation of a feature's position about its part, along each axis.
        reference_sd: The standard deviation of the reference positions, along each axis.
        seed: The random seed.

    Returns:
        The corpus, and a dict with the true value of each site of `shared_parts`. The dict also
        holds `assignments`, the part that generated each feature.
    """
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * np.arange(num_parts) / num_parts
    favoured = np.arange(num_words) % num_parts == np.arange(num_parts)[:, None]
    category = np.repeat(np.arange(num_categories), images_per_category)
    truth = {
        "part_weights": rng.dirichlet(np.full(num_parts, 2.0), num_categories),
        "word_probs": np.array([rng.dirichlet(0.3 + 10 * row) for row in favoured]),
        "part_mean": np.column_stack([np.cos(angles), np.sin(angles)]),
        "part_cov": np.tile(part_sd**2 * np.eye(2), (num_parts, 1, 1)),
        "reference_mean": np.zeros((num_categories, 2)),
        "reference_cov": np.tile(reference_sd**2 * np.eye(2), (num_categories, 1, 1)),
        "reference": rng.normal(0, reference_sd, (len(category), 2)),
    }

    def choose(probabilities: NDArray[Any]) -> NDArray[Any]:
        return rng.multinomial(1, probabilities).argmax(axis=-1)

    parts = choose(np.repeat(truth["part_weights"][category, None], features_per_image, axis=1))
    positions = rng.normal(truth["reference"][:, None] + truth["part_mean"][parts], part_sd)
    corpus = Corpus.from_arrays(
        choose(truth["word_probs"][parts]),
        positions,
        [f"category {index}" for index in category],
        num_words,
        categories=[f"category {index}" for index in range(num_categories)],
    )
    return corpus, truth | {"assignments": parts.ravel()}
