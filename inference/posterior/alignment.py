"""Aligning draws that differ by a symmetry of the model, so that they can be compared.

The symmetries are the numbering of the parts (label switching), the origin, and any reflection.
Parts are matched by solving a linear assignment problem on their Bhattacharyya coefficients. All
draws in this module are NumPy arrays whose leading axes are chain and draw.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from sharedparts.inference.symmetries import mirrored, reordered, shifted
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.trees import take
from sharedparts.model.parameters import Parameters
from sharedparts.model.structure import Structure

Floats = NDArray[np.floating]


def with_origin_fixed(draws: Draw, structure: Structure, corpus: Corpus) -> Draw:
    """Move the origin so that r averages zero over the images (of each category, if unshared).

    In a non-centred model r is not a site, so ζ is made to average zero instead.
    """
    if (origin := structure.origin) is None or not origin.free:
        return draws
    assert origin.categories is not None
    points = draws[origin.images or origin.categories]
    shift = points if structure.unshared else points.mean(axis=-2, keepdims=True)
    if structure.unshared and origin.images:
        members = np.eye(corpus.num_categories, dtype=points.dtype)[corpus.category_index].T
        shift = members / np.maximum(members.sum(axis=1, keepdims=True), 1) @ points
    return shifted(draws, origin, shift, corpus.category_index)


def with_frame_fixed(draws: Draw, structure: Structure, corpus: Corpus, pivot: int) -> Draw:
    """Fix the origin and the reflection of every draw.

    Each draw is reflected to agree with draw number `pivot` of its chain, and each chain to agree
    with chain 0.
    """
    if (mirror := structure.mirror) is not None:
        flips = draws[mirror.flip]
        within = np.mean(flips != flips[:, pivot, None], axis=-1) > 0.5
        across = np.mean(flips[:, pivot] != flips[0, pivot], axis=-1) > 0.5
        draws = mirrored(draws, mirror, within ^ across[:, None])
    return with_origin_fixed(draws, structure, corpus)


def renumbered(draws: Draw, orders: NDArray[np.intp], structure: Structure) -> Draw:
    """Return the draws with the parts of every latent site permuted by `orders`."""
    latent = {name: draws[name] for name in structure.latent}
    return draws | reordered(latent, orders, structure.dims, structure.copy_span)


class Profiles(NamedTuple):
    """The quantities by which parts are matched. The part is the last batch axis of each array."""

    users: Floats  # The part's weight in each category.
    words: Floats
    appearance: Floats  # The mean descriptor and marks, in standard deviations.
    mean: Floats
    cov: Floats

    def overlaps(self, other: Profiles) -> NDArray[np.float64]:
        """The Bhattacharyya coefficient of each pair of parts: 1 if alike, 0 if disjoint."""

        def roots(array: Floats) -> Floats:
            return np.sqrt(array / np.maximum(array.sum(axis=1, keepdims=True), 1e-30))

        ours, theirs = self.cov[:, None].astype(float), other.cov.astype(float)
        gaps = np.moveaxis(self.mean[:, None] - other.mean, -1, 0)
        precision, pooled = matrices.inverse((ours + theirs) / 2)
        volumes = (matrices.inverse(ours)[1] + matrices.inverse(theirs)[1]) / 4 - pooled / 2
        words = roots(self.words) @ roots(other.words).T
        users = roots(self.users) @ roots(other.users).T
        of_positions = np.exp(volumes - matrices.quadratic(precision, list(gaps)) / 8)
        of_appearance = np.exp(
            -scipy.spatial.distance.cdist(self.appearance, other.appearance, "sqeuclidean") / 8
        )
        return np.nan_to_num(
            words * of_appearance * users * of_positions, posinf=0
        )  # A chain may have broken down.

    def match(self, other: Profiles) -> NDArray[np.intp]:
        """Return, for each of these parts, the index of its best one-to-one match in `other`."""
        return scipy.optimize.linear_sum_assignment(self.overlaps(other), maximize=True)[1]


def match_parts(draws: Parameters, unshared: bool) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Match the parts across all draws and chains.

    Returns:
        The permutations that align the draws, and each part's smallest overlap between two chains.
        The permutations have the axes (chain, draw, part), or (chain, draw, category, part) if the
        parts are unshared.
    """
    sites = draws.by_role(unshared)
    weights, words = sites["part_weights"], sites.get("word_probs")
    batch = weights.shape if unshared else (*weights.shape[:-2], weights.shape[-1])
    appearance = np.zeros((*batch, 1))
    if words is None:
        sd = sites["descriptor_sd"]
        words, appearance = (
            appearance + 1,
            sites["descriptor_mean"] / sd.mean(tuple(range(sd.ndim - 1))),
        )
    if (of_marks := sites.get("mark_profile")) is not None:
        appearance = np.concatenate(
            [appearance, np.broadcast_to(of_marks, (*batch, of_marks.shape[-1]))], -1
        )
    mean, cov = sites.get("part_mean", np.zeros(1)), sites.get("part_cov", np.eye(1))
    size = mean.shape[-1]
    mean, cov = np.broadcast_to(mean, (*batch, size)), np.broadcast_to(cov, (*batch, size, size))
    if not unshared:
        return _match_bank(Profiles(weights.mT, words, appearance, mean, cov))
    profiles = Profiles(weights[..., None], words, appearance, mean, cov)
    banks = [_match_bank(take(profiles, np.s_[:, :, bank])) for bank in range(batch[2])]
    orders, agreements = zip(*banks, strict=True)
    return np.stack(orders, axis=2), np.stack(agreements)


def _match_bank(profiles: Profiles) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Align one set of parts, first within each chain and then between chains.

    Permuting whole chains in the second stage keeps each chain's own parts intact.
    """
    orders, pivots = zip(
        *(_match_chain(take(profiles, chain)) for chain in range(len(profiles.words))), strict=True
    )
    across = [pivots[0].match(pivot) for pivot in pivots]
    matched = [take(pivot, order) for pivot, order in zip(pivots, across, strict=True)]
    overlaps = [a.overlaps(b).diagonal() for a, b in itertools.combinations(matched, 2)]
    agreement = np.min(overlaps or [np.full(len(across[0]), np.nan)], axis=0)
    aligned = [within[:, order] for within, order in zip(orders, across, strict=True)]
    return np.stack(aligned), agreement


def _match_chain(draws: Profiles) -> tuple[NDArray[np.intp], Profiles]:
    """Match one chain's draws to a pivot, and return the permutations and the final pivot.

    The pivot starts as the last draw. It is replaced by the mean of a few matched draws, and then
    by the mean of all of them.
    """
    pivot, count = take(draws, -1), len(draws.words)
    for chosen in (np.arange(0, count, count // 20 + 1), np.arange(count)):
        orders = np.array([pivot.match(take(draws, index)) for index in chosen])
        pivot = Profiles(
            *(array[chosen[:, None], orders].mean(axis=0, dtype=float) for array in draws)
        )
    return orders, pivot
