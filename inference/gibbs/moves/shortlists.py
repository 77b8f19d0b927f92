"""With many parts, let each feature choose from a shortlist, in a step that is still Gibbs.

A category's parts are ranked by θ. The first few are its *core*, and the rest are cut into
*blocks*. A shortlist is the core and one block. A feature outside the core gets the list with its
own block, and one inside gets block b with chance q_b. Given the list, the conditional of z is then
the usual one with the core's weights multiplied by q_b.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import State
from sharedparts.model.numerics import streams

CORE, BLOCK = 24, 8
# Few categories each use most of the parts, so no core would hold a feature's rivals.
FEWEST_CATEGORIES, FEWEST_PARTS = 8, 97


class Shortlists(NamedTuple):
    """Every category's lists, with the `factors` of their weights, and each feature's block."""

    parts: Int[Array, "category block entry"]
    factors: Float[Array, "category block entry"]
    blocks: Int[Array, " feature"]

    @classmethod
    def draw(cls, key: PRNGKeyArray, problem: Problem, state: State) -> Shortlists | None:
        """None if every part is to be weighed."""
        if not _is_suited(problem):
            return None
        corpus, num_parts = problem.corpus, problem.num_parts
        count = -(-(num_parts - CORE) // BLOCK)
        others = CORE + np.arange(count * BLOCK).reshape(count, BLOCK)
        ranks = np.hstack([np.tile(np.arange(CORE), (count, 1)), others])
        exists = ranks < num_parts  # The last block may be short.

        theta = problem.parameters(state.draw).part_weights
        order = jnp.argsort(-theta).astype(jnp.int32)
        parts = order[:, ranks.clip(max=num_parts - 1)]
        masses = (jax.vmap(gather)(theta, parts) * exists)[..., CORE:].sum(axis=-1)
        categories = corpus.category_index[corpus.image_index]
        chances, drawn = _raffle(jax.random.fold_in(key, 1), masses, categories)
        homes = (jnp.argsort(order).astype(jnp.int32) - CORE) // BLOCK  # Negative in the core.
        own = homes[categories, state.assignments]
        blocks = jnp.where(own < 0, drawn, own)
        return cls(parts, jnp.where(ranks < CORE, chances[..., None], exists), blocks)

    def weights(self, table: Float[Array, "category part"]) -> Float[Array, "category block entry"]:
        """Weights such as θ, laid out in the lists and multiplied by their factors."""
        return self.factors * jax.vmap(gather)(table, self.parts)


def gather(values: Float[Array, " part"], parts: Int[Array, "*entries"]) -> Array:
    """`values[parts]`, without the cost of checking the indices."""
    return values.at[parts].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _is_suited(problem: Problem) -> bool:
    """Whether it is the paper's model, with enough parts and categories."""
    structure = problem.structure
    is_other = structure.unshared or structure.weights_by_image or problem.held
    is_papers = structure.conjugate and structure.has_positions and not is_other
    has_many = problem.corpus.num_categories >= FEWEST_CATEGORIES
    return is_papers and has_many and problem.num_parts >= FEWEST_PARTS


def _raffle(
    key: PRNGKeyArray, masses: Float[Array, "category block"], categories: Int[Array, " feature"]
) -> tuple[Float[Array, "category block"], Int[Array, " feature"]]:
    """q, and a block for each feature. Every block has one ticket, and more for its mass."""
    count, shares = masses.shape[1], masses / (masses.sum(axis=1, keepdims=True) + 1e-30)
    tickets = 1 + (4 * count * shares).astype(jnp.int32)
    passed = tickets.cumsum(axis=1)[:, None] <= jnp.arange(5 * count)[:, None]
    holders, totals = passed.sum(axis=-1, dtype=jnp.int32), tickets.sum(axis=1)
    drawn = (streams.uniform(key, categories.shape) * totals[categories]).astype(jnp.int32)
    return tickets / totals[:, None], holders[categories, drawn]
