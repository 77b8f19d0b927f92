"""Whether independent chains reach one posterior on real data, and what overrelaxation gains.

python benchmarks/modes.py football --parts 20 --seeds 0 1 2 3 4
python benchmarks/modes.py peaks --parts 12
python benchmarks/modes.py caltech16 --parts 32 --reference --rounds 0 24
python benchmarks/modes.py mixing

Every fit has four chains and otherwise the defaults. Only a process's first fit compiles.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from planted_tables import as_table

from sharedparts import SharedParts
from sharedparts.features import Vocabulary
from sharedparts.inference import diagnose
from sharedparts.inference.posterior.alignment import match_parts
from sharedparts.inference.reading import planning
from sharedparts.model import Corpus
from sharedparts.model.numerics.trees import stacked, take


def corpora(name):
    folder = Path(os.environ["SHAREDPARTS_DATA"]) / name
    if name == "caltech16":
        words = Vocabulary(progress=False)
        return words.fit_transform(folder / "train"), words.transform(folder / "test")
    frames = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
    return [
        Corpus.from_frame(
            frame.assign(word=frame.get("type", "point")),
            image="group",
            position=[axis for axis in "xyz" if axis in frame],
            label="category",
        )
        for frame in frames
    ]


def study(options):
    (train, test), first = corpora(options.data), None
    for rounds, seed in ((x, y) for x in options.rounds for y in options.seeds):
        settings = {"reference": options.reference, "num_chains": 4, "progress": False}
        began = time.process_time()
        settings["model"] = "shared_parts"
        run = SharedParts(options.parts, search_rounds=rounds, random_state=seed, **settings)
        tree, seconds = run.fit(train).posterior_, time.process_time() - began
        diagnosis, fits = diagnose(tree), tree["sample_stats"]["feature_log_likelihood"]
        parts = take(run._results.parameters, [diagnosis.best_chain])
        first = first or parts
        same = match_parts(stacked([first, parts]), False)[1] >= 0.9
        print(
            f"Seed {seed}, rounds {rounds}: {diagnosis.verdict} in {seconds:.0f} CPU seconds and "
            f"{fits.sizes['draw']} sweeps. {diagnosis.searches_at_best} searches at the best mode, "
            f"unvisited modes {np.round(diagnosis.unvisited_modes, 1)}, "
            f"{int(tree['alignment']['agreed'].sum())} of {run.num_parts_} parts recur, "
            f"{same.sum()} as in the first fit, worst chain {float(fits.mean('draw').min()):.4f}.",
            flush=True,
        )
        if options.held_out:
            scores, truth = run.log_likelihood(test), test.category_index
            right = pd.Series(scores.argmax(axis=1) == truth).groupby(truth).mean().mean()
            nats = scores[np.arange(len(test)), truth].sum() / test.num_features
            print(f"  Held out: {nats:.4f} nats per feature, balanced accuracy {right:.3f}.")


def mixing():
    """Two parts of one type, two and a half standard deviations apart."""
    rng = np.random.default_rng(0)
    positions = rng.normal(size=(4000, 2)) + np.outer(rng.random(4000) < 0.4, [2.5, 0])
    corpus = as_table(positions, np.zeros(4000, int))
    for kinds in planning._OVERRELAXED, ():
        planning._OVERRELAXED = kinds
        run = SharedParts(
            2, model="shared_parts", reference=False, num_samples=4000, progress=False
        )
        run.fit(corpus)
        weights = run.posterior_["posterior"]["part_weights"].values[:, :, 0, 0]
        began = time.process_time()
        run.fit(corpus)
        seconds, ess = time.process_time() - began, array_stats.ess(weights, 0, 1)
        print(f"Overrelaxed: {bool(kinds)}. ESS of a weight {ess:.0f}, {seconds:.1f} CPU seconds.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--parts", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rounds", type=int, nargs="+", default=[None])
    parser.add_argument("--reference", action="store_true")
    parser.add_argument("--held-out", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    mixing() if options.data == "mixing" else study(options)
