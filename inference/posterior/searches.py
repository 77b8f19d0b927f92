"""A posterior's group `search`: what the searches reached, and which optima no chain visits."""

import jax
import numpy as np
import xarray as xr

from sharedparts.inference.posterior.datatree import sites_in
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.start.optima import similarity
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import appearances_at, measurements
from sharedparts.model.numerics.trees import take
from sharedparts.model.program import at_each_draw
from sharedparts.model.structure import Structure

_MOST_DRAWS_COMPARED = 100  # Per chain.


def with_search(
    tree: xr.DataTree, call: ModelCall, structure: Structure, record: Draw
) -> xr.DataTree:
    """Add the group `search`, if the chains began with searches.

    It has each chain's `nats_behind` and `reached`. It also has `unvisited`, which holds the nats
    behind the best of each close optimum that is not the nearest one to any draw.
    """
    if not record:
        return tree
    draws, unvisited = sites_in(tree, structure), []
    for bank in np.unique(record.get("bank", [])):
        own = record["bank"] == bank
        # Without all the sites, the chains can only be taken to have stayed in the best optimum.
        nearest, optima = {0}, record["responsibilities"][own]
        if draws.keys() >= {*structure.latent}:
            latent = {name: draws[name] for name in structure.latent}
            probed = _probed(call, structure, latent, record["probes"][own][0])
            nearest = {int(np.argmax([similarity(x, each) for each in optima])) for x in probed}
        unvisited += [x for n, x in enumerate(record["optimum_nats"][own]) if n not in nearest]
    by_chain = {name: ("search", record[name]) for name in ("nats_behind", "reached")}
    tree["search"] = xr.Dataset(by_chain | {"unvisited": ("optimum", np.sort(unvisited))})
    return tree


def _probed(call: ModelCall, structure: Structure, draws: Draw, probes: np.ndarray) -> np.ndarray:
    """Return the probes' responsibilities under evenly spaced draws of all chains."""
    corpus, count = jax.device_get(call.corpus), next(iter(draws.values())).shape[1]
    features = (
        appearances_at(corpus, "word"),
        measurements(corpus, structure.marks),
        corpus.image_index,
    )
    draws = take(draws, np.s_[:, :: -(-count // _MOST_DRAWS_COMPARED)])
    problem = read_problem(call, structure)
    found = at_each_draw(
        _responsibilities,
        draws,
        2,
        problem,
        take(features, probes),
        work=len(probes) * problem.num_parts,
    )
    return found.reshape(-1, *found.shape[2:])


def _responsibilities(problem: Problem, features: tuple, draw: Draw) -> jax.Array:
    logs = jax.vmap(problem.mixture(draw).log_joints())(*features)
    return jax.nn.softmax(logs)[:, problem.structure.part_span]
