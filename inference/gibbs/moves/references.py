"""Draw each image's reference position r from the Gaussian of eq. (9)."""

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import e_step, gaussians_of, m_step
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State


def _given_the_draw(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    gaussians = gaussians_of(problem.parameters(state.draw))
    belief = e_step(problem, state.statistics.image_parts, gaussians)
    return state._replace(draw=problem.updated(state.draw, reference=belief.draw(key))), 1.0


def _after_em(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    """One direct EM iteration for all images, in O(MP). The chain goes on from the new belief."""
    assert state.belief is not None
    image_parts = state.statistics.image_parts
    belief = e_step(problem, image_parts, m_step(problem, image_parts, state.belief))
    draw = problem.updated(state.draw, reference=belief.draw(key))
    return state._replace(draw=draw, belief=belief), 1.0


draw_references = Move("normal draw", ("reference",), _given_the_draw)
refresh_beliefs = Move("EM iteration and normal draw", ("reference",), _after_em)
