"""Telling optima apart by their parts, and remembering the good ones that a search has met.

An optimum is represented by the responsibilities of a fixed sample of *probe* features. The same
can be computed for a draw of any model, so the two can be compared whatever the model's sites are.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import scipy
from jaxtyping import Float

Probed = Float[np.ndarray, "probe part"]

# Two versions of a part agree if their Bhattacharyya coefficient is at least this.
AGREEMENT = 0.9
# A part with less than this fraction of an equal share has too few features to be matched.
MINOR_SHARE = 0.1
# An optimum within this many nats of the best may hold a fair share of the posterior.
CLOSE = 3.0
_MOST_KEPT = 6


def similarity(first: Probed, second: Probed) -> float:
    """Return how alike two sets of parts are, from 0 to 1, whatever their numbering."""
    shared = np.sqrt(first).T @ np.sqrt(second)
    return shared[scipy.optimize.linear_sum_assignment(shared, maximize=True)].sum() / len(first)


def have_same_parts(first: Probed, second: Probed) -> bool:
    """Whether every part of each optimum, except the minor ones, has a match in the other."""
    sizes = first.sum(axis=0), second.sum(axis=0)
    overlaps = np.sqrt(first).T @ np.sqrt(second) / np.sqrt(np.outer(*sizes) + 1e-20)
    rows, columns = scipy.optimize.linear_sum_assignment(overlaps, maximize=True)
    least = MINOR_SHARE * len(first) / np.count_nonzero(sizes[0])
    is_minor = np.maximum(sizes[0][rows], sizes[1][columns]) < least
    return bool(np.all(is_minor | (overlaps[rows, columns] >= AGREEMENT)))


def probes_of(used: np.ndarray) -> np.ndarray:
    """Choose probes among the features that are not padding, whatever order those are in."""
    return np.resize(np.random.default_rng(0).permutation(int(used.sum())), min(len(used), 2000))


class Optima:
    """The optima with distinct parts that are close to the best one so far.

    Attributes:
        kept: The score and the probes' responsibilities of each, best first.
    """

    def __init__(self, met: Iterable[tuple[float, Probed]] = ()) -> None:
        self.kept: list[tuple[float, Probed]] = []
        for score, probed in met:
            self.add(score, probed)

    def is_rival(self, score: float, probed: Probed) -> bool:
        """Whether an optimum scores at least nearly as well as the best, and has new parts."""
        return self._is_close(score) and not any(have_same_parts(probed, x) for _, x in self.kept)

    def add(self, score: float, probed: Probed) -> None:
        if not self._is_close(score):
            return
        same = [have_same_parts(probed, other) for _, other in self.kept]
        if any(other >= score for other, _ in itertools.compress(self.kept, same)):
            return
        others = (each for each, is_same in zip(self.kept, same, strict=True) if not is_same)
        ranked = sorted([(score, probed), *others], key=lambda each: -each[0])[:_MOST_KEPT]
        self.kept = [each for each in ranked if each[0] > ranked[0][0] - CLOSE]

    def _is_close(self, score: float) -> bool:
        return score > (self.kept[0][0] - CLOSE if self.kept else -np.inf)


def record_of(banks: Sequence[tuple[np.ndarray, Sequence[Optima]]]) -> dict[str, np.ndarray]:
    """Summarise the searches as arrays that a run can keep.

    Args:
        banks: For each set of parts, its probes' indices in the corpus and each chain's optima.

    Returns:
        For each chain, the `nats_behind` of its search and whether it `reached` the best mode. For
        each optimum that has a close rival, its `bank`, its `optimum_nats` behind the best, its
        `probes` and their `responsibilities`.
    """
    behind, reached, rows = [], [], []
    for bank, (probes, chains) in enumerate(banks):
        kept = Optima(each for chain in chains for each in chain.kept).kept
        (best, parts), firsts = kept[0], [chain.kept[0] for chain in chains]
        behind.append([best - score for score, _ in firsts])
        reached.append([best - x < CLOSE and have_same_parts(parts, own) for x, own in firsts])
        rows += [(bank, best - score, probes, probed) for score, probed in kept if len(kept) > 1]
    names = "bank", "optimum_nats", "probes", "responsibilities"
    found = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=False))
    return found | {"nats_behind": np.sum(behind, axis=0), "reached": np.all(reached, axis=0)}
