"""What `refine` reaches on real data. Name one or more studies.

football: The default fit to the football events, refined with the defaults.
birds, caltech: The birds' 16 descriptor parts, and caltech16 with 32 parts.
mixing: The smallest ESS per CPU second within a mode, with and without the shift of one category.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import arviz_stats
import numpy as np
from caltech import folder
from real_tables import columns_of, frames_of
from sklearn.metrics import balanced_accuracy_score

from sharedparts import SharedParts
from sharedparts.estimator import results_of
from sharedparts.fitting import refinement, sampling
from sharedparts.fitting.assembly import assemble
from sharedparts.inference import BlockedGibbs, register
from sharedparts.model import Corpus
from sharedparts.model.matching import matched


def fits(run):
    return run.posterior_["sample_stats"]["feature_log_likelihood"].mean("draw").values


def report(name, run, test=None):
    began = time.monotonic()
    refined = run.refine(time_budget=600)
    seconds, posterior = time.monotonic() - began, refined.posterior_["posterior"].to_dataset()
    r_hat, ess = (
        f(posterior[["part_mean"]])["part_mean"] for f in (arviz_stats.rhat, arviz_stats.ess)
    )
    print(
        f"{name}: {refined.diagnosis_.verdict} after {seconds:.0f} s and {refined.num_warmup} + "
        f"{refined.num_samples} sweeps. The means' R-hat is {float(r_hat.max()):.2f}, and their "
        f"ESS {float(ess.min()):.0f}. The worst chain fits "
        f"{fits(refined).min() - fits(run).max():+.4f} nats per feature against the best original "
        "one.",
        flush=True,
    )
    if test is not None:
        own = test.category_index
        for row, each in {"pooled": run, "refined": refined}.items():
            found = each.log_likelihood(test)
            held_out = found[np.arange(len(test)), own].sum() / test.num_features
            accuracy = balanced_accuracy_score(own, found.argmax(axis=1))
            print(f"    {row}: held out {held_out:.3f}, accuracy {accuracy:.3f}", flush=True)


def football():
    train, test = (Corpus.from_frame(x, **columns_of("football")) for x in frames_of("football"))
    report("football", SharedParts(progress=False).fit(train), matched(test, train))


def birds():
    photos = Path(os.environ["SHAREDPARTS_DATA"], "birds", "train")
    report("birds", SharedParts(model="descriptor_parts", progress=False).fit(photos))


def caltech():
    run = SharedParts(32, progress=False).fit(folder() / "train")
    report("caltech16", run, run.vocabulary_.transform(folder() / "test"))


class WithoutCategoryShift(BlockedGibbs):
    def moves(self, structure):
        return [x for x in super().moves(structure) if x.name != "shift of one category"]


def mixing():
    """Both samplers start in one mode, which `refine` has found.

    Now and then a chain leaves it, so each chain is measured by itself, and the median is taken.
    """
    register("without the shift", WithoutCategoryShift)
    run = SharedParts(10, model="shared_parts", columns=columns_of("football"), progress=False)
    run.fit(frames_of("football")[0])
    results = results_of(run.refine())
    for name in ("without the shift", "blocked"):
        task = results.task.with_settings(inference=name, num_chains=5, num_samples=7000)
        chains = sampling.start(task, given=refinement._best_state(results, task))
        began = time.process_time()
        list(chains.rounds())
        seconds, tree = time.process_time() - began, assemble(task, chains).posterior
        chains = (tree["posterior"].to_dataset().isel(chain=[chain]) for chain in range(5))
        least = [min(float(x.min()) for x in arviz_stats.ess(each).values()) for each in chains]
        rate = 5 * np.median(least) / seconds
        print(f"{name}: smallest ESS {np.round(least)}, {rate:.2f} per second", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (football, birds, caltech, mixing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    warnings.filterwarnings("ignore", ".* of the parts are much wider")
    for name in parser.parse_args().studies:
        studies[name]()
