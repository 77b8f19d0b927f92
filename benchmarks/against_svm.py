"""The most accurate SIFT setting beside a spatial-pyramid SVM on the same words, over splits."""

import argparse

import baselines
import caltech
import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

from sharedparts import SharedParts
from sharedparts.model import Priors

NUM_WORDS = 12_000


def for_accuracy(train):
    """Many words, and parts of one size that tile each category. Chosen by cross-validation."""
    counts = np.bincount(train.words, minlength=train.num_words) + 1
    priors = Priors(
        alpha=100, beta=0.012 * counts / counts.mean(), part_cov_dof=1000, part_cov_scale=12.1
    )
    lengths = {"num_chains": 1, "num_warmup": 30, "num_samples": 20, "max_draws_mb": 0}
    return SharedParts(
        32,
        model="unshared_parts",
        priors=priors,
        reference=False,
        average_estimates=True,
        **lengths,
    )


def one_split(seed):
    train, test, _, _ = caltech.random_split(seed, num_words=NUM_WORDS)
    estimator = for_accuracy(train)
    estimator.progress = False
    scores = {
        "parts": estimator.fit(train).log_likelihood(test),
        "pyramid SVM": baselines.pyramid_svm(train, test)[0],
        "naive Bayes": baselines.naive_bayes(train, test)[0],
    }
    row = {
        name: 100 * balanced_accuracy_score(test.category_index, values.argmax(axis=1))
        for name, values in scores.items()
    }
    print(f"Split {seed}:", {name: round(value, 1) for name, value in row.items()}, flush=True)
    return row | {"parts − SVM": row["parts"] - row["pyramid SVM"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=5)
    table = pd.DataFrame(map(one_split, range(parser.parse_args().splits)))
    print(table.agg(["mean", "sem"]).round(1))
