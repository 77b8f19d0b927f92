"""Whether intervals on real tables are as wide as they should be.

python benchmarks/intervals.py football --splits 20
python benchmarks/intervals.py peaks --run peaks.nc --designs correlated

Each split divides every category's groups at random in two, so every true contrast is zero, and
refits the model with the halves as categories. To save time, those fits keep the default fit's
number of parts and start from its assignments, with one chain of 150 + 400 sweeps.
"""

import argparse
import warnings

import gallery
import numpy as np
import pandas as pd
from real_tables import REGIONS, columns_of, frames_of

import sharedparts
from sharedparts.densities.answers import share_of
from sharedparts.fitting import sampling
from sharedparts.model import Corpus

DRAWS = ["chain", "draw"]


def against_the_bootstrap(run, regions):
    corpus, shares, rows = run.corpus_, run.share(regions), []
    for name, region in regions.items():
        own = pd.Series(region(corpus.positions)).groupby(corpus.image_index).mean()
        groups, found = own.groupby(corpus.category_index), shares.sel(region=name)
        errors = groups.std(ddof=0) / np.sqrt(groups.size())
        gaps = (found.mean(DRAWS).values - groups.mean()) / errors
        rows.append(
            pd.DataFrame({"width": found.std(DRAWS).values / errors, "gap": abs(gaps)})[errors > 0]
        )
    print(pd.concat(rows).quantile([0, 0.1, 0.5, 0.9, 1]).round(2).T, flush=True)


def halves(design, frame, rng):
    """Return the rows to fit, labelled by half. Every split of a design has the same shapes."""
    if design == "paired":
        ranks = pd.Series(rng.random(len(frame))).groupby(frame["group"]).rank().to_numpy()
        return frame.assign(half=ranks % 2)
    groups = frame.groupby("group")["category"].first()
    ranks = pd.Series(rng.random(len(groups)), groups.index).groupby(groups).rank()
    frame = frame.assign(half=frame["group"].map(ranks % 2))
    return frame.assign(
        noise=frame["group"].map(dict(zip(groups.index, rng.normal(size=len(groups)), strict=True)))
    )


def refitted(run, frame, design, columns, seed):
    frame = frame.assign(category=frame["category"] + frame["half"].map({0: " a", 1: " b"}))
    columns = columns | {
        "image": ["group", "category"],
        "covariates": ["noise"] * (design == "noise"),
    }
    corpus = Corpus.from_frame(frame, **columns)
    order = np.argsort(frame.groupby(["group", "category"], sort=False).ngroup(), kind="stable")
    model = gallery.correlated_weights if design == "correlated" else "auto"
    settings = {"num_chains": 1, "num_warmup": 150, "num_samples": 400, "random_state": seed}
    estimator = sharedparts.SharedParts(run.num_parts_, model=model, progress=False, **settings)
    task = sampling.task_for(estimator, corpus)
    chains = sampling.start(task, given={"assignments": frame["part"].to_numpy()[order]})
    return sampling.finish(task, chains, False, "")


def excludes_zero(draws):
    low, high = draws.quantile([0.05, 0.95], DRAWS).values
    return ((low > 0) | (high < 0))[high - low > 1e-4].ravel().tolist()


def contrasts(draws):
    return draws.isel(category=slice(0, None, 2)) - draws.isel(category=slice(1, None, 2)).values


def eight_groups(frame, rng):
    """Keep sixteen groups of each category, so that each half has eight."""
    groups = frame.groupby("group")["category"].first()
    kept = groups.groupby(groups).sample(16, random_state=rng).index
    return frame[frame["group"].isin(kept)].reset_index(drop=True)


def false_alarms(run, name, design, num_splits):
    frame, rng = frames_of(name)[0], np.random.default_rng(0)
    frame = frame.iloc[np.argsort(pd.factorize(frame["group"])[0], kind="stable")]
    frame = frame.reset_index(drop=True).assign(part=run.assignments_[0])
    found = {"shares": [], "part_weights": [], "effect": []}
    for split in range(num_splits):
        # A new set of groups has new shapes, and has to be compiled, so each serves five splits.
        if split % 5 == 0:
            rows = eight_groups(frame, rng) if design == "eight" else frame
        results = refitted(run, halves(design, rows, rng), design, columns_of(name), split)
        sites = results.posterior["posterior"]
        found["shares"] += excludes_zero(contrasts(share_of(results, REGIONS[name], None, None)))
        found["part_weights"] += excludes_zero(contrasts(sites["part_weights"]))
        found["effect"] += excludes_zero(sites["effect"]) if "effect" in sites else []
    rates = ", ".join(f"{key} {np.mean(x):.1%} of {len(x)}" for key, x in found.items() if x)
    print(f"{name}, {design}: {rates}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", choices=REGIONS)
    parser.add_argument("--run", help="A saved default fit, to save making one.")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--designs", nargs="*", default=["all", "eight", "paired", "noise"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.run:
        run = sharedparts.load(options.run)
    else:
        run = sharedparts.SharedParts(columns=columns_of(options.data))
        run.fit(frames_of(options.data)[0])
    against_the_bootstrap(run, REGIONS[options.data])
    for design in options.designs:
        false_alarms(run, options.data, design, options.splits)
