"""Everything that a fit has learned, and how it is assembled from finished chains."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sharedparts.inference.chains import Chains
from sharedparts.inference.history import History
from sharedparts.inference.posterior.alignment import match_parts, reordered, with_origin_fixed
from sharedparts.inference.posterior.datatree import algorithm_attrs, posterior_tree, sample_stats
from sharedparts.inference.reading.released import changed_likelihood
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.precision import precision
from sharedparts.storage.netcdf import as_arrays

# Scoring takes time for each state, part and category. Past this, one state a chain must do.
_CHEAP_TO_SCORE = 1024


class Background(NamedTuple):
    """Images with no object, and point estimates for them as one category."""

    corpus: Corpus
    estimates: Draw


@dataclass(eq=False)
class Task:
    """What is fitted to what. `model` is None if a user's own was not given again to `load`."""

    recipe: dict[str, Any]
    model: Model | None
    corpus: Corpus
    num_parts: int
    priors: Priors

    def call(self) -> ModelCall:
        if self.model is None:
            raise ValueError(
                f"This run was made with your own model ({self.recipe['model']}), which a file "
                "cannot hold. Pass it again: load(path, model=...)."
            )
        # Names and the vocabulary are static, so a change in them would force a compilation.
        names = tuple(map(str, range(len(self.corpus))))
        corpus = dataclasses.replace(self.corpus, names=names, vocabulary=None, image_sizes=None)
        arguments = {"num_parts": self.num_parts, "priors": self.priors}
        return ModelCall(
            self.model, (corpus,), arguments | {"reference": bool(self.recipe["reference"])}
        )


@dataclass(eq=False)
class Results:
    """The first states of `estimates` are the chains' last, and go with `assignments`."""

    task: Task
    posterior: xr.DataTree
    estimates: Draw
    assignments: NDArray[np.int32] | None
    float64: bool
    changed_site: str | None  # Where an edited model's likelihood differs from eq. (14).
    history: History | None  # None once categories have been added.
    background: Background | None = None
    temperature: float | None = None
    cache: dict[str, Any] = field(default_factory=dict)


def assemble(task: Task, chains: Chains) -> Results:
    """Relabel the parts and fix the origin, alike in the draws, estimates and assignments."""
    history, call = chains.resumable(), task.call()
    history = history._replace(blocks=(history.draws(),))
    chains.history = history  # Lets go of the blocks.
    assignments, last = chains.snapshot()
    count = history.iteration - chains.plan.num_warmup
    states = [{name: total / count for name, total in history.estimate_sums.items()} or last]
    if task.num_parts * task.corpus.num_categories <= _CHEAP_TO_SCORE:
        states += [each for at, each in history.estimates.items() if at < history.iteration]
    estimates = {name: np.stack([state[name] for state in states], axis=1) for name in last}
    warmup = chains.plan.num_warmup
    changed_site = changed_likelihood(call)
    if changed_site is None:
        estimates = with_origin_fixed(estimates, task.corpus)

    tree = xr.DataTree()
    if len(history.numbers):  # A time budget can end a run within its warm-up.
        stats = {name: values[:, warmup:] for name, values in history.stats.items()}
        with precision(history.float64):
            tree = posterior_tree(call, history.draws(), stats, numbers=history.numbers)
    if "alignment" in tree.children:
        orders = _orders_like(tree["posterior"], estimates)
        estimates = reordered(estimates, orders, site_axes(tree))
        if assignments is not None:
            assignments = _renumbered(assignments, orders[:, 0], task.corpus)
    if warmup:
        tree["warmup_sample_stats"] = sample_stats(
            {name: values[:, :warmup] for name, values in history.stats.items()}
        )
    tree.attrs |= algorithm_attrs(chains.kernel)
    estimates = {name: np.concatenate(values.swapaxes(0, 1)) for name, values in estimates.items()}
    return Results(task, tree, estimates, assignments, history.float64, changed_site, history)


def site_axes(tree: xr.DataTree) -> dict[str, list[str]]:
    """The names of each site's axes after chain and draw."""
    return {
        str(name): list(map(str, site.dims[2:]))
        for name, site in tree["posterior"].data_vars.items()
    }


def _orders_like(posterior: Any, estimates: Draw) -> NDArray[np.intp]:
    """For each chain and state, the order that matches Θ̂ to that chain's last relabelled draw."""
    last = as_arrays(posterior.isel(draw=-1))

    def order(chain: int, state: int) -> NDArray[np.intp]:
        pair = {name: np.stack([last[name][chain], estimates[name][chain, state]]) for name in last}
        orders, _ = match_parts({name: values[:, None] for name, values in pair.items()})
        return np.take_along_axis(orders[1, 0], np.argsort(orders[0, 0]), axis=-1)

    chains, states = map(range, estimates["part_weights"].shape[:2])
    return np.array([[order(chain, state) for state in states] for chain in chains])


def _renumbered(assignments: NDArray[Any], orders: NDArray[Any], corpus: Corpus) -> NDArray[Any]:
    numbers = np.argsort(orders).astype(np.int32)
    if numbers.ndim == 2:
        return np.take_along_axis(numbers, assignments, axis=1)
    categories = corpus.category_index[corpus.image_index]
    return numbers[np.arange(len(numbers))[:, None], categories, assignments]
