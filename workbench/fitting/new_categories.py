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
from sharedparts.inference.reading.outline import Outline
from sharedparts.inference.reading.planning import Planner
from sharedparts.inference.reading.summary import parameters_of, with_deterministic
from sharedparts.inputs.joining import concatenated
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.corpus import with_scales_of
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import stacked, take
from sharedparts.model.parameters import Parameters
from sharedparts.model.structure import Structure
from sharedparts.runs.results import Results, Task

# The warm-up of the paper's model, and that of others, whose moves may have to adapt.
_NUM_SWEEPS, _NUM_ADAPTING_SWEEPS = 25, 200


def with_new_categories(results: Results, new: Corpus) -> Results:
    """Extend each stored draw and each Θ̂ with the new categories' sites, given its parts."""
    train = results.task.corpus
    new = with_scales_of(train, new.with_categories(sorted(set(new.labels.tolist()))))
    task, old = results.task.on(_joined(train, new)), results.task.structure()
    kernel = BlockedGibbs(results.task.call().model).without_model()
    with precision(results.float64):
        problem, structure = _own_problem(results.task, new)
    own, warmup = structure.latent, _NUM_SWEEPS if old.conjugate else _NUM_ADAPTING_SWEEPS
    draws, estimates = sites_in(results.posterior, old), results.estimates
    num_chains, num_draws = draws[own[0]].shape[:2]

    def holding(fitted: Draw) -> Problem:
        return problem.holding(
            structure, {name: fitted[name] for name in old.latent if name not in own}
        )

    def warmed_up(number: int) -> tuple[GibbsState, Draw]:
        """Warm up the new categories' sites, given the parts of one stored estimate."""
        given = holding(take(estimates, number))
        start = given.updated({}, **_start(take(results.parameters, number), new))
        state = kernel.first_state(jax.random.PRNGKey(number), given, warmup, start)
        for _ in range(warmup):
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
    own_estimates = {name: np.concatenate(x.swapaxes(0, 1)) for name, x in own_estimates.items()}
    if old.conjugate and not train.columns:
        weights = old.roles["part_weights"]
        own_estimates[weights] = as_narrow_as(estimates[weights], own_estimates[weights])
    # A category that was listed without any image gives its place to the new one.
    places = {label: n for n, label in enumerate(train.categories + new.categories)}
    rows = [places[label] for label in task.corpus.categories]

    def extended(earlier: Draw, added: Draw) -> Draw:
        found = dict(earlier)
        for name, values in added.items():
            dim = "image" if "image" in (dims := old.dims[name]) else "category"
            joined = np.concatenate([earlier[name], values], axis := dims.index(dim) - len(dims))
            found[name] = joined if dim == "image" else joined.take(rows, axis)
        return found

    assert results.assignments is not None
    sites = extended(draws, own_draws), extended(estimates, own_estimates)
    return _with_sites(results, task, *sites, np.hstack([results.assignments, assignments]))


def _own_problem(task: Task, new: Corpus) -> tuple[Problem, Structure]:
    """Return the model of the new images, and a structure that has only their own sites."""
    old = task.structure()
    own = {x: old.sites[x] for x in old.latent if {"category", "image"} & {*old.sites[x].dims}}
    shared = {*old.latent} - own.keys()
    held_rows = any(not old.samples(x) for x in old.roles if "reference" in x or "weights" in x)
    can_add = old.has_estimates and old.uses_category and old.scoring in ("stock", "model")
    if can_add and own and not (old.unshared or held_rows):
        problem, fitted = task.on(new).problem(), task.fitted_call().program.sites
        if all(problem.program.sites[x].value.shape == fitted[x].value.shape for x in shared):
            steps = tuple(Planner(problem, Outline(problem)).steps(held=shared))
            return problem, dataclasses.replace(
                problem.structure, sites=own, origin=None, steps=steps
            )
    raise ValueError(
        "This run's model has no parts to lend to a new category. That takes parts that the "
        "categories share, and sites of their own in the plate 'category'. Fit the model to the "
        "old and the new images together instead."
    )


def _start(fitted: Parameters, new: Corpus) -> Draw:
    """Start the weights at the old categories' mean, and each image's shift at its centroid."""
    weights = np.tile(fitted.part_weights.mean(axis=0), (new.num_categories, 1))
    if fitted.reference is None or fitted.part_mean is None:
        return {"part_weights": weights}
    sums = np.zeros((len(new), new.num_axes))
    np.add.at(sums, new.image_index, new.positions - weights[0] @ fitted.part_mean[0])
    return {"part_weights": weights, "reference": sums / np.maximum(new.lengths, 1)[:, None]}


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
    return Results(
        task,
        results.structure,
        *fitted,
        results.float64,
        None,
        *backgrounds,
        warnings=results.warnings,
    )


_step = compiled(BlockedGibbs.step, static=(0,))


def _joined(old: Corpus, new: Corpus) -> Corpus:
    if known := [label for label in new.categories if label in old.labels.tolist()]:
        raise ValueError(f"The run already has the category {known[0]!r}. Give only new ones.")
    categories = [*dict.fromkeys(old.categories + new.categories)]
    return with_scales_of(old, concatenated([old, new]).with_categories(categories))
