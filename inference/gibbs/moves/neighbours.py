"""With many parts, let each feature choose only among the neighbours of its present one.

Parts are put in order along a random direction, and that order is cut into windows, differently for
each feature. The cuts do not depend on z, so a draw within the window of the present part is still
a Gibbs step. Far parts have no density at the feature anyway, so a sweep is much cheaper. But a
window can also cut off a rival part, so the chain needs more sweeps.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from sharedparts.inference.problem import ConjugatePriors, Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import State
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.plane import Tree, take

WINDOW = 64


class Neighbours(NamedTuple):
    """`order` lists the parts, and `starts` has each feature's window within that list."""

    order: Int[Array, " part"]
    starts: Int[Array, " feature"]

    @classmethod
    def of(cls, key: PRNGKeyArray, problem: Problem, state: State) -> Neighbours | None:
        """None if windows would save little, or if the parts are not the paper's shared ones."""
        structure = problem.structure
        is_plain = structure.conjugate and not (structure.unshared or problem.held)
        if not (is_plain and structure.has_positions and problem.num_parts > 1.5 * WINDOW):
            return None
        turn, phase = streams.uniform(jax.random.fold_in(key, 1), (2,))
        direction = jnp.array([jnp.cos(2 * jnp.pi * turn), jnp.sin(2 * jnp.pi * turn)])
        order = jnp.argsort(problem.parameters(state.draw).part_mean[0] @ direction)
        ranks = jnp.argsort(order).astype(jnp.int32)[state.assignments]
        cuts = jnp.arange(len(ranks), dtype=jnp.int32) + (phase * WINDOW).astype(jnp.int32)
        return cls(order, ranks - (ranks + cuts) % WINDOW)

    def enter(self, problem: Problem, state: State) -> tuple[Problem, State]:
        """With the parts numbered in this order."""
        (alpha, beta, parts, references), old = problem.priors, problem.parameters(state.draw)
        alpha, beta = (each._replace(base=each.base[..., self.order]) for each in (alpha, beta))
        priors = ConjugatePriors(alpha, beta, take(parts, (..., self.order)), references)
        roles = "part_weights", "word_probs", "part_mean", "part_cov"
        draw = problem.updated(state.draw, **{x: getattr(old, x)[:, self.order] for x in roles})
        assignments = jnp.argsort(self.order).astype(jnp.int32)[state.assignments]
        statistics = problem.statistics(draw, assignments)
        inside = state._replace(draw=draw, assignments=assignments, statistics=statistics)
        return dataclasses.replace(problem, conjugate_priors=priors), inside

    def leave(self, inside: State, before: State) -> State:
        """The new assignments and their statistics, numbered as before."""
        ranks, (words, sums, anchors, *_) = jnp.argsort(self.order), inside.statistics
        statistics = Statistics(words[..., ranks], sums[:, ranks], anchors[:, ranks])
        assignments = self.order.astype(jnp.int32)[inside.assignments]
        return before._replace(assignments=assignments, statistics=statistics)


class Window(NamedTuple):
    """The parts from `first` on. Near either end, some of them are not `allowed`."""

    first: Array | int
    size: int
    allowed: ArrayLike

    @classmethod
    def at(cls, start: Array | None, num_parts: int) -> Window:
        """Without a start, it holds every part."""
        if start is None:
            return cls(0, num_parts, True)
        first = jnp.clip(start, 0, num_parts - WINDOW)
        places = jnp.arange(WINDOW, dtype=jnp.int32) + (first - start)
        return cls(first, WINDOW, (places >= 0) & (places < WINDOW))

    def cut(self, tree: Tree, offset: ArrayLike = 0) -> Tree:
        """The window's entries of flat arrays, in which part 0 is at `offset`."""
        take_from = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda x: take_from(x, offset + self.first, self.size), tree)
