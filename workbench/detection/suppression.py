"""From the many peaks around each object to one box."""

import numpy as np
from scipy.spatial import KDTree

from sharedparts.detection.scanning import Candidates

MOST_OVERLAP = 1 / 3  # Of the smaller box's area.
_NEAR_BEST = 0.25  # A peak within this share of a box's score has a say in its place and size.


def suppress(candidates: Candidates, lowest_score: float = -np.inf) -> Candidates:
    """The boxes that no better box of any category overlaps, best first, down to `lowest_score`.

    Each is averaged with the near-best peaks that it suppresses, which places it between scales.
    """
    ranked = candidates.take(np.argsort(-candidates.scores, kind="stable"))
    categories, scores, centres, sizes = ranked
    tree, largest = KDTree(centres), sizes.max(initial=0)
    free, kept = np.ones(len(scores), bool), []
    for best in range(np.count_nonzero(scores >= lowest_score)):
        if not free[best]:
            continue
        radius = (largest + sizes[best].max()) / 2
        near = np.array(tree.query_ball_point(centres[best], radius, p=np.inf))
        near = near[free[near]]
        overlaps = _overlaps(ranked.take(near), best=ranked.take(np.array([best])))
        free[near[overlaps > MOST_OVERLAP]] = False

        same = near[(overlaps > 0.8) & (categories[near] == categories[best])]
        weights = np.maximum(_NEAR_BEST - np.abs(scores[same] / scores[best] - 1), 0)
        centres[best] = np.average(centres[same], axis=0, weights=weights)
        sizes[best] += np.average(sizes[same] - sizes[best], axis=0, weights=weights)
        kept.append(best)
    return ranked.take(np.array(kept, int))


def _overlaps(others: Candidates, best: Candidates) -> np.ndarray:
    """The share of the smaller box that lies in both."""
    spans = (others.sizes + best.sizes) / 2 - np.abs(others.centres - best.centres)
    common = np.clip(spans, 0, np.minimum(others.sizes, best.sizes)).prod(axis=1)
    return common / np.minimum(others.sizes.prod(axis=1), best.sizes.prod(axis=1))
