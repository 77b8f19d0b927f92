"""A starting point for gradient methods, from a short Gibbs run."""

from functools import partial
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from sharedparts.inference.conjugate.problem import Problem, read_problem
from sharedparts.inference.gibbs import collapsed
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.inference.start import first_assignments as start
from sharedparts.model import Priors, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import Draw, Model, ModelCall, latent_values

NUM_SWEEPS = 60
NUM_KEPT = 20


def starting_point(model: Model, rng_key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Draw:
    """Θ̂ after 60 sweeps of `CollapsedGibbs` from the start that all the Gibbs kernels share.

    Pass it to `numpyro.infer.init_to_value`. `args` and `kwargs` are the model's. For an edited
    model, the sweeps run on the nearest built-in one, and sites that it lacks are left out.
    """
    return warm_start(ModelCall(model, args, kwargs), rng_key)[0]


def warm_start(call: ModelCall, key: PRNGKeyArray) -> tuple[Draw, Draw]:
    """Θ̂ after the sweeps, and the last few draws."""
    problem, shapes = nearest_problem(call), latent_values.eval_shape(call)
    if problem is None:
        return {}, {}
    point, kept = _sweeps(problem, start.init(key, problem, {}))
    usable = [name for name in point if name in shapes and shapes[name].shape == point[name].shape]
    return {name: point[name] for name in usable}, {name: kept[name] for name in usable}


@jax.jit
def _sweeps(problem: Problem, state: GibbsState) -> tuple[Draw, Draw]:
    def sweep(index: Any, carry: tuple[GibbsState, Draw]) -> tuple[GibbsState, Draw]:
        state = collapsed.step(problem, carry[0])
        return state, jax.tree.map(partial(_put, index % NUM_KEPT), carry[1], state.draw)

    kept = jax.tree.map(lambda value: value[None].repeat(NUM_KEPT, axis=0), state.draw)
    state, kept = jax.lax.fori_loop(0, NUM_SWEEPS, sweep, (state, kept))
    return estimate(problem, state.assignments, state.draw), kept


def nearest_problem(call: ModelCall) -> Problem | None:
    """The built-in model with the same sites, under the call's `Priors` or the default ones."""
    shapes = latent_values.eval_shape(call)
    if not {"part_weights", "word_probs"} <= shapes.keys():
        return None
    model = unshared_parts if shapes["word_probs"].ndim == 3 else shared_parts
    if "part_mean" not in shapes:
        model = lda if "image" in call.plates()["part_weights"].values() else author_topic
    stated = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Priors)]
    settings = {
        "num_parts": shapes["part_weights"].shape[-1],
        "priors": stated[0] if stated else None,
        "reference": "reference" in shapes,
    }
    return read_problem(ModelCall(model, (call.corpus,), settings))


def _put(index: Any, array: Any, value: Any) -> Any:
    return array.at[index].set(value)
