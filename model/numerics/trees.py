"""Indexing and stacking pytrees of arrays."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")


def take(tree: Tree, index: Any) -> Tree:
    """Apply the same index to every array of a pytree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stacked(trees: Sequence[Tree]) -> Tree:
    """Stack pytrees of the same structure into one, whose NumPy arrays have a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
