"""Simulation-based calibration and long Geweke tests of the exact samplers.

python benchmarks/calibration.py

The last rows are a sampler with a deliberately wrong conditional, which both checks must catch.
"""

from unittest import mock

import jax
import joint
import numpy as np
from scipy import stats

from sharedparts.inference import BlockedGibbs, CollapsedGibbs
from sharedparts.inference.gibbs.moves.gaussian import NormalConditional
from sharedparts.model import shared_parts

MODEL, PRIORS = shared_parts, joint.LEARNED
NUM_BURNT, NUM_DRAWS, THINNING = 3, 9, 12
# These depend on the numbering of the parts, which a short chain need not explore.
LABELLED = ("part_weights", "word_probs", "part_cov correlation")


def calibration(run, problem, replicates=500):
    """p-values for the uniformity of the truth's rank among draws (Talts et al., 2018)."""
    rng = np.random.default_rng(0)
    truth = joint.from_prior(rng, MODEL, PRIORS, replicates)
    parts, *data = joint.features_given(rng, truth)
    # Chains start from another draw of the prior, so that they know nothing of the truth.
    draw = joint.from_prior(rng, MODEL, PRIORS, replicates)
    found, ranks = joint.features_given(rng, draw)[0], 0
    true = joint.quantities(truth, (parts, *data))
    for index in range(NUM_BURNT + NUM_DRAWS):
        for _ in range(THINNING):
            draw, found = run(rng, problem, draw, (found, *data))
        if index >= NUM_BURNT:
            drawn = joint.quantities(draw, (found, *data))
            ranks += np.array([drawn[name] < true[name] for name in true], int)
    return {
        name: stats.chisquare(np.bincount(each, minlength=NUM_DRAWS + 1)).pvalue
        for name, each in zip(true, ranks, strict=True)
        if name not in LABELLED
    }


def report(name, kernel):
    run, problem = joint.runner(kernel(MODEL)), joint.problem_of(MODEL, PRIORS)
    p_values = calibration(run, problem)
    scores = joint.geweke(run, problem, MODEL, PRIORS, replicates=5000, steps=12)
    worst, least = max(scores, key=lambda key: abs(scores[key])), min(p_values, key=p_values.get)
    print(
        f"{name:24} Geweke: largest |z| of {len(scores)} is {abs(scores[worst]):.1f} ({worst}). "
        f"Calibration: smallest p of {len(p_values)} is {p_values[least]:.2g} ({least}).",
        flush=True,
    )


if __name__ == "__main__":
    report("collapsed", CollapsedGibbs)
    report("blocked", BlockedGibbs)
    right = NormalConditional.offset
    jax.clear_caches()
    with mock.patch.object(
        NormalConditional, "offset", lambda self, key: 0.7**0.5 * right(self, key)
    ):
        report("blocked, 0.7 R in eq. 9", BlockedGibbs)
