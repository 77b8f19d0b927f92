"""The assignments and the point estimate Θ̂ that go with any kernel's state."""

from functools import partial
from typing import Any

import jax
from jaxtyping import Array
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.gibbs.estimates import draw_assignments, estimate
from sharedparts.inference.gibbs.kernel import GibbsState
from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw, ModelCall


def snapshot(kernel: MCMCKernel, problem: Problem, state: Any) -> tuple[Array | None, Draw]:
    """If the Gibbs samplers refuse the model, a draw stands in for Θ̂, and z may be unknown."""
    if isinstance(state, GibbsState):
        return state.assignments, estimate(problem, state.assignments, state.draw, state.belief)
    draw, structure = sites_of(kernel, problem.call, state), problem.structure
    if not structure.has_mixture:
        return None, draw
    assignments = _assignments(state.rng_key, problem, draw)
    return assignments, estimate(problem, assignments, draw) if structure.has_estimates else draw


@partial(jax.jit, static_argnums=0)
def sites_of(kernel: MCMCKernel, call: ModelCall, state: Any) -> Draw:
    """The draw that a state holds."""
    return kernel.postprocess_fn(call.args, call.kwargs)(getattr(state, kernel.sample_field))


@jax.jit
def _assignments(key: Array, problem: Problem, draw: Draw) -> Array:
    return draw_assignments(key, problem.mixture(draw), problem.corpus)
