"""Simulated corpora with well-separated parts, in layouts that `simulate` does not make."""

import numpy as np

from sharedparts.model import Corpus

LAYOUTS = ("circle", "line", "grid", "scattered")
PART_SD = 0.15  # Neighbouring parts are at least 1 apart.


def part_means(layout, num_parts, rng):
    index = np.arange(num_parts)
    if layout == "circle":
        angles = 2 * np.pi * index / num_parts
        return np.column_stack([np.cos(angles), np.sin(angles)]) / (2 * np.sin(np.pi / num_parts))
    if layout == "line":
        return np.column_stack([index, 0 * index]) * 1.0
    if layout == "grid":
        return np.column_stack(np.divmod(index, int(np.ceil(np.sqrt(num_parts))))) * 1.0
    means = rng.normal(size=(num_parts, 2))
    gaps = np.linalg.norm(means[:, None] - means, axis=-1)
    return means / np.sort(gaps, axis=1)[:, 1].min()


def planted(layout, num_parts, shift_sd, seed, *, beta=0.3, num_words=30, lengths=(40, 80)):
    """A corpus of 3 × 10 images and its true assignments. A large `beta` makes words useless."""
    rng = np.random.default_rng(seed)
    means = part_means(layout, num_parts, rng)
    weights = rng.dirichlet(np.full(num_parts, 2.0), 3)
    word_probs = rng.dirichlet(np.full(num_words, beta), num_parts)
    shapes = PART_SD * (np.eye(2) + rng.uniform(-0.25, 0.25, (num_parts, 2, 2)))
    labels = np.repeat(np.arange(3), 10)
    places = rng.normal(0, shift_sd, (3, 2))[labels] + rng.normal(0, shift_sd, (len(labels), 2))
    # The total is the same for every seed, so that one compilation serves them all.
    sizes = rng.permutation(np.linspace(*lengths, len(labels)).astype(int))
    parts = [rng.choice(num_parts, n, p=weights[o]) for o, n in zip(labels, sizes, strict=True)]
    words = [rng.multinomial(1, word_probs[z]).argmax(axis=1) for z in parts]
    positions = [
        place + means[z] + np.einsum("nij,nj->ni", shapes[z], rng.normal(size=(len(z), 2)))
        for place, z in zip(places, parts, strict=True)
    ]
    return Corpus.from_arrays(words, positions, labels, num_words), np.concatenate(parts)
