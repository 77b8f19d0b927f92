"""Sampling one mode thoroughly, by restarting all chains from the best one until they converge.

The work is done in rounds, each of which doubles the number of draws. If the chains have drifted or
moved to different modes by the end of a round, the next round restarts them from the best chain,
with a longer warm-up.
"""

import itertools
import time

import numpy as np

from sharedparts.features.progress import status_line
from sharedparts.fitting import sampling
from sharedparts.fitting.lengths import affordable_iterations
from sharedparts.inference import BlockedGibbs, algorithms, diagnose
from sharedparts.inference.chains import Chains, work_of
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.posterior.modes import have_parted
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.model.call import Draw
from sharedparts.runs.results import Results, Task

# The first round has about this many draws × features × parts, within these numbers of draws.
_FIRST_WORK, _FEWEST_DRAWS, _MOST_FIRST_DRAWS = 2e9, 100, 1000
_MOST_STORED = 1000  # Per chain. More would add little, and be slow to relabel at each round.
_MOST_ROUNDS = 8
_BUDGETS = 20  # Refining may do this many times the work of a default fit to a table.


def refined(results: Results, time_budget: float | None, progress: bool) -> Results:
    """Refine a run. The first round is always completed, and later ones must fit the budget.

    That is a number of seconds if `time_budget` is given, and otherwise an amount of work.
    """
    if results.history is None:
        raise ValueError(
            "A run with added categories cannot be refined. Fit a new run to this run's corpus_, "
            "and refine that."
        )
    deadline, task, spent = time.monotonic() + (time_budget or 0), _exact_task(results), 0
    work = work_of(task.corpus, results.structure)
    num_sweeps = int(np.clip(_FIRST_WORK / work, _FEWEST_DRAWS, _MOST_FIRST_DRAWS)) * 3 // 2
    restarts, title = True, "Refining"

    for number in itertools.count(1):
        with status_line(progress) as announce:
            announce("Starting the chains" if restarts else "Continuing the chains")
            task, chains = _round(task, results, num_sweeps, restarts, number)
        began = time.monotonic()
        later = sampling.finish(task, chains, progress, f"{title}, round {number}")
        results = sampling.continuing(results, later, refines=True)
        diagnosis = diagnose(results.posterior)
        # Summarising takes about the same time in every round, so only the sampling time grows.
        overhead = time.monotonic() - began - chains.sampling_seconds
        affordable = (deadline - time.monotonic() - overhead) / chains.sampling_seconds * num_sweeps
        spent += num_sweeps
        if time_budget is None:
            affordable = affordable_iterations(results, _BUDGETS) - spent
        r_hat = np.fmax(diagnosis.r_hat, diagnosis.part_r_hat)
        restarts = have_parted(results.posterior, r_hat)
        num_sweeps = int(min(task.recipe["num_samples"] * (3 if restarts else 1), affordable))
        # A restart that is shorter than the present run would only lose draws.
        restarts &= num_sweeps >= chains.plan.num_iterations
        is_done = diagnosis.verdict == "converged within one mode" or number == _MOST_ROUNDS
        if is_done or num_sweeps < task.recipe["num_samples"] / 4:
            break
        title = f"Refining (R-hat {r_hat:.2f})"
    return results


def _exact_task(results: Results) -> Task:
    """Return the task with an exact sampler, at least two chains, and a limit on stored draws."""
    task = results.task
    name, num_chains = task.recipe["inference"], max(task.recipe["num_chains"], 2)
    kernel = algorithms()[name](task.call().model)
    if not isinstance(kernel, GibbsKernel) or kernel.approximate:
        try:
            BlockedGibbs(task.call().model).check(task.structure())
            name = "blocked"
        except UnsupportedModelError:
            name = "nuts"
    return task.with_settings(inference=name, num_chains=num_chains, most_draws=_MOST_STORED)


def _round(
    task: Task, results: Results, num_sweeps: int, restarts: bool, number: int
) -> tuple[Task, Chains]:
    """Start or continue chains for `num_sweeps` sweeps. After a restart, a third are warm-up."""
    if not restarts:
        task = task.with_settings(num_samples=task.recipe["num_samples"] + num_sweeps)
        return task, sampling.start(task, results.history)
    task = task.with_settings(num_warmup=num_sweeps // 3, num_samples=num_sweeps - num_sweeps // 3)
    return task, sampling.start(task, repeat=number, given=_best_state(results, task))


def _best_state(results: Results, task: Task) -> Draw:
    """Return the best chain's Θ̂ and assignments, so that its parts keep their numbers."""
    best = results.best_chain
    given = {name: results.estimates[name][best] for name in results.structure.latent}
    if results.assignments is not None and task.recipe["inference"] != "nuts":
        given["assignments"] = results.assignments[best]
    return given
