"""Algorithms, priors or models side by side, on one training and one test corpus."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from sharedparts import settings
from sharedparts.data import Data, Source, check_known_labels
from sharedparts.estimator import SharedParts, reader_of
from sharedparts.evaluation import balanced_accuracy
from sharedparts.features.arrays import check_settings
from sharedparts.features.listing import PhotoList
from sharedparts.fitting import sampling
from sharedparts.fitting.assembly import assemble
from sharedparts.inference import Diagnosis, diagnose
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.numerics.precision import precision
from sharedparts.recognition.scores import Scores, category_scores
from sharedparts.results import Task


def compare(
    estimators: Mapping[Any, SharedParts],
    train: Data,
    test: Data | None = None,
    *,
    time_budget: float | None = 300,
) -> pd.DataFrame:
    """Fit a copy of each estimator, and return a table with a row for each.

    docs/comparing.md explains the columns. `plots.held_out_against_time` draws the table.

    Args:
        estimators: Estimators by name. They may differ in anything but their vocabulary.
        train: Labelled photos or a corpus.
        test: Held-out data. None holds out a quarter of `train`.
        time_budget: The most seconds that each may sample for. Longer runs are `cut_short`.
    """
    if not isinstance(estimators, Mapping) or not estimators:
        raise ValueError("compare needs a dict of estimators, such as {'a': SharedParts()}.")
    if time_budget is not None:
        check_settings(0, time_budget=time_budget)
    for estimator in estimators.values():
        settings.check(estimator)
    train, test = _corpora(list(estimators.values()), train, test)
    tasks = {
        name: sampling.task_for(estimator, train) for name, estimator in estimators.items()
    }  # All are checked before any is run.
    rows, held_out, curves = {}, {}, []
    for name, task in tasks.items():
        title = str(name) if estimators[name].progress else None
        rows[name], held_out[name], curve = _trial(task, test, time_budget, title)
        curves += [
            {"name": name, "seconds": seconds, "held_out_log_likelihood": value}
            for seconds, value in curve
        ]

    for name, row in rows.items():
        # A density of words alone cannot be ranked against one of words and positions.
        peers = [other for other in rows if rows[other]["observed"] == row["observed"]]
        best = max(peers, key=lambda other: np.nan_to_num(held_out[other].sum(), nan=-np.inf))
        gap = per_feature(held_out[name] - held_out[best], test.lengths)
        row["difference"], row["difference_se"] = gap
    names: list[Hashable] = list(rows)
    table = pd.DataFrame(list(rows.values()), pd.Index(names, name="name", tupleize_cols=False))
    table.attrs["curves"] = curves
    return table


def per_feature(totals: Scores, lengths: np.ndarray) -> tuple[float, float]:
    """The mean per feature, and its standard error with images as the independent units."""
    mean, count = totals.sum() / lengths.sum(), len(totals)
    squares = ((totals - mean * lengths) ** 2).sum()
    error = np.sqrt(squares * count / (count - 1)) / lengths.sum() if count > 1 else np.nan
    return float(mean), float(error)


def _corpora(
    estimators: list[SharedParts], train: Data, test: Data | None
) -> tuple[Corpus, Corpus]:
    first, reader = estimators[0], reader_of(estimators[0])
    source = reader.open(train, labelled=True)
    vocabularies = [(each.num_words, each.features, each.mirror) for each in estimators]
    if isinstance(source, PhotoList) and any(each != vocabularies[0] for each in vocabularies):
        raise ValueError(
            "The estimators differ in num_words, features or mirror, and likelihoods of different "
            "words cannot be compared. Use `evaluate` to compare their accuracy."
        )
    if test is None:
        source, held_out = _split(source)
    else:
        held_out = reader.open(test, labelled=True)
    corpus = sampling.training_corpus(first, source)
    check_known_labels(held_out, corpus.categories)
    held_out = reader.in_words_of(corpus, held_out)
    return corpus, held_out.with_categories(corpus.categories)


def _split(source: Source) -> tuple[Source, Source]:
    """Photos are split first, so that the vocabulary never sees the held-out ones."""
    if isinstance(source, Corpus):
        return source.split()
    blank: list[Any] = [[]] * len(source)
    parts = Corpus.from_arrays(blank, blank, source.labels, names=source.paths).split()
    train, test = (PhotoList(list(part.names), part.labels.tolist()) for part in parts)
    return train, test


def _trial(
    task: Task, test: Corpus, time_budget: float | None, title: str | None
) -> tuple[dict[str, Any], Scores, list[tuple[float, float]]]:
    """A row of the table, each test image's log likelihood, and their mean over time."""
    chains = sampling.start(task, time_budget=time_budget)
    moments = [(0.0, chains.snapshot()[1])]
    total, due = chains.plan.num_iterations, 1
    with tqdm(desc=title, total=total, unit="sweep", disable=title is None) as bar:
        for iteration in chains.rounds():
            bar.update(iteration - bar.n)
            if iteration >= due:
                moments.append((chains.sampling_seconds, chains.snapshot()[1]))
                due = 2 * iteration
    moments.append((chains.sampling_seconds, chains.snapshot()[1]))
    results, seconds = assemble(task, chains), chains.sampling_seconds

    diagnosis = Diagnosis("not converged", "", bool(results.posterior.attrs["approximate"]))
    if "posterior" in results.posterior.children:
        diagnosis = diagnose(results.posterior)
    held_out, accuracy, curve = np.full(len(test), np.nan), np.nan, []
    if results.structure.scoring != "none":
        scores = category_scores(results, test)
        held_out = scores[np.arange(len(test)), test.category_index]
        if results.structure.uses_category:
            accuracy = balanced_accuracy(test.category_index, scores.argmax(axis=1))
        for at, estimates in moments:
            with precision(results.float64):
                parameters = parameters_of(task.call(), results.structure, estimates)
                scorer = dataclasses.replace(
                    results.scorer(), states=estimates, parameters=parameters
                )
                then = scorer.of_own_category(test)
            curve.append((at, per_feature(then, test.lengths)[0]))
    row = {
        "compile_seconds": chains.set_up_seconds,
        "sampling_seconds": seconds,
        "iterations": chains.history.iteration,
        "cut_short": not chains.finished,
        "ess_bulk_per_second": diagnosis.ess_bulk / seconds,
        "ess_tail_per_second": diagnosis.ess_tail / seconds,
        "r_hat": diagnosis.r_hat,
        "divergences": diagnosis.divergences,
        "verdict": diagnosis.verdict,
        "approximate": diagnosis.approximate,
        "balanced_accuracy": accuracy,
        "observed": "words and positions" if results.structure.has_positions else "words",
        "held_out_log_likelihood": per_feature(held_out, test.lengths)[0],
    }
    return row, held_out, curve
