"""What a run keeps of its chains, within a bound on memory.

Draws and point estimates are kept at strides that are powers of two. So what a short run kept
includes all that a longer one would keep of those draws, and extending equals running on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.call import Draw
from sharedparts.model.numerics.plane import stacked

_FEWEST_KEPT = 4  # However large a draw is.
_LARGE_TABLE = 100_000


class Plan(NamedTuple):
    num_chains: int
    num_warmup: int
    num_samples: int
    draws_bytes: float
    averages: bool  # Whether Θ̂ is summed over all draws.

    @property
    def num_iterations(self) -> int:
        return self.num_warmup + self.num_samples

    @property
    def estimate_stride(self) -> int:
        """Θ̂ is kept at the largest power of two before the last draw, and at the last."""
        return 2 ** max((self.num_samples - 1).bit_length() - 1, 0)

    def draw_stride(self, bytes_per_draw: int) -> int:
        most, stride = max(self.draws_bytes // (self.num_chains * bytes_per_draw), _FEWEST_KEPT), 1
        while self.num_samples // stride > most:
            stride *= 2
        return stride

    def keeps_estimate(self, iteration: int) -> bool:
        """Every power of two is taken, since an extended run may want the present last draw."""
        number = iteration - self.num_warmup
        return number >= self.estimate_stride and number.bit_count() == 1

    def next_stop(self, iteration: int) -> int:
        """The next iteration at which a chunk must end."""
        if self.averages:
            return max(iteration, self.num_warmup) + 1
        stop = self.num_warmup + self.estimate_stride
        return stop if iteration < stop else self.num_iterations


class History(NamedTuple):
    """Draws as sampled. Arrays are chain × draw × ..., in blocks that are joined when needed."""

    iteration: int
    float64: bool
    blocks: tuple[Draw, ...]
    numbers: NDArray[np.int64]  # Of the kept draws, counted from 0 after warm-up.
    stats: Draw  # Of every iteration, warm-up included.
    estimates: dict[int, Draw]  # Θ̂ of each chain, by iteration.
    estimate_sums: Draw  # Empty unless the plan averages.
    state: Draw  # The leaves of each chain's last state, by name.

    @classmethod
    def empty(cls, plan: Plan, draws: Draw, stats: Draw, float64: bool) -> History:
        """`draws` and `stats` have no rows, and only give the names and shapes."""
        draws, stats = stacked([draws] * plan.num_chains), stacked([stats] * plan.num_chains)
        return cls(0, float64, (draws,), np.zeros(0, np.int64), stats, {}, {}, {})

    def draws(self) -> Draw:
        return _joined(self.blocks)

    def plus(self, plan: Plan, draws: Sequence[Draw], stats: Sequence[Draw]) -> History:
        """With one more chunk from each chain."""
        count = len(next(iter(draws[0].values())))
        numbers = self.iteration - plan.num_warmup + np.arange(count)
        kept = (numbers >= 0) & ((numbers + 1) % self._stride(plan) == 0)
        block = {name: values[:, kept] for name, values in stacked(draws).items()}
        return self._replace(
            iteration=self.iteration + count,
            blocks=(*self.blocks, block) if kept.any() else self.blocks,
            numbers=np.concatenate([self.numbers, numbers[kept]]),
            stats=_joined([self.stats, stacked(stats)]),
        )

    def plus_estimates(self, estimates: Draw) -> History:
        return self._replace(estimates=self.estimates | {self.iteration: estimates})

    def plus_to_sums(self, estimates: Draw) -> History:
        sums = {name: self.estimate_sums.get(name, 0) + x for name, x in estimates.items()}
        return self._replace(estimate_sums=sums)

    def thinned_for(self, plan: Plan) -> History:
        """Without what a run of this longer plan would not have kept."""
        kept = (self.numbers + 1) % self._stride(plan) == 0
        return self._replace(
            blocks=({name: values[:, kept] for name, values in self.draws().items()},),
            numbers=self.numbers[kept],
            estimates={at: each for at, each in self.estimates.items() if plan.keeps_estimate(at)},
        )

    def _stride(self, plan: Plan) -> int:
        sites = self.blocks[0].values()
        return plan.draw_stride(sum(x.itemsize * int(np.prod(x.shape[2:])) for x in sites))


def coarsened(probabilities: NDArray[np.floating]) -> NDArray[np.floating]:
    """A large table with eight bits of each entry, which a file holds in a third of the space.

    That is within 0.4%, far inside the posterior's spread. A row's largest entry keeps the sum 1.
    """
    if math.prod(probabilities.shape[1:]) < _LARGE_TABLE:
        return probabilities
    fractions, powers = np.frexp(probabilities)
    rounded = np.ldexp(np.round(256 * fractions), powers - 8)
    largest = probabilities.argmax(-1)[..., None]
    np.put_along_axis(rounded, largest, 0, axis=-1)
    np.put_along_axis(rounded, largest, 1 - rounded.sum(-1, float, keepdims=True), axis=-1)
    return rounded


def _joined(blocks: Sequence[Draw]) -> Draw:
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
