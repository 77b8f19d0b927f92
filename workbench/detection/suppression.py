"""Non-maximum suppression, which reduces the many peaks around an object to one box."""

import numpy as np
from scipy.spatial import KDTree

from sharedparts.detection.scanning import Candidates

MOST_OVERLAP = 1 / 3  # As a fraction of the smaller box's area.
# Peaks whose scores are within this fraction of a box's score are averaged into its position and
# size.
_NEAR_BEST = 0.25


def suppress(
    candidates: Candidates,
    lowest_score: float = -np.inf,
    most_overlap: np.ndarray | None = None,
    size_power: float = 0.0,
) -> Candidates:
    """Keep the boxes that no better box of any category overlaps too much, best first.

    Each kept box is averaged with the nearly as good peaks that it suppresses, which interpolates
    between the scales that were searched.

    Args:
        candidates: The scored boxes.
        lowest_score: The lowest score to keep.
        most_overlap: The overlap allowed for each pair of categories. None takes `MOST_OVERLAP`.
        size_power: When boxes compete, a positive score is multiplied by the box's area to this
            power.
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
    """Return the area of two boxes' intersection, as a fraction of the smaller box."""
    spans = (sizes + other_sizes) / 2 - np.abs(centres - other_centres)
    common = np.clip(spans, 0, np.minimum(sizes, other_sizes)).prod(axis=-1)
    return common / np.minimum(sizes.prod(axis=-1), other_sizes.prod(axis=-1))
