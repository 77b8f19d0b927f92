"""How far Gibbs/EM lies from the exact posterior, and its two schedules on real photos.

python benchmarks/approximation.py
SHAREDPARTS_DATA=FOLDER python benchmarks/approximation.py --schedules
"""

import sys
import time

import jax
import numpy as np
from arviz_stats.base import array_stats
from caltech import keypoint_corpus

from sharedparts.inference import BlockedGibbs, CollapsedGibbsEM
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.posterior.alignment import with_origin_fixed
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, log_likelihood, shared_parts, simulate
from sharedparts.model.call import ModelCall

PRIORS = Priors(alpha=1.0, beta=0.5, part_cov_dof=6, part_cov_scale=0.4, reference_cov_scale=0.3)


@jax.jit(static_argnums=(0, 3))
def run(kernel, problem, state, num_sweeps):
    def advance(state, _):
        state = kernel.step(problem, state)
        return state, state.draw

    return jax.lax.scan(advance, state, length=num_sweeps)


def summaries(kernel, corpus, parts):
    """Draws of each site, from the true assignments so that the parts' numbers agree."""
    args = corpus, 4, PRIORS
    state = kernel.init(jax.random.key(0), 0, {"assignments": parts}, args, {})
    _, draws = run(
        kernel,
        read_problem(call := ModelCall(shared_parts, args, {}), read_structure(call)),
        state,
        6000,
    )
    draws = with_origin_fixed(jax.device_get(draws), state.structure, corpus)
    return {name: value[200:].reshape(5800, -1).astype(float) for name, value in draws.items()}


def distances():
    print("Per site: root mean square gap of means in posterior sds (its noise), ratio of sds")
    for num_images, length in [(4, 10), (10, 20), (20, 80)]:
        corpus, truth = simulate(
            images_per_category=num_images, features_per_image=length, part_sd=0.35
        )
        exact, paper = (
            summaries(kernel(shared_parts), corpus, truth["assignments"])
            for kernel in (BlockedGibbs, CollapsedGibbsEM)
        )
        print(corpus)
        for name in ("part_weights", "word_probs", "part_mean", "part_cov", "reference"):
            sd = exact[name].std(axis=0)
            gaps = (paper[name].mean(axis=0) - exact[name].mean(axis=0)) / sd
            errors = [array_stats.mcse(each[name][None], 0, 1) / sd for each in (exact, paper)]
            gap, noise = (np.sqrt(np.mean(values**2)) for values in (gaps, np.hypot(*errors)))
            ratio = np.mean(paper[name].std(axis=0) / sd)
            print(f"  {name:14}{gap:.2f} ({noise:.2f})  {ratio:.2f}", flush=True)


def schedules():
    train, test = keypoint_corpus().subsample(images_per_category=12).split(0.25)
    args = train, 32, Priors(alpha=1.0, beta=0.2, part_cov_dof=6, part_cov_scale=0.03)
    problem = read_problem(call := ModelCall(shared_parts, args, {}), read_structure(call))
    print(train, "and held out", test)
    for schedule in ("image", "feature"):
        kernel, scores = CollapsedGibbsEM(shared_parts, schedule=schedule), []
        for seed in range(4):
            state, begun = kernel.init(jax.random.key(seed), 0, None, args, {}), time.process_time()
            state, _ = jax.block_until_ready(run(kernel, problem, state, 100))
            each = (time.process_time() - begun) / 100 / train.num_features * 1e9
            point = estimate(problem, state.assignments, state.draw, state.reference_posterior)
            own = log_likelihood(test, point)[np.arange(len(test)), test.category_index]
            scores.append(own.sum() / test.num_features)
        print(
            f"{schedule:8} held-out {np.mean(scores):.4f} ± {np.std(scores, ddof=1) / 2:.4f} nats "
            f"per feature over 4 seeds, {each:.0f} ns per feature"
        )


if __name__ == "__main__":
    schedules() if "--schedules" in sys.argv else distances()
