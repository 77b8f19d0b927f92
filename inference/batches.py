"""Fast sums of the features' log densities, for families without sufficient statistics.

Such a family's log density must be summed over the features many times per sweep. Looking up a
feature's parameters costs far more than the arithmetic, and so does accumulating the derivatives.
This module therefore sorts the features into small batches. All features of a batch belong to the
same *cell*, which is a pair of an image and a part. They share their parameters, so those costs are
paid only once per batch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from sharedparts.model.numerics.loops import as_one_kernel, gather, increment, read, write

_WIDTH = 8


class Batches(NamedTuple):
    """The features, arranged in a table with one column per batch and one slot per feature.

    An unused slot repeats a real feature, so that its log density is finite.

    Attributes:
        cells: Each batch's cell, numbered as `image * num_parts + part`.
        features: The index of the feature in each slot.
        is_filled: Whether each slot is in use, and so counts towards the sums.
        columns: The features' values: one table per axis of the positions, then one per mark.
    """

    cells: Int[Array, " batch"]
    features: Int[Array, "slot batch"]
    is_filled: Bool[Array, "slot batch"]
    columns: list[Float[Array, "slot batch"]]

    @classmethod
    def of(cls, cells: Int[Array, " feature"], num_cells: int, points: Array) -> Batches:
        """Sort the features into batches by cell, leaving out any whose cell is out of range."""
        count = len(cells)
        # Give each feature its own batch if cells have so few features that most slots would be
        # empty, or on an accelerator, where look-ups are cheap.
        if count < num_cells * _WIDTH // 2 or jax.default_backend() != "cpu":
            features, is_filled = jnp.arange(count)[None], (cells < num_cells)[None]
        else:
            table = _sorted(jnp.minimum(cells, num_cells), num_cells + 1)
            features = jnp.where(table < 0, jnp.maximum(table[0], 0), table)
            cells = gather(cells, features[0])
            is_filled = (table >= 0) & (cells < num_cells)
        columns = [gather(column, features) for column in jnp.unstack(points, axis=1)]
        return cls(jnp.minimum(cells, num_cells - 1), features, is_filled, columns)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def batch_sums(
    density: Callable[[Array, Any], Array], entries: Any, points: Array, counts: Array
) -> Float[Array, " batch"]:
    """Sum `density(point, entries)` within each batch.

    Args:
        density: The log density of one point, given the parameters of its cell.
        entries: The parameters of each batch's cell, as a pytree with a leading axis of batches.
        points: The value in each slot, with leading axes (slot, batch).
        counts: Whether each slot is included in the sum.

    Returns:
        One sum per batch.
    """
    terms = jax.vmap(jax.vmap(density), (0, None))(points, entries)
    return _over_slots(terms, counts)


@partial(batch_sums.defjvp, symbolic_zeros=True)
def _batch_slopes(density: Callable[[Array, Any], Array], primals: Any, tangents: Any) -> Any:
    """Compute the Jacobian-vector product of `batch_sums`.

    Each partial derivative is summed over the slots before it is multiplied by its tangent. XLA
    runs the rule that JAX would derive automatically ten times more slowly.
    """
    (entries, points, counts), (leaves, tree) = primals, jax.tree.flatten(primals[0])
    changes = dict(enumerate(jax.tree.leaves(tangents[0])))
    changes = {index: x for index, x in changes.items() if not isinstance(x, SymbolicZero)}

    def of_feature(point: Array, leaves: list[Array]) -> dict[int, Array]:
        def of_moving(moving: dict[int, Array]) -> Array:
            return density(
                point, jax.tree.unflatten(tree, [moving.get(*x) for x in enumerate(leaves)])
            )

        return jax.grad(of_moving)({index: leaves[index] for index in changes})

    slopes = jax.vmap(jax.vmap(of_feature), (0, None))(points, leaves)
    sums = batch_sums(density, entries, points, counts)
    pieces = (_over_slots(slopes[index], counts) * x for index, x in changes.items())
    return sums, sum((x.reshape(len(sums), -1).sum(axis=1) for x in pieces), jnp.zeros_like(sums))


def _over_slots(terms: Array, counts: Array) -> Array:
    """Sum the terms over the slots of each batch, skipping those where `counts` is false."""
    first, *others = jnp.where(jnp.expand_dims(counts, [*range(2, terms.ndim)]), terms, 0)
    return sum(others, first)


def _sorted(cells: Int[Array, " feature"], num_cells: int) -> Int[Array, "slot batch"]:
    """Return the index of the feature in each slot, or −1 if unused, by a counting sort."""
    num_batches = (len(cells) + num_cells * (_WIDTH - 1)) // _WIDTH

    def count(feature: Array, counts: Array) -> Array:
        return increment(counts, read(cells, feature), 1)

    def index(feature: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, free = state
        # Read the slot after the update. Otherwise XLA would copy the array to keep its old value.
        free = increment(free, cell := read(cells, feature), 1)
        return write(table, read(free, cell) - 1, jnp.int32(feature)), free

    zeros, empty = jnp.zeros(num_cells, jnp.int32), jnp.full(num_batches * _WIDTH, -1, jnp.int32)
    counts = as_one_kernel(lambda: jax.lax.fori_loop(0, len(cells), count, zeros))
    sizes = counts + -counts % _WIDTH
    start = empty, sizes.cumsum() - sizes
    table = as_one_kernel(lambda: jax.lax.fori_loop(0, len(cells), index, start)[0])
    return table.reshape(-1, _WIDTH).T
