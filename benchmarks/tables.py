"""The default fit to two real tables, beside other models, and the reader's speed.

python benchmarks/tables.py [football peaks]

Held-out log likelihoods are per point, in the table's units. Each baseline takes the best of its
options, as judged within the training table.
"""

import itertools
import sys
import tempfile
import time
import warnings

import pandas as pd
import table_baselines as baselines
from real_tables import columns_of, frames_of, held_out

from sharedparts import SharedParts
from sharedparts.inputs.data import Reader

OPTIONS = {
    baselines.mixtures: (25, 50, 100, 200),
    baselines.bayesian_mixtures: (25, 50, 100, 200),
    baselines.kernel_estimate: (1.5, 2.5, 4, 6, 8),
    baselines.lda_on_a_grid: list(itertools.product((8, 12, 17, 25), (10, 20, 40))),
}


def report(name, scores, test):
    print("  {:40} held out {:.3f}, balanced accuracy {:.3f}".format(name, *held_out(scores, test)))


def seconds_to_read(table, columns, copies):
    frames = [table.assign(group=table["group"].astype(str) + f"/{n}") for n in range(copies)]
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pd.concat(frames).to_csv(file.name, index=False)
        began = time.process_time()
        Reader(False, False, columns=columns).open(file.name, labelled=True)
        return time.process_time() - began


def against_baselines(train, test):
    for baseline, options in OPTIONS.items():
        option = baselines.tuned(baseline, options, train)
        report(f"{baseline.__name__} {option}", baseline(train, test, option), test)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ("football", "peaks"):
        (train, test), columns = frames_of(name), columns_of(name)
        small, large = (seconds_to_read(train, columns, copies) for copies in (4, 40))
        print(f"{name}: {40 * len(train):,} rows take {large:.1f} s to read, {large / small:.1f}×.")
        against_baselines(train, test)
        run = SharedParts(columns=columns, progress=False).fit(train)
        report(f"the defaults, {run.num_parts_} parts", run.log_likelihood(test), test)
