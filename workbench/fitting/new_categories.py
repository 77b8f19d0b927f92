"""Adding categories to a run. The new images use the fitted parts, but do not change them.

The method is to run the blocked Gibbs sampler on the new images, with the parts fixed at each
stored draw in turn.
"""

import dataclasses

import jax
import joblib
import numpy as np
from jaxtyping import Array
from scipy.special import entr, softmax

from sharedparts.inference import BlockedGibbs
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.kernel import GibbsState
from sharedparts.inference.posterior.datatree import draw_numbers, named_dataset, sites_in
from sharedparts.inference.posterior.overview import with_overview
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.summary import parameters_of, with_deterministic
from sharedparts.inputs.joining import concatenated
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import stacked, take
from sharedparts.runs.results import Results, Task

_NUM_SWEEPS = 25


def with_new_categories(results: Results, new: Corpus) -> Results:
    """Extend each stored draw and each Θ̂ with the new categories' sites, given its parts."""
    new = new.with_categories(sorted(set(new.labels.tolist())))
    # This raises if the model has changed.
    call, old = results.task.call(), results.task.structure()
    own = [name for name in old.latent if {"category", "image"} & {*old.sites[name].dims}]
    held_rows = any(
        not old.samples(role) for role in old.roles if "reference" in role or "weights" in role
    )
    if (
        not old.conjugate
        or old.unshared
        or old.weights_by_image
        or old.scoring != "stock"
        or held_rows
    ):
        raise ValueError(
            "Only shared_parts and author_topic, with any priors, have parts to lend to a new "
            "category, and positions must have two axes. add_categories cannot be used with this "
            "run, so fit its model to the old and the new images together."
        )
    task = results.task.on(_joined(results.task.corpus, new))
    with precision(results.float64):
        problem = results.task.on(new).problem()
    sites = {name: old.sites[name] for name in own}
    steps = tuple(step for step in problem.structure.steps if sites.keys() >= {*step.sites})
    structure = dataclasses.replace(problem.structure, sites=sites, origin=None, steps=steps)
    kernel = BlockedGibbs(call.model).without_model()
    draws, estimates = sites_in(results.posterior, old), results.estimates
    num_chains, num_draws = draws[own[0]].shape[:2]

    def holding(fitted: Draw) -> Problem:
        return problem.holding(
            structure, {name: fitted[name] for name in old.latent if name not in own}
        )

    def warmed_up(number: int) -> tuple[GibbsState, Draw]:
        """Warm up the new categories' sites, given the parts of one stored estimate.

        The weights start at the mean of the fitted categories, and each reference position starts
        from its image's centroid.
        """
        given, fitted = holding(take(estimates, number)), take(results.parameters, number)
        weights = np.tile(fitted.part_weights.mean(axis=0), (new.num_categories, 1))
        start = {"part_weights": weights}
        if fitted.reference is not None:
            sums = np.zeros((len(new), new.num_axes))
            np.add.at(sums, new.image_index, new.positions - weights[0] @ fitted.part_mean[0])
            start["reference"] = sums / np.maximum(new.lengths, 1)[:, None]
        state = kernel.start(jax.random.PRNGKey(number), given, given.updated({}, **start))
        for _ in range(_NUM_SWEEPS):
            state = _step(kernel, given, state)
        return state, estimate(given, state.assignments, state.draw)

    def complete(chain: int) -> tuple[Draw, Draw, Array]:
        with precision(results.float64):
            states, points = zip(
                *map(warmed_up, range(chain, len(estimates[own[0]]), num_chains)), strict=True
            )
            state, made = states[0], []
            for index in range(num_draws):
                state = _step(kernel, holding(take(draws, (chain, index))), state)
                made.append(jax.device_get(state.draw))
        return (
            stacked(made),
            stacked([{name: x[name] for name in own} for x in points]),
            states[0].assignments,
        )

    chains = joblib.Parallel(-1, backend="threading")(
        map(joblib.delayed(complete), range(num_chains))
    )
    own_draws, own_estimates, assignments = stacked(chains)
    weights = old.roles["part_weights"]
    own_estimates[weights] = as_narrow_as(estimates[weights], own_estimates[weights])
    draws |= {name: np.concatenate([draws[name], x], axis=2) for name, x in own_draws.items()}
    estimates = estimates | {
        name: np.concatenate([estimates[name], np.concatenate(x.swapaxes(0, 1))], axis=1)
        for name, x in own_estimates.items()
    }
    assert results.assignments is not None
    return _with_sites(
        results, task, draws, estimates, np.hstack([results.assignments, assignments])
    )


def as_narrow_as(fitted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sharpen each row of `weights` with a power, until its entropy falls to the mean of `fitted`.

    The parts are adapted to the categories that they were fitted with, so each of those needs only
    a few parts. A new category spreads its weight over many, and without sharpening it would beat
    the old categories on any unusual image.
    """
    target, logs = entr(fitted).sum(axis=-1).mean(), np.log(weights)
    narrowed = weights
    for power in np.geomspace(1.02, 8, 100):
        too_broad = entr(narrowed).sum(axis=-1, keepdims=True) > target
        sharper = np.maximum(softmax(power * logs, axis=-1), weights.min(axis=-1, keepdims=True))
        narrowed = np.where(too_broad, sharper / sharper.sum(axis=-1, keepdims=True), narrowed)
    return narrowed.astype(weights.dtype)


def _with_sites(
    results: Results, task: Task, draws: Draw, estimates: Draw, assignments: np.ndarray
) -> Results:
    tree, call, structure = results.posterior.copy(), task.call(), results.task.structure()
    with precision(results.float64):
        draws, estimates = (
            with_deterministic(call, structure, each) for each in (draws, estimates)
        )
        parameters = parameters_of(call, structure, estimates)
    tree["posterior"] = named_dataset(draws, structure.dims, task.corpus, draw_numbers(tree))
    fitted = with_overview(tree), estimates, parameters, assignments
    backgrounds = results.clutter, results.background, results.background_parameters
    return Results(task, results.structure, *fitted, results.float64, None, *backgrounds)


_step = compiled(BlockedGibbs.step, static=(0,))


def _joined(old: Corpus, new: Corpus) -> Corpus:
    if known := [label for label in new.categories if label in old.categories]:
        raise ValueError(f"The run already has the category {known[0]!r}. Give only new ones.")
    return concatenated([old, new]).with_categories(old.categories + new.categories)
