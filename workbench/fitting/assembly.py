"""Assembling the `Results` of a fit from its finished chains."""

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sharedparts.inference.chains import Chains
from sharedparts.inference.posterior.alignment import match_parts, renumbered, with_frame_fixed
from sharedparts.inference.posterior.datatree import posterior_tree, sample_stats, sites_in
from sharedparts.inference.posterior.export import with_algorithm
from sharedparts.inference.posterior.overview import with_overview
from sharedparts.inference.posterior.searches import with_search
from sharedparts.inference.reading.summary import parameters_of, with_deterministic
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.structure import Structure
from sharedparts.runs.results import Results, Task

# Scoring time grows with states × parts × categories. Above this number of parts × categories, only
# one state per chain is kept.
_CHEAP_TO_SCORE = 1024


def assemble(task: Task, chains: Chains) -> Results:
    """Build the results, relabelling the parts and fixing the origin of positions.

    The draws, the point estimates and the assignments are all transformed consistently.
    """
    history, call, structure = chains.resumable(), task.fitted_call(), task.structure()
    history = history._replace(blocks=(history.draws(),))
    chains.history = history  # Free the separate blocks of draws.
    assignments, last = chains.snapshot()
    warmup = chains.plan.num_warmup
    means = {
        name: total / (history.iteration - warmup) for name, total in history.estimate_sums.items()
    }
    # Discrete sites keep their last value, since their mean may not be a valid value.
    states = [last | {name: x for name, x in means.items() if last[name].dtype.kind == "f"}]
    if task.num_parts * task.corpus.num_categories <= _CHEAP_TO_SCORE:
        states += [each for at, each in history.estimates.items() if at < history.iteration]
    estimates = {name: np.stack([state[name] for state in states], axis=1) for name in last}
    estimates, tree = with_frame_fixed(estimates, structure, task.corpus, pivot=0), xr.DataTree()

    with precision(history.float64):
        if len(history.numbers):  # A time budget can end a run within its warm-up.
            stats = {name: values[:, warmup:] for name, values in history.stats.items()}
            tree = posterior_tree(call, structure, history.draws(), stats, numbers=history.numbers)
            tree = with_search(with_overview(tree), call, structure, history.search)
        if "alignment" in tree.children:
            orders = _orders_like(
                take(sites_in(tree, structure), np.s_[:, -1]), estimates, call, structure
            )
            estimates = renumbered(estimates, orders, structure)
            if assignments is not None:
                assignments = _reassigned(assignments, orders[:, 0], structure, task.corpus)
        estimates = {name: np.concatenate(x.swapaxes(0, 1)) for name, x in estimates.items()}
        estimates = with_deterministic(call, structure, estimates)
        parameters = parameters_of(call, structure, estimates)
    if warmup:
        tree["warmup_sample_stats"] = sample_stats(take(history.stats, np.s_[:, :warmup]))
    tree = with_algorithm(tree, chains.kernel, chains.last_states())
    return Results(
        task, structure, tree, estimates, parameters, assignments, history.float64, history
    )


def _orders_like(
    last: Draw, estimates: Draw, call: ModelCall, structure: Structure
) -> NDArray[np.intp]:
    """Find the permutation of parts that matches each Θ̂ to its chain's last relabelled draw."""
    both = {name: np.hstack([last[name][:, None], estimates[name]]) for name in structure.latent}
    parameters = parameters_of(call, structure, both)

    def order(chain: int, state: int) -> NDArray[np.intp]:
        pair = take(parameters, (chain, np.array([[0], [state]])))
        orders, _ = match_parts(pair, structure.unshared)
        return np.take_along_axis(orders[1, 0], np.argsort(orders[0, 0]), axis=-1)

    num_chains, count = parameters.part_weights.shape[:2]
    return np.array(
        [[order(chain, state) for state in range(1, count)] for chain in range(num_chains)]
    )


def _reassigned(
    assignments: NDArray[np.int32], orders: NDArray[np.intp], structure: Structure, corpus: Corpus
) -> NDArray[np.int32]:
    orders = orders if structure.unshared else orders[:, None]
    components = np.arange(structure.num_parts + sum(structure.clutter), dtype=np.int32)
    numbers = np.tile(components, (*orders.shape[:2], 1))
    starts = components[structure.copy_span][:: structure.num_parts]
    numbers[..., structure.copy_span] = np.concatenate([np.argsort(orders) + x for x in starts], -1)
    banks = corpus.category_index[corpus.image_index] * structure.unshared
    return numbers[np.arange(len(numbers))[:, None], banks, assignments]
