"""`Rows`: a parameter that is shared by all images, or varies by category or by image.

A parameter is stored with only as many rows as it needs. Its *owner* says what those rows belong
to: "all" (a single row), "category" (one row per category) or "image" (one row per image). A *cell*
is the entry of one part in one row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from sharedparts.model.numerics.loops import read

Owner = Literal["all", "category", "image"]
OWNERS: tuple[Owner, ...] = ("all", "category", "image")
Values = TypeVar("Values")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows(Generic[Values]):
    """A parameter with one row in total, one per category or one per image.

    Attributes:
        values: An array, or a pytree of arrays, whose first axis runs over the rows.
        owner: What the rows belong to: "all", "category" or "image".
    """

    values: Values
    owner: Owner = field(metadata={"static": True})

    @staticmethod
    def of(array: ArrayLike, owner: Owner, row_shape: tuple[int, ...]) -> Rows[Array]:
        """Broadcast each row to `row_shape`. A single row is shared by all, not copied."""
        array = jnp.asarray(array, float)
        count = len(array) if array.ndim > len(row_shape) else 1
        return Rows(jnp.broadcast_to(array, (count, *row_shape)), owner if count > 1 else "all")

    def at(self, image: Array | int, category: Array) -> Values:
        """Return the row that applies to an image of this category."""
        return read(self.values, row_of(self.owner, image, category))

    def cell(self, image: Array, category: Array, part: Array | None) -> Values:
        """Return one part's entry in an image's row, or the whole row if `part` is None."""
        if part is None:
            return self.at(image, category)
        row = row_of(self.owner, image, category)
        return jax.tree.map(lambda leaf: leaf[row, part], self.values)

    def by_image(self, categories: Int[Array, " image"]) -> Values:
        """Return one row per image. A row that all images share is left to broadcast."""
        if self.owner != "category":
            return self.values
        return jax.tree.map(lambda leaf: leaf[categories], self.values)


def row_of(owner: Owner, image: Array | int, category: Array) -> Array | int:
    """Return the index of the row that applies to an image of this category."""
    return 0 if owner == "all" else category if owner == "category" else image


def joined(tables: Sequence[Rows[Array]], categories: Int[Array, " image"]) -> Rows[Array]:
    """Concatenate tables along the part axis, using as few rows as possible."""
    owner = max((table.owner for table in tables), key=OWNERS.index)
    arrays = [table.by_image(categories) if owner == "image" else table.values for table in tables]
    count = max(map(len, arrays))
    return Rows(jnp.hstack([jnp.broadcast_to(x, (count, *x.shape[1:])) for x in arrays]), owner)
