"""Effective draws per second of the exact Gibbs kernels and of NUTS, where all of them converge.

python benchmarks/efficiency.py

The figure is the smallest bulk ESS over all parameters, after relabelling, divided by the CPU time
of the kept draws. Compiling and warm-up are left out, which favours NUTS. So does float32, which is
faster than float64 and suffices at this size.
"""

import time

import arviz_stats
import jax
import numpy as np

from sharedparts.inference import algorithms
from sharedparts.inference.posterior.datatree import posterior_tree
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, shared_parts, simulate
from sharedparts.model.call import ModelCall

CORPUS, _ = simulate(
    num_categories=4, num_parts=6, num_words=30, images_per_category=12, features_per_image=104
)
ARGS = CORPUS, 6, Priors(alpha=1.0, beta=0.5, part_cov_scale=0.15, reference_cov_scale=0.3)
NUM_CHAINS, CHUNK, WARMUP_CHUNKS, KEPT_CHUNKS = 2, 100, 3, 6


def measure(name):
    kernel, call = algorithms()[name](shared_parts), ModelCall(shared_parts, ARGS, {})

    @jax.jit
    def chunk(state):
        def advance(state, _):
            state = kernel.sample(state, ARGS, {})
            draw = kernel.postprocess_fn(ARGS, {})(getattr(state, kernel.sample_field))
            return state, (draw, getattr(state, "diverging", 0), getattr(state, "num_steps", 1))

        return jax.lax.scan(advance, state, length=CHUNK)

    seconds, kept = 0.0, []
    for chain in range(NUM_CHAINS):
        state = kernel.init(jax.random.key(chain), CHUNK * WARMUP_CHUNKS, None, ARGS, {})
        for index in range(WARMUP_CHUNKS + KEPT_CHUNKS):
            begun = time.process_time()
            state, output = jax.block_until_ready(chunk(state))
            if index >= WARMUP_CHUNKS:
                seconds += time.process_time() - begun
                kept.append(output)
    draws, divergences, steps = jax.tree.map(
        lambda *parts: np.concatenate(parts).reshape(NUM_CHAINS, -1, *parts[0].shape[1:]), *kept
    )
    tree = posterior_tree(call, read_structure(call), draws, {})
    ess = min(float(site.min()) for site in arviz_stats.ess(tree).data_vars.values())
    r_hat = max(float(site.max()) for site in arviz_stats.rhat(tree).data_vars.values())
    print(
        f"{name:10}{seconds:7.2f} s, ESS {ess:4.0f}, R-hat {r_hat:.3f}, {ess / seconds:7.1f} a "
        f"second, {divergences.sum()} divergences, {steps.mean():.0f} steps a draw",
        flush=True,
    )
    return ess / seconds


if __name__ == "__main__":
    print(CORPUS, "JAX", jax.__version__)
    rates = {name: measure(name) for name in ("blocked", "collapsed", "nuts")}
    print({name: f"{rate / rates['nuts']:.0f} × NUTS" for name, rate in rates.items()})
