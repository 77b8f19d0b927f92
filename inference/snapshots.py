"""Extraction of the assignments and the point estimate Θ̂ from the state of any kernel."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from sharedparts.inference.gibbs.estimates import draw_assignments, estimate
from sharedparts.inference.gibbs.kernel import GibbsState
from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import run_rarely


def snapshot(
    problem: Problem, state: Any, sites: Callable[[Problem, Any], Draw]
) -> tuple[Array | None, Draw]:
    """Return the assignments z and the point estimate Θ̂ for one chain's state.

    A Gibbs state holds z. For any other kernel, z is drawn given the state's sites.

    Args:
        problem: The model and its data.
        state: The state of one chain.
        sites: A function that returns the values of the model's sites at a state.

    Returns:
        The assignments, or None if no mixture could be read from the model, and Θ̂. If the Gibbs
        samplers do not support the model, the current draw is returned in place of Θ̂.
    """
    if isinstance(state, GibbsState):
        return state.assignments, estimate(
            problem, state.assignments, state.draw, state.reference_posterior
        )
    draw, structure = sites(problem, state), problem.structure
    if not structure.has_mixture:
        return None, draw
    assignments = _assignments(state.rng_key, problem, draw)
    return assignments, estimate(problem, assignments, draw) if structure.has_estimates else draw


@run_rarely
def _assignments(key: Array, problem: Problem, draw: Draw) -> Array:
    return draw_assignments(key, problem.mixture(draw), problem.corpus)
