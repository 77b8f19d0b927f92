"""How long a table's answer takes, beside other programs. Name the studies.

python benchmarks/answers.py curves sweep draws scaling

Times are CPU seconds. Each point of `curves` comes from a new process, so it includes compiling.
"""

import argparse
import multiprocessing
import os
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import table_baselines as baselines
from arviz_stats.base import array_stats
from real_tables import columns_of, frames_of, held_out
from speed import race, under_mcmc

from sharedparts import SharedParts
from sharedparts.inference import BlockedGibbs, TunedNUTS
from sharedparts.model import Corpus, varying_weights

warnings.simplefilter("ignore")
ONE_CHAIN = {"num_parts": 20, "num_chains": 1, "search_rounds": 0}


def timed(function, *args):
    began = time.process_time()
    return function(*args), time.process_time() - began


def in_a_new_process(function, *args):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def ours(name, settings):
    (train, test), run = frames_of(name), SharedParts(progress=False, **settings)
    seconds = timed(run.set_params(columns=columns_of(name)).fit, train)[1]
    if not settings:
        waits = timed(getattr, run, "diagnosis_")[1], timed(run.predict, test)[1]
        print("  The default's diagnosis takes {:.0f} s, and predict {:.1f} s.".format(*waits))
    return [(seconds, *held_out(run.log_likelihood(test), test))]


def gclda(name, num_topics):
    train, test = frames_of(name)
    (model, seconds), points = timed(baselines.GCLDA, train, num_topics), []
    for count in (10, 30, 120, 480):
        seconds += timed(model.sweep, count)[1]
        points.append((seconds, *held_out(model.scores(test), test)))
    return points


def bayesian_mixtures(name, size):
    """Its time includes the scoring, which is a small part."""
    (train, test), points = frames_of(name), []
    for count in (10, 100):
        fit = partial(baselines.bayesian_mixtures, max_iter=count)
        scores, seconds = timed(fit, train, test, size)
        points.append((seconds, *held_out(scores, test)))
    return points


def curves():
    """Held-out likelihood against time. The baselines' sizes are tuned first, off the clock."""
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for name, ax in zip(("football", "peaks"), panels, strict=True):
        train = frames_of(name)[0]
        topics = baselines.tuned(baselines.gclda, (20, 50, 100), train)
        size = baselines.tuned(baselines.bayesian_mixtures, (25, 50, 100, 200), train)
        short = ONE_CHAIN | {"num_warmup": 300, "num_samples": 100}
        nuts = ONE_CHAIN | {"inference": "nuts", "num_warmup": 20, "num_samples": 10}
        jobs = {
            "sharedparts, the defaults": (ours, {}),
            "sharedparts, one chain, no search": (ours, short),
            "NUTS, one chain, no search": (ours, nuts),
            "NiMARE's GC-LDA": (gclda, topics),
            "BayesianGaussianMixture": (bayesian_mixtures, size),
        }
        for title, (function, setting) in jobs.items():
            points = np.array(in_a_new_process(function, name, setting))
            print(name, title, setting, points.round(3).tolist(), flush=True)
            ax.plot(*points.T[:2], "o-", label=title)
        ax.set(title=name, xscale="log", xlabel="CPU seconds", ylabel="Held-out nats per point")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig("answers.png", dpi=90)


def sweep():
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    train = frames_of("peaks")[0]
    corpus = Corpus.from_frame(train, **columns_of("peaks"))
    contenders = {
        "ours": under_mcmc("blocked", corpus, 32, 20, varying_weights, num_warmup=200),
        "GC-LDA": (partial(baselines.GCLDA(train, 32).sweep, 20), 20 * len(train)),
    }
    ours, theirs = map(np.median, race(contenders, 11).values())
    print(f"A sweep takes {ours:.0f} ns per point, and GC-LDA's {theirs:.0f}: {ours / theirs:.2f}")


def draws():
    """One chain each, from the same mode. Neither compiling nor the warm-up is counted."""
    corpus = Corpus.from_frame(frames_of("football")[0], **columns_of("football"))
    run = SharedParts(20, num_chains=1, num_samples=1, search_rounds=8, progress=False).fit(corpus)
    start, args, rates = {"assignments": run.assignments_[0]}, (corpus, 20), []
    for kernel, warmup, count in (
        (BlockedGibbs(varying_weights), 500, 4000),
        (TunedNUTS(varying_weights), 60, 60),
    ):
        with jax.enable_x64(isinstance(kernel, TunedNUTS)):
            state = kernel.init(jax.random.key(0), warmup, start, args, {})

            @jax.jit
            def advance(state, kernel=kernel):
                state = kernel.sample(state, args, {})
                draw = kernel.postprocess_fn(args, {})(getattr(state, kernel.sample_field))
                sites = "part_weights", "part_mean", "part_cov", "concentration"
                return state, jax.numpy.concatenate([draw[x].ravel() for x in sites])

            kept = []
            for iteration in range(warmup + count):
                (state, values), seconds = timed(lambda x: jax.block_until_ready(advance(x)), state)
                kept += [(values, seconds, getattr(state, "num_steps", 1))] * (iteration >= warmup)
        values, seconds, steps = map(np.array, zip(*kept, strict=True))
        ess = np.nanmedian(array_stats.ess(values[None], 0, 1))
        rates.append(ess / seconds.sum())
        print(
            f"{type(kernel).__name__}: a median ESS of {ess:.0f} from {count} draws of "
            f"{steps.mean():.0f} steps, in {seconds.sum():.0f} s",
            flush=True,
        )
    print(f"Effective draws per second, over NUTS's: {rates[0] / rates[1]:.0f}")


def costs(num_groups, length, num_categories):
    """Seconds of a default fit with six planted parts, its diagnosis and predict, and megabytes."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(num_groups), length)
    typical = rng.dirichlet(np.full(6, 3), num_categories)[np.arange(num_groups) % num_categories]
    part = np.concatenate([rng.choice(6, length, p=rng.dirichlet(20 * x)) for x in typical])
    x, y = rng.normal([4 * (part % 3), 4 * (part // 3)])
    table = pd.DataFrame({"image": group, "label": group % num_categories, "x": x, "y": y})
    run = SharedParts(6, columns={"word": None}, progress=False)
    steps = partial(run.fit, table), lambda: run.diagnosis_, partial(run.predict, table)
    seconds = [timed(step)[1] for step in steps]
    return np.array([*seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])


def scaling():
    print(
        "Fit, diagnosis, predict, memory:", (base := in_a_new_process(costs, 300, 50, 4)).round(1)
    )
    larger = {"groups": (3000, 50, 4), "points": (300, 500, 4), "categories": (300, 50, 40)}
    for name, sizes in larger.items():
        print(
            f"Ten times the {name}:", (in_a_new_process(costs, *sizes) / base).round(1), flush=True
        )


if __name__ == "__main__":
    studies = {f.__name__: f for f in (curves, sweep, draws, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    for study in parser.parse_args().studies:
        studies[study]()
