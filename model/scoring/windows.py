"""Sliding-window detection: the likelihood ratio of an object at each location in a scene.

A feature inside the object's window comes from the background with probability ε, and otherwise
from the object. The log likelihood ratio of an object at r, against background alone, is::

    score(r) = Σ over features in the window of  log[ε + (1 − ε) A p(w, x − r | o) / p(w)]

Here A is the window's area and p(w) is the background's word probability. On a lattice, each term
depends only on the word and on its cell of the window, so the terms are tabulated once.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters

# This ε is deliberately far above the true share of clutter. Neighbouring features overlap, so they
# tend to fit badly together. A large ε keeps one hidden or unusual patch from outweighing the rest
# of the object.
CLUTTER_SHARE = 0.98


class Template(NamedTuple):
    """The terms of one category's score, for each cell of its window and each word.

    Attributes:
        terms: The terms, with shape (row, word, column).
        corner: The offset (x, y) of the first cell's centre from the object's location.
        spacing: The side of a cell.
    """

    terms: Float[np.ndarray, "row word column"]
    corner: Float[np.ndarray, " 2"]
    spacing: float


class ScoreMap(NamedTuple):
    """Scores on a lattice. `scores[i, j]` belongs to the location `corner + spacing * (j, i)`."""

    scores: Float[np.ndarray, "row column"]
    corner: Float[np.ndarray, " 2"]
    spacing: float


def make_template(
    estimates: Parameters,
    category: int,
    background: Float[np.ndarray, " word"],
    window: Float[np.ndarray, "2 2"],
    spacing: float,
    *,
    clutter_share: float = CLUTTER_SHARE,
    blur: float = 0.0,
) -> Template:
    """Tabulate the terms of a category's score.

    An object's location is where the origin of a typical training image would lie, so r is the
    location plus the category's mean reference position.

    Args:
        estimates: The point estimates Θ̂, with a leading axis of states. Each feature's density is
            averaged over the states.
        category: The index o of the category.
        background: The background's word probabilities p(w).
        window: The offsets of the first and last cells from the object's location.
        spacing: The side of a cell.
        clutter_share: The probability ε that a feature in the window is background.
        blur: A standard deviation that widens every part, as R does in eq. (12).

    Returns:
        The template, for use with `score_map`.
    """
    columns, rows = np.round((window[1] - window[0]) / spacing).astype(int) + 1
    offsets = window[0] + spacing * np.stack(np.meshgrid(range(columns), range(rows)), axis=-1)
    states = [take(estimates, state) for state in range(len(estimates.part_weights))]
    density = sum(_density(one.of_category(category), offsets, blur) for one in states) / len(
        states
    )
    area = rows * columns * spacing**2
    terms = np.log(clutter_share + (1 - clutter_share) * area * density / background)
    return Template(np.ascontiguousarray(terms.swapaxes(1, 2), np.float32), window[0], spacing)


def score_map(
    template: Template,
    words: Int[np.ndarray, " feature"],
    positions: Float[np.ndarray, "feature 2"],
) -> ScoreMap:
    """Score every location on a lattice at which the window could contain a feature.

    Positions are rounded to the lattice, so features on a grid of its spacing are scored exactly.
    """
    rows, num_words, columns = template.terms.shape
    if len(words) == 0:
        return ScoreMap(np.zeros((0, 0), np.float32), np.zeros(2), template.spacing)
    first = positions.min(axis=0)
    x, y = np.round((positions - first) / template.spacing).astype(int).T
    height, width = y.max() + 1, x.max() + 1
    counts = sparse.csr_array(
        (np.ones(len(words), np.float32), (y * width + x, words)), (height * width, num_words)
    )
    # Summing over the window's rows first leaves rows + columns passes, not rows × columns.
    votes = np.zeros((height + rows - 1, width, columns), np.float32)
    for row, terms in enumerate(template.terms[::-1]):
        votes[row : row + height] += (counts @ terms).reshape(height, width, columns)
    scores = np.zeros((height + rows - 1, width + columns - 1), np.float32)
    for column in range(columns):
        scores[:, column : column + width] += votes[..., -1 - column]
    last_cell = template.corner + template.spacing * np.array([columns - 1, rows - 1])
    return ScoreMap(scores, first - last_cell, template.spacing)


def _density(parts: Parameters, offsets: Float[np.ndarray, "*grid 2"], blur: float) -> np.ndarray:
    """Return a category's joint density p(w, x − r | o) of every word at each offset."""
    mean = parts.part_mean + (0 if parts.reference_mean is None else parts.reference_mean)
    densities = _normal(offsets, mean, parts.part_cov + blur**2 * np.eye(2))
    return (parts.part_weights * densities) @ parts.word_probs.astype(float)


def _normal(points: Any, mean: Any, cov: Any) -> Any:
    """The density of each point under each part."""
    offsets = Vector.of(points[..., None, :]) - Vector.of(mean)
    precision: Any = np.linalg.inv(cov)
    distances = Symmetric.of(precision).quadratic(offsets)
    # Far tails are cut off above the subnormal numbers, which are slow.
    return np.exp(-0.5 * np.minimum(distances, 200)) / (2 * np.pi * np.sqrt(np.linalg.det(cov)))
