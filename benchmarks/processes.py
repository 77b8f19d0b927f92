"""The blocked sampler on ten million features, in one process and divided between two.

python benchmarks/processes.py [--images 10000] [--parts 32]

Each process has one core. The figures are its peak memory and the wall time of a sweep. All runs
begin from the same state, so the statistics of their first sweeps should agree.

Much of a process's memory goes to its libraries and to compiling, whatever the size of the corpus.
A run on 100 images measures that, so that the memory that the data add can be reported too.
"""

import argparse
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LENGTH, NUM_SWEEPS, FEW_IMAGES = 1000, 8, 100
# The number of processes, and whether each has only its own features.
CASES = {
    "one process": (1, False),
    "two processes, each given the whole corpus": (2, False),
    "two processes, each given its own features": (2, True),
}


def corpus_with_features_of(own, num_images):
    from sharedparts.model import Corpus

    words, positions = [], []
    for image in range(num_images):
        rng, length = np.random.default_rng(image), LENGTH * (image in own)
        words.append(rng.integers(600, size=length, dtype=np.int32))
        positions.append(rng.uniform(-0.5, 0.5, (length, 2)))
    return Corpus.from_arrays(words, positions, np.arange(num_images) % 100, 600)


def run(case, rank, address, path, options):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    import jax
    from numpyro.infer import MCMC

    from sharedparts.inference import BlockedGibbs
    from sharedparts.model import shared_parts
    from sharedparts.model.call import ModelCall

    count, is_partial = CASES[case]
    if count > 1:
        jax.distributed.initialize(address, count, rank, coordinator_bind_address=address)
    images = np.array_split(np.arange(options.images), count)[rank]
    corpus = corpus_with_features_of(
        {*images} if is_partial else range(options.images), options.images
    )
    kernel = BlockedGibbs(
        shared_parts, mesh=jax.make_mesh((count,), ("images",)) if count > 1 else None
    )
    mcmc = MCMC(kernel, num_warmup=0, num_samples=2, progress_bar=False)
    mcmc.run(jax.random.key(0), corpus, options.parts)
    jax.block_until_ready(mcmc.get_samples())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    args = corpus, options.parts
    state = kernel.init(jax.random.key(0), 0, None, args, {})
    problem = kernel.first_problem(ModelCall(shared_parts, args, {}), state.structure)
    step = jax.jit(kernel.step)
    state = step(problem, state)
    statistics = jax.jit(type(problem).statistics)(problem, state.draw, state.assignments)
    state = jax.block_until_ready(step(problem, state))  # Any compiling is now over.
    began = time.perf_counter()
    for _ in range(NUM_SWEEPS):
        state = jax.block_until_ready(step(problem, state))
    seconds = (time.perf_counter() - began) / NUM_SWEEPS
    np.savez(path, peak=peak, seconds=seconds, words=statistics.word_counts, sums=statistics.sums)


def launch(case, num_images, folder):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    paths = [folder / f"{rank}.npz" for rank in range(CASES[case][0])]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, *sys.argv, "--images", str(num_images), "--worker", case]
    workers = [
        subprocess.Popen([*command, str(n), address, x], env=env) for n, x in enumerate(paths)
    ]
    if [worker.wait() for worker in workers] != [0] * len(workers):
        raise SystemExit(f"A process failed: {case}.")
    return [dict(np.load(path)) for path in paths]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--parts", type=int, default=32)
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        case, rank, address, path = options.worker
        run(case, int(rank), address, path, options)
        raise SystemExit
    with tempfile.TemporaryDirectory() as folder:
        fixed = launch("one process", FEW_IMAGES, Path(folder))[0]["peak"]
    print(f"one process with {FEW_IMAGES} images: {fixed:.0f} MB")
    alone = None
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            results = launch(case, options.images, Path(folder))
        found, alone = results[0], alone or results[0]
        peak, moved = max(x["peak"] for x in results), np.abs(found["words"] - alone["words"]).sum()
        gap = np.abs(found["sums"] - alone["sums"]).sum() / np.abs(alone["sums"]).sum()
        print(
            f"{case}: {peak:.0f} MB ({peak / alone['peak']:.2f} of one process's, and",
            f"{(peak - fixed) / (alone['peak'] - fixed):.2f} of what the data add to it),",
            f"{found['seconds']:.3f} s per sweep",
            f"({alone['seconds'] / found['seconds']:.2f} times as fast); {moved / 2:.0f}",
            f"word counts moved, and the other sums differ by {gap:.1e}",
            flush=True,
        )
