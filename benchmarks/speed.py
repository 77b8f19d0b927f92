"""Time a sweep of each kernel under `MCMC`, beside tomotopy's LDA and NUTS, on one core.

SHAREDPARTS_DATA=FOLDER python benchmarks/speed.py [--parts 32 256] [--simulated] [...]

The contenders take turns, so that they all meet the same load from the machine's other work.
"""

import argparse
import os
import time
from functools import partial

import jax
import numpy as np
import tomotopy
from caltech import keypoint_corpus
from numpyro.infer import MCMC

from sharedparts.inference import algorithms
from sharedparts.inference.gradient import coordinates
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, shared_parts, simulate
from sharedparts.model.call import ModelCall

GIBBS = ("blocked", "gibbs-em", "collapsed")


def under_mcmc(name, corpus, num_parts, num_sweeps, model=shared_parts, num_warmup=0):
    """A function that continues a run. Jitting it spares `MCMC` from compiling at every call."""
    kernel = algorithms()[name](model, search_rounds=0)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=num_sweeps, progress_bar=False)
    state = kernel.init(jax.random.key(0), num_warmup, None, (corpus, num_parts), {})

    @jax.jit
    def resume(state):
        mcmc.post_warmup_state = state
        mcmc.run(state.rng_key, corpus, num_parts)
        return mcmc.last_state, mcmc.get_samples(), mcmc.get_extra_fields()

    resume = resume.lower(state).compile()

    def advance():
        nonlocal state
        state, *_ = jax.block_until_ready(resume(state))

    for _ in range(num_warmup // num_sweeps):
        advance()
    sizes = resume.memory_analysis()
    advance.memory = sum(
        getattr(sizes, f"{x}_size_in_bytes") for x in ("argument", "output", "temp")
    )

    return advance, num_sweeps * corpus.num_features


def tomotopy_lda(corpus, num_parts, num_sweeps):
    model = tomotopy.LDAModel(k=num_parts, seed=0)
    model.optim_interval = 0
    for words in np.split(corpus.words, corpus.offsets[1:-1]):
        model.add_doc(words.astype(str).tolist())
    return partial(model.train, num_sweeps, workers=1), num_sweeps * corpus.num_features


def leapfrog(corpus, num_parts):
    """One gradient in float64. A NUTS draw takes up to 1,023 of them."""
    gradient = jax.jit(jax.grad(coordinates.potential, argnums=1))
    call = ModelCall(shared_parts, (corpus, num_parts), {})
    with jax.enable_x64():
        problem = read_problem(call, read_structure(call))
        position = problem.program.coordinates({})

    def advance():
        with jax.enable_x64():
            jax.block_until_ready(gradient(problem, position))

    return advance, corpus.num_features


def race(contenders, num_turns):
    """Each contender's nanoseconds per feature in every turn, after a turn to compile."""
    times = {name: [] for name in contenders}
    for _ in range(num_turns + 1):
        for name, (advance, num_features) in contenders.items():
            begun = time.process_time()
            advance()
            times[name].append((time.process_time() - begun) / num_features * 1e9)
    return {name: np.array(values[1:]) for name, values in times.items()}


def simulated_corpus():
    sizes = {"num_categories": 16, "images_per_category": 30, "features_per_image": 400}
    return simulate(num_parts=32, num_words=600, **sizes)[0]


def against_tomotopy(corpus, num_parts, names):
    num_sweeps = max(2, 512 // num_parts)
    contenders = {"tomotopy": tomotopy_lda(corpus, num_parts, num_sweeps)}
    contenders |= {name: under_mcmc(name, corpus, num_parts, num_sweeps) for name in names}
    if num_parts <= 64:  # The gradient holds several features × parts arrays.
        contenders["nuts, one gradient"] = leapfrog(corpus, num_parts)
    times = race(contenders, num_turns=21)
    # On a shared machine, other work slows the vectorised samplers more than it slows tomotopy.
    # The fastest turn is the nearest to what an idle machine gives.
    for summary, title in ((np.median, "median"), (np.min, "fastest")):
        print(f"{num_parts} parts, {title} turn")
        for name, each in times.items():
            ratio = summary(each) / summary(times["tomotopy"])
            print(f"  {name:20}{summary(each):7.0f} ns per feature {ratio:6.2f} × tomotopy")


def scaling(corpus, names):
    """A quarter of the corpus, and then ten times its features, images, words, parts or draws."""
    base = corpus[::4]
    pieces = [np.split(array, base.offsets[1:-1]) for array in (base.words, base.positions)]
    longer = [[np.concatenate([piece] * 10) for piece in each] for each in pieces]
    finer = [10 * words + np.arange(len(words)) % 10 for words in pieces[0]]
    cases = {
        "base": (base, 32, 4),
        "features": (Corpus.from_arrays(*longer, base.labels, base.num_words), 32, 4),
        "images": (base[np.tile(np.arange(len(base)), 10)], 32, 4),
        "words": (Corpus.from_arrays(finer, pieces[1], base.labels, 10 * base.num_words), 32, 4),
        "parts": (base, 320, 4),
        "draws": (base, 32, 40),
    }
    print(f"base: {base}, 32 parts. Ten times as many cost this much more time (and memory):")
    for name in names:
        runs = {case: under_mcmc(name, *size)[0] for case, size in cases.items()}
        turns = race({case: (run, 1) for case, run in runs.items()}, 3)
        times = {case: np.median(values) for case, values in turns.items()}
        costs = (
            f"{case} {times[case] / times['base']:.1f} ({run.memory / runs['base'].memory:.1f})"
            for case, run in runs.items()
        )
        print(f"  {name}:", ", ".join(list(costs)[1:]), flush=True)


def first_draw(corpus, name, num_parts):
    begun = time.perf_counter(), time.process_time()
    mcmc = MCMC(algorithms()[name](shared_parts), num_warmup=0, num_samples=1, progress_bar=False)
    mcmc.run(jax.random.key(0), corpus, num_parts)
    jax.block_until_ready(mcmc.get_samples())
    wall, cpu = time.perf_counter() - begun[0], time.process_time() - begun[1]
    print(f"{name}: first draw after {wall:.1f} s, and {cpu:.1f} s of CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, nargs="*", default=[32])
    parser.add_argument(
        "--scaling", nargs="*", choices=GIBBS, help="these kernels at 10 × the size"
    )
    parser.add_argument("--first-draw", choices=GIBBS, help="only time this one's first draw")
    parser.add_argument("--simulated", action="store_true", help="in place of caltech16")
    parser.add_argument("--samplers", nargs="*", choices=GIBBS, default=GIBBS)
    options = parser.parse_args()
    corpus = simulated_corpus() if options.simulated else keypoint_corpus()
    print(corpus, "JAX", jax.__version__)
    if options.first_draw:
        first_draw(corpus, options.first_draw, options.parts[0])
        raise SystemExit
    # JAX has not started its threads yet, so they inherit this.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for num_parts in options.parts:
        against_tomotopy(corpus, num_parts, options.samplers)
    if options.scaling is not None:
        scaling(corpus, options.scaling or GIBBS)
