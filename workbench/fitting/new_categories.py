"""Adding categories to a run. The new images learn from the parts, but do not change them."""

import dataclasses
from typing import Any

import jax
import joblib
import numpy as np

from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.gibbs import transfer
from sharedparts.inference.posterior.datatree import named_dataset
from sharedparts.inference.snapshots import conjugate_problem
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.numerics.precision import precision
from sharedparts.results import Results, site_axes
from sharedparts.storage.netcdf import as_arrays

_NUM_SWEEPS = 25


def with_new_categories(results: Results, new: Corpus) -> Results:
    """Each stored draw and each Θ̂ is completed by the new categories' sites, given its parts."""
    new = new.with_categories(sorted(set(new.labels.tolist())))
    task = dataclasses.replace(results.task, corpus=_joined(results.task.corpus, new))
    with precision(results.float64):
        problem = conjugate_problem(dataclasses.replace(task, corpus=new).call())
    if problem is None or problem.unshared or problem.weights_by_image:
        raise ValueError("Only shared_parts and author_topic have parts to lend to a new category.")
    draws, estimates = as_arrays(results.posterior["posterior"]), results.estimates
    num_chains, num_draws = draws["part_weights"].shape[:2]

    def complete(chain: int) -> tuple[Any, ...]:
        with precision(results.float64):
            states = range(chain, len(estimates["part_weights"]), num_chains)
            points = [_settled(problem, _at(estimates, state), state) for state in states]
            state, made = points[0], []
            for index in range(num_draws):
                state = transfer.step(problem, _at(draws, (chain, index)), state)
                made.append(jax.device_get(state.draw))
        return _stacked(made), _stacked([point.estimate for point in points]), points[0].assignments

    chains = joblib.Parallel(-1, backend="threading")(
        map(joblib.delayed(complete), range(num_chains))
    )
    own_draws, own_estimates, assignments = _stacked(chains)
    tree = results.posterior.copy()
    draws |= {name: np.concatenate([draws[name], x], axis=2) for name, x in own_draws.items()}
    posterior = named_dataset(draws, site_axes(tree), task.corpus)
    tree["posterior"] = posterior.assign_coords(draw=tree["posterior"]["draw"].values)
    estimates = estimates | {
        name: np.concatenate([estimates[name], np.concatenate(x.swapaxes(0, 1))], axis=1)
        for name, x in own_estimates.items()
    }
    assignments = np.concatenate([results.assignments, assignments], axis=1)
    return Results(
        task, tree, estimates, assignments, results.float64, None, None, results.background
    )


def _settled(problem: Problem, fitted: Draw, seed: int) -> transfer.TransferState:
    state = transfer.init(jax.random.key(seed), problem, fitted)
    for _ in range(_NUM_SWEEPS):
        state = transfer.step(problem, fitted, state)
    return state


def _joined(old: Corpus, new: Corpus) -> Corpus:
    if known := [label for label in new.categories if label in old.categories]:
        raise ValueError(f"The run already has the category {known[0]!r}. Give only new ones.")
    ends = np.concatenate([old.lengths, new.lengths]).cumsum()[:-1]
    sized = old.image_sizes is not None and new.image_sizes is not None
    return Corpus.from_arrays(
        np.split(np.concatenate([old.words, new.words]), ends),
        np.split(np.concatenate([old.positions, new.positions]), ends),
        old.labels.tolist() + new.labels.tolist(),
        old.num_words,
        categories=old.categories + new.categories,
        names=old.names + new.names,
        image_sizes=np.concatenate([old.image_sizes, new.image_sizes]) if sized else None,
        vocabulary=old.vocabulary,
    )


def _at(sites: Draw, index: Any) -> Draw:
    return {name: values[index] for name, values in sites.items()}


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
