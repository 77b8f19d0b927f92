"""Fitting one estimator to one split of the data, and scoring each of its chains separately."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sharedparts.comparison.evaluation import balanced_accuracy
from sharedparts.features.progress import progress_bar
from sharedparts.fitting import sampling
from sharedparts.fitting.assembly import assemble
from sharedparts.inference import Diagnosis
from sharedparts.inference.chains import Chains
from sharedparts.inference.posterior.diagnosis import MOST_PART_R_HAT, diagnosis_given
from sharedparts.inference.posterior.modes import in_different_modes
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.corpus import nouns_of
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.replicates import log_mean_exp, pooled
from sharedparts.model.scoring.scorer import Scorer, averaged, every_category
from sharedparts.recognition.agreement import agreement_of
from sharedparts.runs.results import Task


class Rules(NamedTuple):
    """The settings that all estimators in a comparison share.

    Attributes:
        time_budget: The limit on sampling time, in seconds.
        num_runs: The number of chains wanted per estimator.
        at_draws: Whether to score posterior draws rather than point estimates Θ̂. Point estimates
            score far better, so draws are used for every estimator if any of them has no Θ̂.
    """

    time_budget: float | None
    num_runs: int
    at_draws: bool


class Trial(NamedTuple):
    """One estimator's results on one split.

    Here a run is a single chain, because pooling chains would favour estimators that have more.

    Attributes:
        columns: The columns of the comparison table that describe the first fit.
        held_out: Each test image's log likelihood under its own category, for each run.
        accuracies: The balanced accuracy of each run.
        curve: Pairs of the first fit's sampling time in seconds, and each chain's held-out log
            likelihood per feature at that time.
    """

    columns: dict[str, object]
    held_out: Float[np.ndarray, "run image"]
    accuracies: Float[np.ndarray, " run"]
    curve: list[tuple[float, np.ndarray]]


def run_trial(task: Task, test: Corpus, rules: Rules, title: str | None) -> Trial:
    """Fit, and then fit again with other seeds until there are enough runs or no time for more."""
    chains = sampling.start(task, time_budget=rules.time_budget)
    moments = _sampled(chains, rules, title, traced=True)
    columns, seconds = _columns(task, chains), chains.sampling_seconds
    if task.structure().scoring == "none":
        return Trial(columns, np.full((1, len(test)), np.nan), np.full(1, np.nan), [])

    curve = [
        (at, _scores(task, chains, states, test, False).sum(axis=(0, 2)) / test.num_features)
        for at, states in moments
    ]
    scores, spent = [_scores(task, chains, moments[-1][1], test, True)], seconds
    for repeat in range(1, -(-rules.num_runs // chains.plan.num_chains)):
        if not chains.finished or spent + seconds > (rules.time_budget or np.inf):
            break
        again = sampling.start(task, repeat=repeat)
        states = _sampled(again, rules, title, traced=False)[-1][1]
        scores.append(_scores(task, again, states, test, True))
        spent += again.sampling_seconds

    by_run, truth = np.hstack(scores).swapaxes(0, 1), test.category_index
    accuracies = np.array([balanced_accuracy(truth, run.argmax(axis=1)) for run in by_run])
    accuracies = np.where(task.structure().uses_category, accuracies, np.nan)
    return Trial(columns, by_run[:, np.arange(len(test)), truth], accuracies, curve)


def _sampled(
    chains: Chains, rules: Rules, title: str | None, traced: bool
) -> list[tuple[float, Draw]]:
    """Run the chains, and return pairs of the elapsed seconds and the states.

    There is one pair at the end. If `traced`, there are also pairs after about 0, 1, 2, 4, …
    iterations.
    """

    def moment() -> tuple[float, Draw]:
        states = chains.current_draws() if rules.at_draws else chains.snapshot()[1]
        return chains.sampling_seconds, states

    moments, due, total = [moment()] if traced else [], 1, chains.plan.num_iterations
    with progress_bar(title, total, "sweep") as bar:
        for iteration in chains.rounds():
            bar.update(iteration - bar.n)
            if traced and iteration >= due:
                moments, due = [*moments, moment()], 2 * iteration
    return [*moments, moment()]


def _scores(
    task: Task, chains: Chains, states: Draw, test: Corpus, every: bool
) -> Float[np.ndarray, "image chain category"]:
    """Score the test images under every category if `every`, and otherwise under their own."""
    choices = every_category(test, test.num_categories) if every else test.category_index[:, None]
    call, structure = task.fitted_call(), task.structure()
    with precision(chains.float64):
        parameters = parameters_of(call, structure, states)
        scorer = Scorer(structure, task.corpus, states, parameters, lambda: call)
        replicates = scorer.with_own_sites(test, choices, thorough=every)[0]
    if every:  # Warn of large errors, but only in the scores that are reported.
        pooled(averaged(replicates[np.arange(len(test)), :, test.category_index][:, :, None]))
    return log_mean_exp(replicates)


def _columns(task: Task, chains: Chains) -> dict[str, object]:
    results, seconds = assemble(task, chains), chains.sampling_seconds
    diagnosis = Diagnosis("not converged", "", bool(results.posterior.attrs["approximate"]))
    if "posterior" in results.posterior.children:
        diagnosis = diagnosis_given(results.posterior, agreement_of(results))
    # An effective sample size means nothing if the chains do not sample the same distribution.
    r_hat = np.fmax(diagnosis.r_hat, diagnosis.part_r_hat)
    has_draws = "posterior" in results.posterior.children
    disagree = has_draws and (in_different_modes(results.posterior) or r_hat >= MOST_PART_R_HAT)
    per_second = np.nan if disagree else 1 / seconds
    return {
        "compile_seconds": chains.set_up_seconds,
        "sampling_seconds": seconds,
        "iterations": chains.history.iteration,
        "cut_short": not chains.finished,
        "ess_bulk_per_second": diagnosis.ess_bulk * per_second,
        "ess_tail_per_second": diagnosis.ess_tail * per_second,
        "r_hat": diagnosis.r_hat,
        "divergences": diagnosis.divergences,
        "verdict": diagnosis.verdict,
        "prediction_agreement": diagnosis.prediction_agreement,
        "approximate": diagnosis.approximate,
        "observed": f"{results.structure.appearance}s".replace("word", nouns_of(task.corpus).word)
        + " and positions" * results.structure.has_positions
        + "".join(f", and {name}" for name in sorted(results.structure.marks)),
    }
