"""How often a chain finds planted parts from the default start, and from random assignments.

python benchmarks/recovery.py

A chain succeeds if, after 100 blocked sweeps, 98% of the features are in their true parts.
"""

import itertools

import jax
import layouts
import numpy as np
from scipy.optimize import linear_sum_assignment

from sharedparts.inference import BlockedGibbs
from sharedparts.inference.problem import read_problem
from sharedparts.model import Priors, shared_parts
from sharedparts.model.call import ModelCall

KERNEL, NUM_SEEDS = BlockedGibbs(shared_parts), 5


@jax.jit
def swept(problem, state):
    return jax.lax.fori_loop(0, 100, lambda _, state: KERNEL.step(problem, state), state)


def successes(layout, num_parts, shift_sd, beta, seed):
    corpus, truth = layouts.planted(layout, num_parts, shift_sd, seed, beta=beta)
    priors = Priors(alpha=1.0, beta=min(beta, 5), part_cov_dof=6, part_cov_scale=0.07)
    args = corpus, num_parts, priors, shift_sd > 0
    at_random = {"assignments": np.random.default_rng(seed).integers(num_parts, size=len(truth))}
    for given in (None, at_random):
        state = KERNEL.init(jax.random.key(seed), 0, given, args, {})
        state = swept(read_problem(ModelCall(shared_parts, args, {}), state.structure), state)
        table = np.zeros((num_parts, num_parts))
        np.add.at(table, (truth, np.asarray(state.assignments)), 1)
        yield table[linear_sum_assignment(table, maximize=True)].sum() >= 0.98 * len(truth)


if __name__ == "__main__":
    print(f"Of {NUM_SEEDS} corpora in each layout {layouts.LAYOUTS}: default start | random start")
    for num_parts, shift_sd in [(4, 1.0), (10, 0.0), (10, 0.3), (10, 1.0)]:
        for words, beta in {"differ": 0.3, "alike": 100.0}.items():
            cases = itertools.product(layouts.LAYOUTS, range(NUM_SEEDS))
            found = [list(successes(name, num_parts, shift_sd, beta, seed)) for name, seed in cases]
            default, random = np.reshape(found, (-1, NUM_SEEDS, 2)).sum(axis=1).T
            print(f"{num_parts:2} parts, shifts {shift_sd}, words {words:6}", default, "|", random)
