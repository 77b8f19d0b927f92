"""With many parts, let each feature choose from a shortlist, in a step that is still Gibbs.

A category's parts are ranked by their weights θ. The first few are its *core*, and the rest are cut
into *blocks*. A shortlist is the core and one block. A feature outside the core gets the list with
its own block, and one inside gets block b with probability q_b. Given the list, the conditional of
z is then the usual one with the core's weights multiplied by q_b.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.numerics.loops import gather, read, unsigned
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.numerics.plane import Tree
from sharedparts.model.program import CATEGORY

CORE, BLOCK = 24, 8
# Few categories each use most of the parts, so no core would hold a feature's rivals.
FEWEST_CATEGORIES, FEWEST_PARTS = 8, 97


class Shortlists(NamedTuple):
    """Every category's lists.

    Attributes:
        order: The parts from the heaviest down, with padding to fill the last block.
        ranks: Each part's place in that order.
        factors: What multiplies the listed parts' weights: q_b in the core, and 0 for padding.
        lottery: Blocks, repeated in proportion to q_b in the first `num_tickets` entries.
        num_tickets: How much of each category's lottery is in use.
    """

    order: Int[Array, "category rank"]
    ranks: Int[Array, "category part"]
    factors: Float[Array, "category block entry"]
    lottery: Int[Array, "category ticket"]
    num_tickets: Int[Array, " category"]

    @classmethod
    def of(cls, problem: Problem, draw: Draw) -> Shortlists | None:
        """The lists at a draw of the sites, or None if every part is to be weighed."""
        if not _is_suited(problem):
            return None
        theta = _category_weights(problem, draw)
        num_parts = theta.shape[1]
        count = -(-(num_parts - CORE) // BLOCK)
        exists = np.arange(CORE + count * BLOCK) < num_parts  # The last block may be short.
        order, places = jnp.argsort(-theta).astype(jnp.int32), np.arange(num_parts, dtype=np.int32)
        ranks = jax.vmap(lambda parts: jnp.zeros_like(parts).at[parts].set(places))(order)
        order = jnp.pad(order, [(0, 0), (0, len(exists) - num_parts)])

        # Every block has some probability, and more in proportion to the total weight of its parts.
        masses = (
            (jax.vmap(gather)(theta, order) * exists)[:, CORE:].reshape(-1, count, BLOCK).sum(-1)
        )
        shares = masses / (masses.sum(axis=1, keepdims=True) + 1e-30)
        tickets = 1 + (4 * count * shares).astype(jnp.int32)
        passed = tickets.cumsum(axis=1)[:, None] <= jnp.arange(5 * count)[:, None]
        totals = tickets.sum(axis=1)
        is_real = jax.vmap(listed, (None, 0))(exists, np.arange(count))
        in_core = np.arange(CORE + BLOCK) < CORE
        factors = jnp.where(in_core, (tickets / totals[:, None])[..., None], is_real)
        return cls(order, ranks, factors, passed.sum(axis=-1, dtype=jnp.int32), totals)

    def block(self, category: Array, part: Array, uniform: Array) -> Int[Array, ""]:
        """The block on the list of a feature that is in this part now."""
        ticket = (uniform * read(self.num_tickets, category)).astype(jnp.int32)
        rank = read(self.ranks.ravel(), category * self.ranks.shape[1] + part)
        drawn = read(self.lottery.ravel(), category * self.lottery.shape[1] + ticket)
        return jnp.where(rank < CORE, drawn, jax.lax.div(rank - CORE, jnp.int32(BLOCK)))


def listed(ranked: Tree, block: ArrayLike) -> Tree:
    """One list's entries of arrays that are in a category's `order`.

    Blending two overlapping slices is several times quicker than looking the entries up.
    """
    size, first = CORE + BLOCK, unsigned(block * BLOCK)

    def entries(values: Array) -> Array:
        ending_in_block = jax.lax.dynamic_slice_in_dim(values, first, size)
        return jnp.where(jnp.arange(size) < CORE, values[:size], ending_in_block)

    return jax.tree.map(entries, ranked)


def _is_suited(problem: Problem) -> bool:
    """Whether there are many parts, of which each category can be expected to use only some."""
    structure, program = problem.structure, problem.program
    if problem.num_parts < FEWEST_PARTS or problem.corpus.num_categories < FEWEST_CATEGORIES:
        return False
    if structure.roles:
        by_category = not structure.weights_by_image
    else:
        weights = program.mixture.weights
        priors = [program.sites[x].log_prob for x in program.sources(weights) & {*program.priors}]
        by_category = weights.owner == "category" or CATEGORY in program.sources([weights, priors])
    # A feature's list depends on its present part, which a draw with z summed out makes void.
    forgets_parts = any(step.kind == "discrete" for step in structure.steps)
    # Descriptors are weighed by one product of matrices, and words alone need no exponentials.
    is_cheaper = structure.has_positions and structure.appearance == "word"
    return by_category and is_cheaper and not (structure.unshared or forgets_parts)


def _category_weights(problem: Problem, draw: Draw) -> Float[Array, "category part"]:
    """θ, or if each image has its own weights, their sum over the category."""
    shares, corpus = problem.mixture(draw).shares(), problem.corpus
    if shares.owner == "image":
        return sum_by(shares.values, corpus.category_index, corpus.num_categories)
    return jnp.broadcast_to(shares.values, (corpus.num_categories, shares.values.shape[1]))
