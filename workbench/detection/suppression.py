"""From the many peaks around each object to one box."""

import numpy as np
from scipy.spatial import KDTree

from sharedparts.detection.scanning import Candidates

MOST_OVERLAP = 1 / 3  # Of the smaller box's area.
_NEAR_BEST = 0.25  # A peak within this share of a box's score has a say in its place and size.


def suppress(
    candidates: Candidates,
    lowest_score: float = -np.inf,
    most_overlap: np.ndarray | None = None,
    size_power: float = 0.0,
) -> Candidates:
    """The boxes that no better box of any category overlaps, best first, down to `lowest_score`.

    Each is averaged with the near-best peaks that it suppresses, which places it between scales.
    `most_overlap` is what each pair of categories is allowed. Where boxes compete, a score counts
    times its box's area to `size_power`.
    """
    gains = np.where(candidates.scores > 0, candidates.sizes.prod(axis=1) ** size_power, 1)
    order = np.argsort(-candidates.scores * gains, kind="stable")
    ranked, claims = candidates.take(order), (candidates.scores * gains)[order]
    categories, scores, centres, sizes = ranked
    tree, largest = KDTree(centres), sizes.max(initial=0)
    free, kept = np.ones(len(scores), bool), []
    for best in np.flatnonzero(scores >= lowest_score):
        if not free[best]:
            continue
        radius = (largest + sizes[best].max()) / 2
        near = np.array(tree.query_ball_point(centres[best], radius, p=np.inf))
        near = near[free[near]]
        shares = overlaps(centres[near], sizes[near], centres[best], sizes[best])
        pairs = categories[best], categories[near]
        free[near[shares > (MOST_OVERLAP if most_overlap is None else most_overlap[pairs])]] = False

        same = near[(shares > 0.8) & (categories[near] == categories[best])]
        weights = np.maximum(_NEAR_BEST - np.abs(claims[same] / claims[best] - 1), 0)
        centres[best] = np.average(centres[same], axis=0, weights=weights)
        sizes[best] += np.average(sizes[same] - sizes[best], axis=0, weights=weights)
        kept.append(best)
    return ranked.take(np.array(sorted(kept, key=lambda best: -scores[best]), int))


def overlaps(
    centres: np.ndarray, sizes: np.ndarray, other_centres: np.ndarray, other_sizes: np.ndarray
) -> np.ndarray:
    """The share of the smaller box that lies in both."""
    spans = (sizes + other_sizes) / 2 - np.abs(centres - other_centres)
    common = np.clip(spans, 0, np.minimum(sizes, other_sizes)).prod(axis=-1)
    return common / np.minimum(sizes.prod(axis=-1), other_sizes.prod(axis=-1))
