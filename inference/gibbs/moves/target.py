"""The density that one step of an edited model aims at, and its Gaussian approximations."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.density import Terms, difference, log_terms, total
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import State
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams

_LARGEST_BLOCK = 64

Point = Float[Array, " coordinate"]
Blocks = list[Int[np.ndarray, "block entry"]]


@jax.jit(static_argnames="names")
def terms_at(problem: Problem, state: State, values: Draw, names: tuple[str, ...]) -> Terms:
    """These terms of the log density, with some sites changed."""
    sites = problem.call.trace(state.draw | values)
    return log_terms(sites, problem.corpus, state.assignments, state.statistics, names)


def log_ratio(problem: Problem, state: State, values: Draw, names: tuple[str, ...]) -> Array:
    """By how much these terms gain if some sites are changed."""
    before = {name: state.draw[name] for name in values}
    return total(difference(*(terms_at(problem, state, x, names) for x in (values, before))))


@dataclass(frozen=True)
class Layout:
    """Some sites as one vector, cut into blocks within which their curvature is reckoned.

    Attributes:
        blocks: Tables of indices into the vector, a block to a line, padded with its length.
        rows: For each coordinate, its row of the plate along which steps are accepted.
    """

    unravel: Callable[[Point], Draw]
    blocks: Blocks
    rows: Int[np.ndarray, " coordinate"]

    @classmethod
    def of(
        cls, values: Draw, plates: dict[str, dict[int, str]], plate: str | None, join: bool = True
    ) -> Layout:
        """A block is a row of `plate`, or a cell of a site's plates. `join` makes one of a few."""
        flat, unravel = ravel_pytree(values)
        tables, first = [], 0
        for name in sorted(values):
            index = first + np.arange(values[name].size).reshape(values[name].shape)
            axes = [axis for axis, each in plates[name].items() if plate in (None, each)]
            index = np.moveaxis(index, axes, range(len(axes)))
            tables.append(index.reshape(math.prod(index.shape[: len(axes)]), -1))
            first += index.size
        rows = np.zeros(len(flat), int)
        if plate is not None:
            tables = [np.hstack(tables)]
            rows[tables[0]] = np.arange(len(tables[0]))[:, None]
        elif join and len(flat) <= _LARGEST_BLOCK:
            tables = [np.arange(len(flat))[None]]
        return cls(unravel, [_cut(table, len(flat)) for table in tables], rows)


def _cut(table: np.ndarray, padding: int) -> np.ndarray:
    if table.shape[1] <= _LARGEST_BLOCK:
        return table
    width = _LARGEST_BLOCK // 4
    return np.pad(table, [(0, 0), (0, -table.shape[1] % width)], constant_values=padding).reshape(
        -1, width
    )


class Expansion(NamedTuple):
    """A log density's gradient, and the diagonal blocks of its negative Hessian."""

    gradient: Point
    precisions: list[Float[Array, "block entry entry"]]


def expand(log_density: Callable[[Point], Array], point: Point, blocks: Blocks) -> Expansion:
    """One product with the Hessian serves the same entry of every block.

    That is exact if the blocks are independent. Otherwise random signs keep their couplings from
    adding up, and the result is only a guide.
    """
    size, rng = len(point), np.random.default_rng(0)
    signs, tangents = [rng.choice([-1.0, 1.0], (len(table), 1)) for table in blocks], []
    for table, sign in zip(blocks, signs, strict=True):
        tangents.append(
            jnp.zeros((table.shape[1], size + 1)).at[np.arange(table.shape[1]), table].set(sign)
        )
    gradient, product = jax.linearize(jax.grad(log_density), point)
    products = jnp.pad(jax.vmap(product)(jnp.vstack(tangents)[:, :size]), [(0, 0), (0, 1)])
    precisions, ends = [], np.cumsum([table.shape[1] for table in blocks])[:-1]
    for table, sign, own in zip(blocks, signs, jnp.split(products, ends), strict=True):
        precision = -jnp.moveaxis(own[:, table], 0, 1) * sign[..., None]
        padding = (table == size)[..., None] * np.eye(table.shape[1])
        precisions.append((precision + precision.mT) / 2 + padding)
    return Expansion(gradient, precisions)


class Whitening(NamedTuple):
    """A block-diagonal A for which A Aᵀ is a covariance, so that A maps white noise to a step."""

    factors: list[Float[Array, "block entry entry"]]
    blocks: Blocks

    @classmethod
    def of(cls, precisions: list[Array], blocks: Blocks) -> Whitening:
        """A block that is not positive definite makes do with the size of its diagonal."""

        def factor(precision: Array) -> Array:
            identity, diagonal = jnp.eye(precision.shape[-1]), jnp.abs(precision.diagonal(0, 1, 2))
            scales = jnp.where(jnp.isfinite(diagonal) & (diagonal > 0), jax.lax.rsqrt(diagonal), 1)
            if len(identity) == 1:
                return scales[..., None]
            root = jnp.linalg.cholesky(precision)
            inverse = jax.scipy.linalg.solve_triangular(root, identity + 0 * root, lower=True).mT
            definite = jnp.isfinite(inverse).all(axis=(1, 2), keepdims=True)
            return jnp.where(definite, inverse, scales[..., None] * identity)

        return cls([*map(factor, precisions)], blocks)

    def times(self, vector: Point, transposed: bool = False) -> Point:
        padded, result = jnp.append(vector, 0), jnp.zeros(len(vector) + 1)
        for factor, table in zip(self.factors, self.blocks, strict=True):
            factor = factor.mT if transposed else factor
            result = result.at[table].set((factor * padded[table][:, None]).sum(axis=-1))
        return result[:-1]

    def log_determinant(self) -> Array:
        return jnp.array([jnp.log(factor.diagonal(0, 1, 2)).sum() for factor in self.factors]).sum()


class Normal(NamedTuple):
    """The Gaussian that matches a log density's slope and curvature at a point."""

    mean: Point
    whitening: Whitening

    @classmethod
    def at(cls, log_density: Callable[[Point], Array], point: Point, blocks: Blocks) -> Normal:
        gradient, precisions = expand(log_density, point, blocks)
        whitening = Whitening.of(precisions, blocks)
        return cls(point + whitening.times(whitening.times(gradient, True)), whitening)

    def draw(self, key: PRNGKeyArray) -> Point:
        return self.mean + self.whitening.times(streams.normal(key, self.mean.shape))

    def log_density(self, point: Point) -> Array:
        """Up to a constant that only the dimension sets."""
        gap, squares = jnp.append(point - self.mean, 0), jnp.zeros(())
        for factor, table in zip(*self.whitening, strict=True):
            solve = jax.scipy.linalg.solve_triangular if table.shape[1] > 1 else lambda a, b: b / a
            white = solve(factor, gap[table][..., None])
            squares += jnp.sum(white**2)
        return -squares / 2 - self.whitening.log_determinant()
