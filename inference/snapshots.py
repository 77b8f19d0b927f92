"""The assignments and the point estimate Θ̂ that go with any kernel's state."""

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
    """If the Gibbs samplers refuse the model, a draw stands in for Θ̂, and z may be unknown."""
    if isinstance(state, GibbsState):
        return state.assignments, estimate(problem, state.assignments, state.draw, state.belief)
    draw, structure = sites(problem, state), problem.structure
    if not structure.has_mixture:
        return None, draw
    assignments = _assignments(state.rng_key, problem, draw)
    return assignments, estimate(problem, assignments, draw) if structure.has_estimates else draw


@run_rarely
def _assignments(key: Array, problem: Problem, draw: Draw) -> Array:
    return draw_assignments(key, problem.mixture(draw), problem.corpus)
