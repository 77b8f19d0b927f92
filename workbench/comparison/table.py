"""The `compare` function, which tabulates several estimators' results on held-out images."""

from collections.abc import Hashable, Mapping
from typing import Any, get_args

import numpy as np
import pandas as pd

from sharedparts.comparison.splits import corpus_pairs
from sharedparts.comparison.trial import Rules, Trial, run_trial
from sharedparts.comparison.uncertainty import Gap, gap_between
from sharedparts.estimator import SharedParts
from sharedparts.fitting.sampling import task_for
from sharedparts.inference.posterior.diagnosis import Verdict
from sharedparts.inputs.data import Data
from sharedparts.model.validation import check_settings
from sharedparts.runs import settings

_VERDICTS = get_args(Verdict)  # From the most trusted to the least.


def compare(
    estimators: Mapping[Any, SharedParts],
    train: Data,
    test: Data | None = None,
    *,
    time_budget: float | None = 300,
    folds: int | None = None,
    num_runs: int = 6,
) -> pd.DataFrame:
    """Compare algorithms, priors or models by fitting each and scoring the same held-out images.

    Args:
        estimators: The estimators by name. They may differ in anything except their vocabulary.
            Copies are fitted, so the estimators themselves are unchanged.
        train: Labelled photos, a corpus, or a table that the estimators' `columns` describe.
        test: Held-out data. None holds out a quarter of `train`, unless `folds` is given.
        time_budget: The limit on sampling time, in seconds per estimator and fold. A fit that
            reaches it is marked `cut_short`.
        folds: The number of cross-validation folds. Each image of `train` is held out once.
        num_runs: The number of chains wanted for measuring the variation between runs. A fit with
            fewer chains is repeated with other seeds while the time budget allows.

    Returns:
        A table with one row per estimator. The manual explains its columns, and
        `plots.held_out_against_time` draws it.

    Example::

        estimators = {parts: SharedParts(num_parts=parts) for parts in (8, 32)}
        table = sharedparts.compare(estimators, "photos/train", "photos/test")
    """
    if not isinstance(estimators, Mapping) or not estimators:
        raise ValueError("compare needs a dict of estimators, such as {'a': SharedParts()}.")
    check_settings(0, time_budget=time_budget or 0)
    check_settings(1, whole=True, num_runs=num_runs)
    if folds is not None:
        check_settings(2, whole=True, folds=folds)
        if test is not None:
            raise ValueError("Give test data or folds, not both.")
        num_runs = max(-(-num_runs // folds), 2)
    for estimator in estimators.values():
        settings.check(estimator)
    pairs = corpus_pairs(list(estimators.values()), train, test, folds)
    # All are checked before any is run.
    tasks = {name: [task_for(each, pair[0]) for pair in pairs] for name, each in estimators.items()}
    structures = [first.structure() for first, *_ in tasks.values()]
    at_draws = any(each.scoring != "none" and not each.has_estimates for each in structures)
    rules = Rules(time_budget, num_runs, at_draws)
    trials = {
        name: [
            run_trial(task, held_out, rules, str(name) if estimators[name].progress else None)
            for task, (_, held_out) in zip(tasks[name], pairs, strict=True)
        ]
        for name in tasks
    }
    table = _table(trials, np.concatenate([held_out.lengths for _, held_out in pairs]))
    table.attrs["scored_at"] = "draws" if at_draws else "estimates"
    table.attrs["curves"] = [
        {"name": name, "seconds": seconds, "held_out_log_likelihood": float(x.mean())}
        | {"low": float(x.min()), "high": float(x.max())}
        for name, (first, *_) in trials.items()
        for seconds, x in first.curve
    ]
    return table


def _table(trials: dict[Hashable, list[Trial]], lengths: np.ndarray) -> pd.DataFrame:
    held_out = {name: [trial.held_out for trial in each] for name, each in trials.items()}
    means = {
        name: sum(runs.sum(axis=1).mean() for runs in each) / lengths.sum()
        for name, each in held_out.items()
    }
    rows = []
    for name, each in trials.items():
        # A density of words alone cannot be ranked against one of words and positions.
        observed = each[0].columns["observed"]
        peers = [other for other in trials if trials[other][0].columns["observed"] == observed]
        best = max(peers, key=lambda other: np.nan_to_num(means[other], nan=-np.inf))
        gap = Gap(*[0 * abs(means[name])] * 4)
        if best != name:
            gap = gap_between(held_out[name], held_out[best], lengths, len(peers))
        figures = {
            "runs": sum(map(len, held_out[name])),
            "balanced_accuracy": np.mean([trial.accuracies.mean() for trial in each]),
            "held_out_log_likelihood": means[name],
        }
        least_trusted = max(each, key=lambda trial: _VERDICTS.index(trial.columns["verdict"]))
        rows.append(least_trusted.columns | figures | gap._asdict())
    return pd.DataFrame(rows, pd.Index(list(trials), name="name", tupleize_cols=False))
