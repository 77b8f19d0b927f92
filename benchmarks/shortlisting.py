"""Do shortlists cost quality? Fits with and without them, to a corpus whose parts are known.

python benchmarks/shortlisting.py [--parts-per-category 20]

There are 160 planted parts, and each of 16 categories uses a random subset of them. The fits have
192 parts and otherwise the default settings. A planted part counts as found if some fitted part
shares more than half of their combined features.
"""

import argparse
import time

import jax
import numpy as np

from sharedparts import SharedParts
from sharedparts.inference.gibbs.moves import shortlists
from sharedparts.model import Corpus

NUM_PLANTED, NUM_CATEGORIES, NUM_WORDS, LENGTH = 160, 16, 600, 300


def planted(parts_per_category):
    """A function that draws a corpus with so many images per category, and its assignments."""
    rng = np.random.default_rng(0)
    words = rng.dirichlet(np.full(NUM_WORDS, 0.03), NUM_PLANTED).cumsum(axis=1)
    means, widths = rng.uniform(-1, 1, (NUM_PLANTED, 2)), rng.uniform(0.1, 0.25, (NUM_PLANTED, 1))
    weights = np.zeros((NUM_CATEGORIES, NUM_PLANTED))
    for row in weights:
        row[rng.permutation(NUM_PLANTED)[:parts_per_category]] = rng.dirichlet(
            np.full(parts_per_category, 5.0)
        )

    def draw(images_per_category):
        labels = np.repeat(np.arange(NUM_CATEGORIES), images_per_category)
        z = np.array([rng.choice(NUM_PLANTED, LENGTH, p=weights[label]) for label in labels])
        seen = [(words[row, :-1] < rng.random((LENGTH, 1))).sum(axis=1) for row in z]
        positions = rng.normal(rng.normal(0, 0.1, (len(z), 1, 2)) + means[z], widths[z])
        return Corpus.from_arrays(seen, positions, labels, NUM_WORDS), z.ravel()

    return draw


def num_found(truth, assignments):
    table = np.zeros((NUM_PLANTED, assignments.max() + 1))
    np.add.at(table, (truth, assignments), 1)
    either = table.sum(axis=0) + table.sum(axis=1, keepdims=True) - table
    return (table > either / 2).any(axis=1).sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts-per-category", type=int, nargs="*", default=[20, 48])
    usual = shortlists.FEWEST_PARTS
    data = {}
    for count in parser.parse_args().parts_per_category:
        draw = planted(count)
        data[count] = *draw(25), draw(3)[0]
    for inference, has_lists in [("gibbs-em", True), ("blocked", True), ("blocked", False)]:
        shortlists.FEWEST_PARTS = usual if has_lists else np.inf
        jax.clear_caches()
        options = {"inference": inference, "progress": False}
        for count, (train, truth, test) in data.items():
            SharedParts(192, num_warmup=1, num_samples=1, **options).fit(train)  # This compiles.
            began = time.process_time()
            run = SharedParts(192, **options).fit(train)
            seconds = time.process_time() - began
            own = run.log_likelihood(test)[np.arange(len(test)), test.category_index]
            found = np.mean([num_found(truth, chain) for chain in run.assignments_])
            print(
                f"{count} parts per category, {inference} {'with' if has_lists else 'without'} "
                f"shortlists: {seconds:.0f} s, held out {own.sum() / test.num_features:.3f}, "
                f"{found:g} of {len(set(truth))} planted parts found",
                flush=True,
            )
