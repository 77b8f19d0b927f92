"""Draw the part weights θ and the word probabilities φ from their Dirichlet conditionals."""

from jaxtyping import PRNGKeyArray

from sharedparts.inference.conditionals import pseudo_counts
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.model.numerics.variates import dirichlet


def _draw_weights(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    counts, _ = pseudo_counts(problem, state.statistics, state.draw)
    return state._replace(
        draw=problem.updated(state.draw, part_weights=dirichlet(key, counts))
    ), 1.0


def _draw_appearance(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    _, counts = pseudo_counts(problem, state.statistics, state.draw)
    return state._replace(draw=problem.updated(state.draw, word_probs=dirichlet(key, counts))), 1.0


draw_weights = Move("Dirichlet draw", ("part_weights",), _draw_weights)
draw_appearance = Move("Dirichlet draw", ("word_probs",), _draw_appearance)
