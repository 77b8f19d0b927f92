"""Shortlists of candidate parts, which speed up assignment when there are many parts.

Each category's parts are ranked by their weights θ. The first `CORE` parts are the category's
*core*, and the rest are cut into *blocks* of `BLOCK` parts. A shortlist consists of the core and
one block, and a feature evaluates only the parts on its shortlist.

The shortlist is an auxiliary variable, so the update is still an exact Gibbs step. A feature whose
current part is outside the core gets the list with that part's block. A feature whose part is in
the core gets block b with a probability q_b, which grows with the block's total weight. Given the
list, the conditional of the feature's part is the usual one restricted to the list, with the
weights of the core multiplied by q_b.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import gather, read, unsigned
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.numerics.trees import Tree
from sharedparts.model.program import CATEGORY

CORE, BLOCK = 24, 8
# Shortlists need at least this many categories and parts. With few categories, each one uses most
# of the parts, so a core would miss many of a feature's likely parts.
FEWEST_CATEGORIES, FEWEST_PARTS = 8, 97


class Shortlists(NamedTuple):
    """The shortlists of every category.

    Attributes:
        order: The parts in decreasing order of weight, padded to fill the last block.
        ranks: Each part's index in that order.
        factors: The multiplier of each listed part's weight: q_b in the core, 1 in the block and 0
            for padding.
        block_table: A table for sampling a block in constant time. Each block's index is repeated
            in proportion to q_b, so a uniformly chosen entry is a draw from q.
        table_lengths: The number of leading entries of each category's table that are in use.
    """

    order: Int[Array, "category rank"]
    ranks: Int[Array, "category part"]
    factors: Float[Array, "category block entry"]
    block_table: Int[Array, "category slot"]
    table_lengths: Int[Array, " category"]

    @classmethod
    def of(cls, problem: Problem, draw: Draw) -> Shortlists | None:
        """Build the shortlists from a draw, or return None if the model does not suit them."""
        if not _is_suited(problem):
            return None
        theta = _category_weights(problem, draw)
        num_parts = theta.shape[1]
        count = -(-(num_parts - CORE) // BLOCK)
        exists = np.arange(CORE + count * BLOCK) < num_parts  # The last block may be short.
        order, in_order = (
            jnp.argsort(-theta).astype(jnp.int32),
            np.arange(num_parts, dtype=np.int32),
        )
        ranks = jax.vmap(lambda parts: jnp.zeros_like(parts).at[parts].set(in_order))(order)
        order = jnp.pad(order, [(0, 0), (0, len(exists) - num_parts)])

        # Every block has some probability, and more in proportion to the total weight of its parts.
        masses = (
            (jax.vmap(gather)(theta, order) * exists)[:, CORE:].reshape(-1, count, BLOCK).sum(-1)
        )
        shares = masses / (masses.sum(axis=1, keepdims=True) + 1e-30)
        repeats = 1 + (4 * count * shares).astype(jnp.int32)
        passed = repeats.cumsum(axis=1)[:, None] <= jnp.arange(5 * count)[:, None]
        totals = repeats.sum(axis=1)
        is_real = jax.vmap(listed, (None, 0))(exists, np.arange(count))
        in_core = np.arange(CORE + BLOCK) < CORE
        factors = jnp.where(in_core, (repeats / totals[:, None])[..., None], is_real)
        return cls(order, ranks, factors, passed.sum(axis=-1, dtype=jnp.int32), totals)

    def blocks(
        self, key: PRNGKeyArray, categories: Array, parts: Array, first: ArrayLike = 0
    ) -> Int[Array, " feature"]:
        """Choose the block on each feature's shortlist.

        Args:
            key: The move's random key. Its stream 0 is left for choosing the parts.
            categories: The category of each feature.
            parts: The current part of each feature.
            first: The index of the first of these features in the whole corpus.
        """

        def block(category: Array, part: Array, uniform: Array) -> Array:
            entry = (uniform * read(self.table_lengths, category)).astype(jnp.int32)
            rank = read(self.ranks.ravel(), category * self.ranks.shape[1] + part)
            drawn = read(self.block_table.ravel(), category * self.block_table.shape[1] + entry)
            return jnp.where(rank < CORE, drawn, jax.lax.div(rank - CORE, jnp.int32(BLOCK)))

        uniforms = streams.uniform(key, parts.shape, stream=1, first=first)
        return jax.vmap(block)(categories, parts, uniforms)

    def part(self, category: Array, block: Array, entry: Array) -> Array:
        """Return the part at this entry of the shortlist that has this category and block."""
        rank = entry + jnp.where(entry < CORE, 0, block * BLOCK)
        return gather(self.order.ravel(), category * self.order.shape[1] + rank)


def categories_of(image_categories: Array, images: Array) -> Int[Array, " feature"]:
    """Return each feature's category. Padding, whose image is out of range, gets the last one's."""
    return gather(image_categories, images.clip(max=len(image_categories) - 1))


def listed(ranked: Tree, block: ArrayLike) -> Tree:
    """Select one shortlist's entries from arrays that are sorted in a category's `order`.

    Combining two overlapping slices is several times faster than gathering the entries by index.
    """
    size, first = CORE + BLOCK, unsigned(block * BLOCK)
    in_core = jnp.arange(size) < CORE

    def entries(values: Array) -> Array:
        ending_in_block = jax.lax.dynamic_slice_in_dim(values, first, size)
        return jnp.where(
            in_core.reshape(size, *[1] * (values.ndim - 1)), values[:size], ending_in_block
        )

    return jax.tree.map(entries, ranked)


def _is_suited(problem: Problem) -> bool:
    """Return whether there are many parts, of which each category is likely to use only some."""
    structure, program = problem.structure, problem.program
    if problem.num_parts < FEWEST_PARTS or problem.corpus.num_categories < FEWEST_CATEGORIES:
        return False
    if structure.roles:
        by_category = not structure.weights_by_image
    else:
        weights = program.mixture.weights
        priors = [program.sites[x].log_prob for x in program.sources(weights) & {*program.priors}]
        by_category = weights.owner == "category" or CATEGORY in program.sources([weights, priors])
    # A feature's list depends on its current part. That part is no longer valid once a discrete
    # site has been drawn with the assignments summed out.
    forgets_parts = any(step.kind == "discrete" for step in structure.steps)
    # Shortlists save time only for words with positions. Descriptors are evaluated under all parts
    # by one matrix product, and words without positions need no exponentials.
    is_cheaper = structure.has_positions and structure.appearance == "word"
    return by_category and is_cheaper and not (structure.unshared or forgets_parts)


def _category_weights(problem: Problem, draw: Draw) -> Float[Array, "category part"]:
    """Return each category's part weights θ, or the sum of its images' if each has its own."""
    shares, corpus = problem.mixture(draw).shares(), problem.corpus
    if shares.owner == "image":
        return sum_by(shares.values, corpus.category_index, corpus.num_categories)
    return jnp.broadcast_to(shares.values, (corpus.num_categories, shares.values.shape[1]))
