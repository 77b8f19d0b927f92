"""A short Gibbs run that gives NUTS and SVI their starting point and initial scales."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.gibbs.blocked import BlockedGibbs
from sharedparts.inference.gibbs.collapsed import CollapsedGibbs
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.kernel import GibbsKernel, GibbsState
from sharedparts.inference.gibbs.starts import Searches
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.compilation import compiled

NUM_SWEEPS = 60
NUM_KEPT = 20


def starting_point(model: Model, rng_key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Draw:
    """Find initial values for a gradient method, by running 60 Gibbs sweeps.

    The sweeps begin where all the Gibbs kernels do. If those kernels do not support the model, the
    sweeps run on the most similar built-in model, and any site that it lacks is left out.

    Args:
        model: `shared_parts`, a related model, or your own.
        rng_key: A JAX random key.
        *args: The model's positional arguments.
        **kwargs: The model's keyword arguments.

    Returns:
        The point estimate given the last assignments, by site name, for
        `numpyro.infer.init_to_value`.

    Raises:
        ValueError: If no starting value is known for any of the model's sites.

    Example:
        Start NumPyro's own NUTS::

            values = starting_point(shared_parts, jax.random.key(0), corpus, num_parts=4)
            kernel = NUTS(shared_parts, init_strategy=init_to_value(values=values))
    """
    call = ModelCall(model, args, kwargs)
    problem = read_problem(call, read_structure(call))
    point = preliminary_run(problem, rng_key, *Searches().starts([rng_key], problem, {}, None))[0]
    if not point:
        raise ValueError(
            f"No starting point is known for this model, because {problem.structure.edit}. Use one "
            "of NumPyro's own strategies, such as init_to_median."
        )
    return point


def preliminary_run(problem: Problem, key: PRNGKeyArray, given: Draw) -> tuple[Draw, Draw]:
    """Run the Gibbs sweeps, and return the point estimate and the last `NUM_KEPT` draws."""
    structure, sites = problem.structure, problem.program.latent
    if not (structure.has_estimates or (structure.observes and problem.corpus.num_words)):
        return {}, {}
    if not structure.has_estimates:
        problem = _nearest_built_in(problem)
    sampler = CollapsedGibbs if problem.structure.conjugate else BlockedGibbs
    kernel = sampler(shared_parts).without_model()
    state = kernel.start(key, problem, given)
    state, kept = _sweeps(kernel, problem, state._replace(iteration=state.iteration - NUM_SWEEPS))
    point = estimate(problem, state.assignments, state.draw)
    usable = [
        name for name in kept if name in sites and sites[name].value.shape == point[name].shape
    ]
    return {name: point[name] for name in usable}, {name: kept[name] for name in usable}


def _nearest_built_in(problem: Problem) -> Problem:
    """Return the problem for the built-in model that is most like this one."""
    structure, corpus = problem.structure, jax.device_get(problem.corpus)
    model = unshared_parts if structure.unshared else shared_parts
    if not structure.has_positions:
        model = lda if structure.weights_by_image else author_topic
    priors = jax.device_get(problem.stated_priors) or Priors()
    call = ModelCall(model, (corpus, structure.num_parts, priors, structure.images_move), {})
    with jax.core.eval_context():
        return read_problem(call, read_structure(call))


@partial(compiled, static=(0,))
def _sweeps(kernel: GibbsKernel, problem: Problem, state: GibbsState) -> tuple[GibbsState, Draw]:
    """Run `NUM_SWEEPS` sweeps, keeping the latest draws in a circular buffer."""

    def sweep(index: Array, carry: tuple[GibbsState, Draw]) -> tuple[GibbsState, Draw]:
        state = kernel.step(problem, carry[0])
        return state, jax.tree.map(
            lambda rows, x: rows.at[index % NUM_KEPT].set(x), carry[1], state.draw
        )

    kept = jax.tree.map(lambda value: value[None].repeat(NUM_KEPT, axis=0), state.draw)
    return jax.lax.fori_loop(0, NUM_SWEEPS, sweep, (state, kept))
