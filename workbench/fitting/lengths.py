"""Sampling in rounds until the diagnosis passes, within a budget of work.

The budget counts work and not seconds, so that a seed gives the same draws on any machine.
"""

import numpy as np

from sharedparts.fitting import sampling
from sharedparts.fitting.checkpoints import Checkpoint
from sharedparts.inference.chains import work_of
from sharedparts.inference.history import History
from sharedparts.inference.posterior.diagnosis import needs_more_draws
from sharedparts.runs.results import Results, Task

# The budget of one chain, in sweeps × features × parts.
_BUDGET, _MOST_SWEEPS = 5e9, 16_500
_GROWTH = 4
# One evaluation of the gradient costs about as much as this many sweeps.
_SWEEPS_PER_GRADIENT = 10


def sample_until_converged(
    task: Task, progress: bool, history: History | None, checkpoint: Checkpoint | None
) -> Results:
    """Run the task's chains, and then lengthen them while more draws might pass the diagnosis.

    A task whose length was stated is run once. A resumed one passes through the same rounds as it
    would have without the interruption.
    """
    if history and checkpoint:
        task = task.with_settings(num_samples=checkpoint.planned_samples)
    results = sampling.sample(task, progress, history, checkpoint)
    while task.recipe["most_draws"] and needs_more_draws(results.posterior):
        done = task.recipe["num_samples"]
        wanted = min(_GROWTH * done, affordable_iterations(results) - task.recipe["num_warmup"])
        if wanted < 1.5 * done:
            break
        task = task.with_settings(num_samples=wanted)
        results = sampling.sample(task, progress, results.history, checkpoint)
    return results


def affordable_iterations(results: Results, budgets: float = 1) -> int:
    """Return how many iterations like this run's fit within so many default budgets."""
    sweeps = min(_BUDGET / work_of(results.task.corpus, results.structure), _MOST_SWEEPS)
    steps = results.history.stats.get("num_steps") if results.history else None
    return int(budgets * sweeps / (1 if steps is None else _SWEEPS_PER_GRADIENT * np.mean(steps)))
