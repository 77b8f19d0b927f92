"""Every algorithm on an accelerator, and the blocked sampler's speed there.

python benchmarks/gpu.py
"""

import time

import jax
import numpy as np
from numpyro.infer import MCMC

from sharedparts.inference import BlockedGibbs, algorithms
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, log_likelihood, shared_parts, simulate
from sharedparts.model.call import ModelCall

NUM_SWEEPS = 50


def check_algorithms():
    corpus, truth = simulate(images_per_category=3, features_per_image=30)
    print(f"planted parameters: {own_fit(corpus, truth):.3f} nats per feature")
    for name, algorithm in algorithms().items():
        mcmc = MCMC(algorithm(shared_parts), num_warmup=50, num_samples=10, progress_bar=False)
        mcmc.run(jax.random.key(0), corpus, 4)
        print(f"{name}: {own_fit(corpus, mcmc.get_samples()):.3f} nats per feature", flush=True)


def own_fit(corpus, sites):
    scores = log_likelihood(corpus, sites)[np.arange(len(corpus)), corpus.category_index]
    return scores.sum() / corpus.num_features


def large_corpus(num_images=3000, length=1000):
    rng = np.random.default_rng(0)
    words = rng.integers(600, size=(num_images, length))
    positions = rng.uniform(-0.5, 0.5, (num_images, length, 2))
    return Corpus.from_arrays(words, positions, np.arange(num_images) % 100, 600)


def time_blocked(corpus, num_parts):
    kernel, args = BlockedGibbs(shared_parts), (corpus, num_parts)
    problem = read_problem(call := ModelCall(shared_parts, args, {}), read_structure(call))
    run = jax.jit(lambda p, s: jax.lax.fori_loop(0, NUM_SWEEPS, lambda _, s: kernel.step(p, s), s))
    state = jax.block_until_ready(run(problem, kernel.init(jax.random.key(0), 0, None, args, {})))
    begun = time.perf_counter()
    state = jax.block_until_ready(run(problem, state))
    each = (time.perf_counter() - begun) / NUM_SWEEPS / corpus.num_features
    print(f"{num_parts} parts: {each * 1e9:.2f} ns per feature, log joint {state.log_joint:.4g}")


if __name__ == "__main__":
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    corpus = large_corpus()
    print(corpus)
    for num_parts in (32, 256):
        time_blocked(corpus, num_parts)
    check_algorithms()
