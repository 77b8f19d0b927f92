"""The draws and estimates that a run keeps, thinned to stay within a limit on memory.

The thinning interval, or stride, is always a power of two. Whatever a long run would keep of its
early draws has therefore also been kept by a shorter run. Extending a run thus gives the same
result as running for longer in the first place.

Θ̂ is the point estimate of the parameters given the assignments (see gibbs/estimates.py).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.model.call import Draw
from sharedparts.model.numerics.trees import stacked

# At least this many draws per chain are allowed, however much memory they take.
_FEWEST_KEPT = 4
_LARGE_TABLE = 100_000


class Plan(NamedTuple):
    """The length of a run, and the rules for what to keep of it.

    Attributes:
        num_chains: The number of chains.
        num_warmup: The number of warm-up iterations per chain.
        num_samples: The number of iterations per chain after the warm-up.
        draws_bytes: The memory allowed for the kept draws of all chains, in bytes.
        averages: Whether Θ̂ is averaged over all draws, instead of being kept for a few.
        most_draws: The most draws to keep per chain, whatever memory they take.
    """

    num_chains: int
    num_warmup: int
    num_samples: int
    draws_bytes: float
    averages: bool
    most_draws: int | None = None

    @property
    def num_iterations(self) -> int:
        return self.num_warmup + self.num_samples

    @property
    def estimate_stride(self) -> int:
        """The largest power of two below `num_samples`, or 1 if there is none.

        Θ̂ is kept after this many draws, and after the last draw.
        """
        return 2 ** max((self.num_samples - 1).bit_length() - 1, 0)

    def draw_stride(self, bytes_per_draw: int) -> int:
        """Return the smallest power of two by which thinning keeps the draws within memory."""
        most, stride = max(self.draws_bytes // (self.num_chains * bytes_per_draw), _FEWEST_KEPT), 1
        while self.num_samples // stride > min(most, self.most_draws or most):
            stride *= 2
        return stride

    def keeps_estimate(self, iteration: int) -> bool:
        """Return whether to keep Θ̂ at this iteration.

        It is kept at every power of two from `estimate_stride` on. That can include the last draw,
        whose estimate a later extension of the run may need.
        """
        number = iteration - self.num_warmup
        return number >= self.estimate_stride and number.bit_count() == 1

    def next_stop(self, iteration: int) -> int:
        """Return the next iteration at which sampling must pause, to compute Θ̂ or to finish."""
        if self.averages:
            return max(iteration, self.num_warmup) + 1
        stop = self.num_warmup + self.estimate_stride
        return stop if iteration < stop else self.num_iterations


class History(NamedTuple):
    """What has been kept of a run, before any relabelling of the parts.

    Arrays of draws and statistics have the leading axes (chain, draw).

    Attributes:
        iteration: The number of iterations run so far, including the warm-up.
        float64: Whether the run uses double precision.
        blocks: The kept draws, in consecutive blocks that `draws` concatenates.
        numbers: The index of each kept draw, counted from 0 after the warm-up.
        stats: The sampler's statistics at every iteration, including the warm-up.
        estimates: Each chain's Θ̂, keyed by iteration.
        estimate_sums: The running sum of Θ̂. It is empty unless the plan averages.
        state: The arrays of each chain's last state, by name.
        search: The record of the chains' searches for the best mode, if there were any.
    """

    iteration: int
    float64: bool
    blocks: tuple[Draw, ...]
    numbers: NDArray[np.int64]
    stats: Draw
    estimates: dict[int, Draw]
    estimate_sums: Draw
    state: Draw
    search: Draw

    @classmethod
    def empty(cls, plan: Plan, draws: Draw, stats: Draw, float64: bool, search: Draw) -> History:
        """Return an empty history. `draws` and `stats` have length 0 and only supply shapes."""
        draws, stats = stacked([draws] * plan.num_chains), stacked([stats] * plan.num_chains)
        return cls(0, float64, (draws,), np.zeros(0, np.int64), stats, {}, {}, {}, search)

    def draws(self) -> Draw:
        """Return all kept draws, as one array per site."""
        return _joined(self.blocks)

    def plus(self, plan: Plan, draws: Sequence[Draw], stats: Sequence[Draw]) -> History:
        """Return the history with more iterations appended, given their records per chain."""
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
        """Return the history with Θ̂ recorded at the current iteration."""
        return self._replace(estimates=self.estimates | {self.iteration: estimates})

    def plus_to_sums(self, estimates: Draw) -> History:
        """Return the history with Θ̂ added to the running sums."""
        sums = {name: self.estimate_sums.get(name, 0) + x for name, x in estimates.items()}
        return self._replace(estimate_sums=sums)

    def thinned_for(self, plan: Plan) -> History:
        """Drop the draws and estimates that a run with this longer plan would not have kept."""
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
    """Round a large table of probabilities to eight significant bits, to save disk space.

    The rounded table takes a third of the space in a file. The rounding error is at most 0.4%, far
    less than the posterior's spread. The largest entry of each probability vector is adjusted so
    that the vector still sums to 1. A small table is returned unchanged.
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
