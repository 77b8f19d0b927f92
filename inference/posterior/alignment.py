"""Undoing the model's two symmetries: the numbering of the parts, and the origin.

Draws here are NumPy arrays whose leading axes are chain and draw.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from sharedparts.model import Corpus
from sharedparts.model.call import Draw

ORIGIN_SITES = ("part_mean", "reference_mean", "reference")


def with_origin_fixed(draws: Draw, corpus: Corpus) -> Draw:
    """Move the origin so that r averages zero over the images (of each category, if unshared)."""
    if not draws.keys() >= set(ORIGIN_SITES):
        return draws
    means, categories, references = (draws[name] for name in ORIGIN_SITES)
    if means.ndim == references.ndim:
        shift = references.mean(axis=-2, keepdims=True)
        moved = means + shift, categories - shift, references - shift
    else:
        members = np.eye(corpus.num_categories, dtype=means.dtype)[corpus.category_index].T
        shift = members / np.maximum(members.sum(axis=1, keepdims=True), 1) @ references
        moved = means + shift[..., None, :], categories - shift, references - members.T @ shift
    return draws | dict(zip(ORIGIN_SITES, moved, strict=True))


class Profiles(NamedTuple):
    """What identifies a part. The part is the last batch axis of each array."""

    users: NDArray[Any]  # Its weight in each category.
    words: NDArray[Any]
    mean: NDArray[Any]
    cov: NDArray[Any]  # Flattened to xx, xy, yx, yy.

    def at(self, *index: Any) -> Profiles:
        return Profiles(*(array[index] for array in self))

    def overlaps(self, other: Profiles) -> NDArray[np.float64]:
        """The Bhattacharyya coefficient of each pair of parts: 1 if alike, 0 if disjoint."""

        def roots(array: NDArray[Any]) -> NDArray[Any]:
            return np.sqrt(array / array.sum(axis=1, keepdims=True))

        def determinant(cov: NDArray[Any]) -> NDArray[Any]:
            return np.maximum(cov[0] * cov[3] - cov[1] * cov[2], 1e-12 * cov[0] * cov[3])

        ours, theirs = self.cov.T[:, :, None].astype(float), other.cov.T[:, None].astype(float)
        cov, (x, y) = (ours + theirs) / 2, self.mean.T[:, :, None] - other.mean.T[:, None]
        pooled = determinant(cov)
        distance = (cov[3] * x * x - 2 * cov[1] * x * y + cov[0] * y * y) / pooled
        shapes = np.sqrt(np.sqrt(determinant(ours)) * np.sqrt(determinant(theirs)) / pooled)
        words, users = (
            roots(self.words) @ roots(other.words).T,
            roots(self.users) @ roots(other.users).T,
        )
        return words * users * shapes * np.exp(-distance / 8)

    def match(self, other: Profiles) -> NDArray[np.intp]:
        """For each of these parts, its partner among the others."""
        return linear_sum_assignment(self.overlaps(other), maximize=True)[1]


def match_parts(draws: Draw) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The order that aligns each draw's parts, and each part's least overlap between two chains.

    The orders are chain × draw × part, with an axis of categories before the parts if unshared.
    """
    weights, words = draws["part_weights"], draws["word_probs"]
    batch = words.shape[:-1]
    mean = draws.get("part_mean", np.zeros((*batch, 2)))
    cov = draws.get("part_cov", np.broadcast_to(np.eye(2), (*batch, 2, 2))).reshape(*batch, 4)
    if len(batch) == 3:
        return _match_bank(Profiles(weights.mT, words, mean, cov))
    profiles = Profiles(weights[..., None], words, mean, cov)
    banks = [_match_bank(profiles.at(slice(None), slice(None), bank)) for bank in range(batch[2])]
    orders, agreements = zip(*banks, strict=True)
    return np.stack(orders, axis=2), np.stack(agreements)


def _match_bank(profiles: Profiles) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """First the draws within each chain, and then whole chains, so no chain's parts are torn up."""
    orders, pivots = zip(
        *(_match_chain(profiles.at(chain)) for chain in range(len(profiles.words))), strict=True
    )
    across = [pivots[0].match(pivot) for pivot in pivots]
    matched = [pivot.at(order) for pivot, order in zip(pivots, across, strict=True)]
    pairs = itertools.combinations(matched, 2) if len(matched) > 1 else [matched * 2]
    agreement = np.min([first.overlaps(second).diagonal() for first, second in pairs], axis=0)
    return np.stack(
        [within[:, order] for within, order in zip(orders, across, strict=True)]
    ), agreement


def _match_chain(draws: Profiles) -> tuple[NDArray[np.intp], Profiles]:
    """Match draws to a pivot: the last draw, then the mean of a few matched ones, then of all."""
    pivot, count = draws.at(-1), len(draws.words)
    for chosen in (np.arange(0, count, count // 20 + 1), np.arange(count)):
        orders = np.array([pivot.match(draws.at(index)) for index in chosen])
        pivot = Profiles(
            *(array[chosen[:, None], orders].mean(axis=0, dtype=float) for array in draws)
        )
    return orders, pivot


def reordered(draws: Draw, orders: NDArray[np.intp], dims: dict[str, list[str]]) -> Draw:
    """Apply the orders to each site that has a "part" dimension. `dims` omits chain and draw."""

    def reorder(values: NDArray[Any], names: list[str]) -> NDArray[Any]:
        if "part" not in names:
            return values
        spanned = ("part", "category") if orders.ndim == 4 else ("part",)
        shape = [
            size if name in spanned else 1
            for name, size in zip(names, values.shape[2:], strict=True)
        ]
        index = orders.reshape(*orders.shape[:2], *shape)
        return np.take_along_axis(values, index, axis=2 + names.index("part"))

    return {name: reorder(values, dims[name]) for name, values in draws.items()}
