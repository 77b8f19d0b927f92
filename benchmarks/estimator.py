"""What the estimator adds to a kernel: waiting, a second chain, and memory. Name the studies."""

import argparse
import resource
import time

import numpy as np

from sharedparts import SharedParts
from sharedparts.fitting import sampling
from sharedparts.model import Corpus


def random_corpus(num_categories, num_images, length):
    rng = np.random.default_rng(0)
    words = rng.integers(600, size=(num_images, length))
    positions = rng.random((num_images, length, 2))
    return Corpus.from_arrays(words, positions, np.arange(num_images) % num_categories, 600)


def chains_for(corpus, **settings):
    return sampling.start(sampling.task_for(SharedParts(**settings), corpus))


def first_draw():
    """Run this one first, while nothing is compiled."""
    corpus = random_corpus(16, 480, 400)
    for title, settings in [("first fit", {}), ("other seed and α", {"random_state": 1})]:
        began = time.perf_counter()
        priors = {"alpha": 1.0 + len(settings)}
        next(chains_for(corpus, num_parts=32, priors=priors, **settings).rounds())
        print(f"{title}: {time.perf_counter() - began:.1f} s to the first sweep")


def two_chains():
    corpus = random_corpus(16, 480, 400)
    for inference in ("gibbs-em", "collapsed", "blocked"):
        seconds = {1: [], 2: []}
        for count in (1, 2) * 3:
            chains = chains_for(
                corpus, num_parts=32, inference=inference, num_chains=count, num_warmup=0
            )
            list(chains.rounds())
            seconds[count].append(chains.sampling_seconds)
        ratio = np.median(seconds[2]) / np.median(seconds[1])
        print(f"{inference}: two chains take {ratio:.2f} times as long as one")


def memory():
    """100 categories, 3 million features and 256 parts, with the stored draws at their bound."""
    corpus = random_corpus(100, 4000, 750)
    run = SharedParts(256, inference="blocked", num_warmup=0, num_samples=170, progress=False)
    run.fit(corpus).predict(corpus[:20])
    print(run.diagnosis_.verdict, dict(run.posterior_["posterior"].sizes))
    SharedParts(256, num_warmup=0, num_samples=2, progress=False).fit(corpus)
    print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    studies = {f.__name__: f for f in (first_draw, two_chains, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    for name in parser.parse_args().studies:
        studies[name]()
