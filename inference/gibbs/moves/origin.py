"""Add c to every μ and take it from every r and ζ, with c drawn from its conditional.

Only the priors of μ and ζ depend on c, and updates of one site at a time hardly move it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.conditionals import Belief, gaussians_of
from sharedparts.inference.density import total
from sharedparts.inference.gibbs.moves.target import Normal, log_ratio, terms_at
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.inference.symmetries import shifted
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.structure import Step


def _update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
    (_, _, parts, references), origin = problem.priors, problem.structure.origin
    assert parts is not None
    assert references is not None
    assert origin is not None
    (part_mean, part_cov), (mean, cov) = gaussians_of(problem.parameters(state.draw)).values()
    part_weights = part_cov.inverse() * parts.strength
    of_parts = part_weights, part_weights @ (parts.centre - part_mean)
    weights = cov.inverse() * references.strength
    of_categories = weights, weights @ (mean - references.centre)
    precision, pull = jax.tree.map(
        lambda parts, categories: parts.sum(-1) + categories,
        of_parts,
        sum_by(of_categories, problem.category_bank, problem.num_banks),
    )
    shift = Belief(precision.inverse() @ pull, precision.inverse()).draw(key)
    return state._replace(
        draw=shifted(state.draw, origin, shift, problem.corpus.category_index)
    ), 1.0


shift_origin = Move("shift of the origin", ("part_mean", "reference_mean", "reference"), _update)


def propose_origin(step: Step) -> Move:
    """For an edited model, c is proposed by Newton's method under its own density, and tested."""

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, Array]:
        draw_key, accept_key = streams.split(key)
        moved = _mover(problem, state)
        size = problem.num_banks * problem.corpus.num_axes
        blocks = [np.arange(size).reshape(problem.num_banks, -1)]

        def near(shift: Array) -> Normal:
            return Normal.at(
                lambda c: total(terms_at(problem, state, moved(c), step.terms)), shift, blocks
            )

        def there_and_back(
            carry: tuple[Array, Array], back: Array
        ) -> tuple[tuple[Array, Array], Array]:
            normal = near(carry[0])
            shift = jnp.where(back, 0, normal.draw(draw_key))
            return (shift, normal.log_density(shift) - carry[1]), shift

        # A loop, so that the proposal is compiled once for both directions.
        start = jnp.zeros(size), jnp.zeros(())
        (_, hastings), (shift, _) = jax.lax.scan(there_and_back, start, jnp.array([False, True]))
        proposal = moved(shift)
        gain = log_ratio(problem, state, proposal, step.terms)
        return state.accepting(accept_key, proposal, gain + hastings)

    return Move("shift of the origin", step.sites, update)


def _mover(problem: Problem, state: State) -> Callable[[Array], Draw]:
    """The origin's sites as a function of c. If an image scales or turns its parts, r follows."""
    origin, corpus = problem.structure.origin, problem.corpus
    assert origin is not None
    sites = {name: state.draw[name] for name in origin[:3] if isinstance(name, str)}

    def mean_places(shift: Array) -> Array:
        zeros = jax.tree.map(jnp.zeros_like, sites)
        mixture = problem.mixture(state.draw | zeros | {origin.parts: zeros[origin.parts] + shift})
        return mixture.locations()[:, problem.structure.part_span].mean(axis=1)

    # Taken at zero, these do not depend on the sites that move, so the shifts form a group.
    slopes = None if origin.free else jax.jacfwd(mean_places)(jnp.zeros(corpus.num_axes))

    def moved(flat: Array) -> Draw:
        shift = flat.reshape(problem.num_banks, -1)
        found = shifted(sites, origin, shift, corpus.category_index)
        if origin.images and slopes is not None:
            followed = jnp.einsum("mij,mj->mi", slopes, shift[problem.image_bank])
            found[origin.images] = sites[origin.images] - followed
        return found

    return moved
