"""The two real tables that several benchmarks use, and some regions of interest in each."""

import os
from pathlib import Path

import numpy as np
import pandas as pd


def _near(centre, radius):
    """A ball, and its mirror image in the other hemisphere."""
    return lambda x: np.linalg.norm(np.c_[abs(x[:, 0]), x[:, 1:]] - centre, axis=1) < radius


REGIONS = {
    "football": {
        "own third": lambda x: x[:, 0] < 35,
        "final third": lambda x: x[:, 0] > 70,
        "left half": lambda x: x[:, 1] > 34,
        "wings": lambda x: abs(x[:, 1] - 34) > 20,
        "penalty area": lambda x: (x[:, 0] > 88.5) & (abs(x[:, 1] - 34) < 20.2),
    },
    "peaks": {
        "left": lambda x: x[:, 0] < 0,
        "front": lambda x: x[:, 1] > 0,
        "top": lambda x: x[:, 2] > 30,
        "striatum": _near([10, 10, -6], 12),
        "operculum": _near([40, -20, 16], 15),
    },
}


def columns_of(name):
    own = {"word": "type"} if name == "football" else {"word": None, "position": [*"xyz"]}
    return {"image": "group", "label": "category", "position": ["x", "y"]} | own


def frames_of(name):
    """The training and test tables. Test points of a type that training lacks are left out."""
    folder = Path(os.environ["SHAREDPARTS_DATA"], name)
    train, test = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "test"))
    kept = [x for x in ("group", "category", "type", "x", "y", "z") if x in train]
    test = test[test["type"].isin(train["type"])] if "type" in train else test
    return train[kept], test[kept]


def held_out(scores, test):
    """Nats per point and the balanced accuracy, from log likelihoods by group and category."""
    truth = np.unique(test.groupby("group", sort=False)["category"].first(), return_inverse=True)[1]
    accuracy = pd.Series(scores.argmax(axis=1) == truth).groupby(truth).mean().mean()
    return scores[np.arange(len(truth)), truth].sum() / len(test), accuracy
