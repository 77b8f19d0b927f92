"""A starting point for gradient methods, from a short Gibbs run."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.gibbs.blocked import BlockedGibbs
from sharedparts.inference.gibbs.collapsed import CollapsedGibbs
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.compilation import compiled

NUM_SWEEPS = 60
NUM_KEPT = 20


def starting_point(model: Model, rng_key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Draw:
    """Θ̂ after 60 Gibbs sweeps from the start that all the Gibbs kernels share.

    Pass it to `numpyro.infer.init_to_value`. `args` and `kwargs` are the model's. If the Gibbs
    kernels refuse the model, the sweeps run on the nearest built-in one, and sites that it lacks
    are left out.
    """
    call = ModelCall(model, args, kwargs)
    return preliminary_run(read_problem(call, read_structure(call)), rng_key)[0]


def preliminary_run(problem: Problem, key: PRNGKeyArray) -> tuple[Draw, Draw]:
    """Θ̂ after the sweeps, and the last few draws."""
    structure, sites = problem.structure, problem.program.latent
    if not (structure.has_estimates or (structure.has_parameters and problem.corpus.num_words)):
        return {}, {}
    if not structure.has_estimates:
        problem = _nearest_built_in(problem)
    sampler = CollapsedGibbs if problem.structure.conjugate else BlockedGibbs
    kernel = sampler(shared_parts).without_model()
    state = kernel.start(key, problem, {})
    state, kept = _sweeps(kernel, problem, state._replace(iteration=state.iteration - NUM_SWEEPS))
    point = estimate(problem, state.assignments, state.draw)
    usable = [
        name for name in kept if name in sites and sites[name].value.shape == point[name].shape
    ]
    return {name: point[name] for name in usable}, {name: kept[name] for name in usable}


def _nearest_built_in(problem: Problem) -> Problem:
    structure, corpus = problem.structure, jax.device_get(problem.corpus)
    model = unshared_parts if structure.unshared else shared_parts
    if not structure.has_positions:
        model = lda if structure.weights_by_image else author_topic
    priors = jax.device_get(problem.stated_priors) or Priors(origin=corpus.positions.mean(axis=0))
    call = ModelCall(model, (corpus, structure.num_parts, priors, structure.images_move), {})
    with jax.core.eval_context():
        return read_problem(call, read_structure(call))


@partial(compiled, static=(0,))
def _sweeps(kernel: GibbsKernel, problem: Problem, state: GibbsState) -> tuple[GibbsState, Draw]:
    def sweep(index: Array, carry: tuple[GibbsState, Draw]) -> tuple[GibbsState, Draw]:
        state = kernel.step(problem, carry[0])
        return state, jax.tree.map(
            lambda rows, x: rows.at[index % NUM_KEPT].set(x), carry[1], state.draw
        )

    kept = jax.tree.map(lambda value: value[None].repeat(NUM_KEPT, axis=0), state.draw)
    return jax.lax.fori_loop(0, NUM_SWEEPS, sweep, (state, kept))
