"""A table of football events: the default fit beside mixtures of Gaussians, and the reader's speed.

python benchmarks/football.py

Held-out log likelihoods are per event, in metres. Test events of an unseen type are left out.
"""

import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score
from sklearn.mixture import GaussianMixture

from sharedparts import SharedParts
from sharedparts.inputs.data import Reader

COLUMNS = {"image": "group", "word": "type", "label": "category"}
XY = ["x", "y"]


def mixture_for(points, most):
    """With the number of components that has the best BIC."""
    if len(points) < 2:
        points = np.vstack([points, points + 1])
    sizes = [
        size for size in (1, 2, 3, 4, 6, 8, 12, 16, 24) if size <= min(most, len(points) / 10 + 1)
    ]
    fits = (GaussianMixture(n, reg_covar=0.05, random_state=0).fit(points) for n in sizes)
    return min(fits, key=lambda fit: fit.bic(points))


def per_role(train, test):
    """A mixture per role, which ignores the type."""
    fits = [mixture_for(rows[XY].to_numpy(), 24) for _, rows in train.groupby("category")]
    return np.column_stack([fit.score_samples(test[XY].to_numpy()) for fit in fits])


def per_type(train, test):
    """A mixture per type, whose components each role weighs in its own way."""
    roles = pd.get_dummies(train["category"]).astype(float)
    found = np.zeros((len(test), roles.shape[1]))
    for name, rows in train.groupby("type"):
        if (own := (test["type"] == name).to_numpy()).any():
            fit, points = mixture_for(rows[XY].to_numpy(), 16), test.loc[own, XY].to_numpy()
            counts = roles.loc[rows.index].to_numpy().T @ fit.predict_proba(rows[XY].to_numpy())
            ratios = softmax(np.log(counts + 1), axis=1) / fit.weights_
            found[own] = fit.score_samples(points)[:, None] + np.log(
                fit.predict_proba(points) @ ratios.T
            )
    return found


def report(name, scores, test):
    truth = np.unique(test.groupby("group", sort=False)["category"].first(), return_inverse=True)[1]
    held_out = scores[np.arange(len(truth)), truth].sum() / len(test)
    accuracy = balanced_accuracy_score(truth, scores.argmax(axis=1))
    print(f"{name:36} held out {held_out:.3f}, balanced accuracy {accuracy:.3f}", flush=True)


def seconds_to_read(table, copies):
    frames = [table.assign(group=table["group"] + copy * len(table)) for copy in range(copies)]
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pd.concat(frames).to_csv(file.name, index=False)
        began = time.process_time()
        Reader(False, False, columns=COLUMNS).open(file.name, labelled=True)
        return time.process_time() - began


if __name__ == "__main__":
    folder = Path(os.environ["SHAREDPARTS_DATA"], "football")
    train, test = (
        pd.read_csv(folder / f"{x}.csv")[[*COLUMNS.values(), *XY]] for x in ("train", "test")
    )
    test = test[test["type"].isin(train["type"])]
    counts = pd.crosstab(train["type"], train["category"]) + 0.5
    of_types = np.log(counts / counts.sum()).loc[test["type"]].to_numpy()
    for baseline in (per_role, per_type):
        terms = pd.DataFrame(of_types + baseline(train, test))
        report(
            f"Gaussian mixtures {baseline.__name__}",
            terms.groupby(test["group"].to_numpy(), sort=False).sum().to_numpy(),
            test,
        )
    warnings.simplefilter("once")
    many = {
        "num_parts": 74,
        "inference": "gibbs-em",
        "num_warmup": 100,
        "num_samples": 100,
        "search_rounds": 0,
    }
    fits = {"the defaults": {}, "74 parts": many, "74 aligned parts": many | {"reference": False}}
    for name, settings in fits.items():
        run = SharedParts(columns=COLUMNS, progress=False, **settings).fit(train)
        report(name, run.log_likelihood(test), test)
    small, large = (seconds_to_read(train, copies) for copies in (4, 40))
    print(
        f"{40 * len(train):,} rows take {large:.1f} s to read: {large / small:.1f} times a tenth "
        "of them."
    )
