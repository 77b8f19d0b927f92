"""Features in small batches of one image and one part, for families without sufficient statistics.

Such a family's density is summed over the features many times per sweep. Looking up a feature's
parameters costs far more than the arithmetic, and so does adding up the derivatives. The features
of a batch share their parameters, so that those costs are paid only once per batch.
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
    """A table with a column per batch. Its empty slots repeat a feature, so that they stay finite.

    Attributes:
        cells: Each batch's image times the number of parts, plus its part.
        features: The feature in each slot.
        is_filled: Whether the slot counts.
        columns: Each axis of the features' positions, followed by each of their marks.
    """

    cells: Int[Array, " batch"]
    features: Int[Array, "slot batch"]
    is_filled: Bool[Array, "slot batch"]
    columns: list[Float[Array, "slot batch"]]

    @classmethod
    def of(cls, cells: Int[Array, " feature"], num_cells: int, points: Array) -> Batches:
        """Sort the features by their cells. Those whose cell is out of range are left out."""
        count = len(cells)
        # With few features per cell most slots would be empty, and an accelerator looks up quickly.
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
    """Each batch's sum of `density(point, entries)`, over the slots where `counts` is true."""
    terms = jax.vmap(jax.vmap(density), (0, None))(points, entries)
    return _over_slots(terms, counts)


@partial(batch_sums.defjvp, symbolic_zeros=True)
def _batch_slopes(density: Callable[[Array, Any], Array], primals: Any, tangents: Any) -> Any:
    """Sum each partial derivative over the slots first. XLA is ten times slower at JAX's way."""
    (entries, points, counts), (leaves, tree) = primals, jax.tree.flatten(primals[0])
    changes = dict(enumerate(jax.tree.leaves(tangents[0])))
    changes = {place: x for place, x in changes.items() if not isinstance(x, SymbolicZero)}

    def of_feature(point: Array, leaves: list[Array]) -> dict[int, Array]:
        def of_moving(moving: dict[int, Array]) -> Array:
            return density(
                point, jax.tree.unflatten(tree, [moving.get(*x) for x in enumerate(leaves)])
            )

        return jax.grad(of_moving)({place: leaves[place] for place in changes})

    slopes = jax.vmap(jax.vmap(of_feature), (0, None))(points, leaves)
    sums = batch_sums(density, entries, points, counts)
    pieces = (_over_slots(slopes[place], counts) * x for place, x in changes.items())
    return sums, sum((x.reshape(len(sums), -1).sum(axis=1) for x in pieces), jnp.zeros_like(sums))


def _over_slots(terms: Array, counts: Array) -> Array:
    first, *others = jnp.where(jnp.expand_dims(counts, [*range(2, terms.ndim)]), terms, 0)
    return sum(others, first)


def _sorted(cells: Int[Array, " feature"], num_cells: int) -> Int[Array, "slot batch"]:
    """The features in each batch, or −1, by a counting sort."""
    num_batches = (len(cells) + num_cells * (_WIDTH - 1)) // _WIDTH

    def count(feature: Array, counts: Array) -> Array:
        return increment(counts, read(cells, feature), 1)

    def place(feature: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, free = state
        # The slot is read after the update, or XLA would copy the array in order to keep it.
        free = increment(free, cell := read(cells, feature), 1)
        return write(table, read(free, cell) - 1, jnp.int32(feature)), free

    zeros, empty = jnp.zeros(num_cells, jnp.int32), jnp.full(num_batches * _WIDTH, -1, jnp.int32)
    counts = as_one_kernel(lambda: jax.lax.fori_loop(0, len(cells), count, zeros))
    sizes = counts + -counts % _WIDTH
    start = empty, sizes.cumsum() - sizes
    table = as_one_kernel(lambda: jax.lax.fori_loop(0, len(cells), place, start)[0])
    return table.reshape(-1, _WIDTH).T
