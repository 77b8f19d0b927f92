"""The conditional density that HMC and slice sampling target, and its local curvature.

`Target` is the log density of one step's sites, in unconstrained coordinates. `expand` computes its
gradient and a block-diagonal approximation of its curvature (the negative Hessian), with the blocks
that `Layout` chooses. `Whitening` turns that curvature into a preconditioner, for HMC and for
`newton_step`.

A *row* is one index of the step's plate, such as one image or one part. A step has a plate only if
its rows are independent given the other sites. A step without a plate counts as one row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from sharedparts.inference.density import Term, Terms, by_row, difference, total
from sharedparts.inference.gibbs.moves.dirichlet import site_counts
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import State
from sharedparts.model.call import Draw
from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.families import log_rising
from sharedparts.model.structure import Step

_LARGEST_BLOCK, _LONGEST_FORWARD_ROW, _FEW_PRODUCTS = 64, 2, 8
_NEWTON_LENGTHS = (0.0, 0.01, 0.1, 0.4, 1.0, 2.5)

Point = Float[Array, " coordinate"]
Blocks = list[Int[np.ndarray, "block entry"]]


class Target:
    """The log density of one step's sites, given the assignments and all other sites.

    A Dirichlet site that the step integrates out contributes its Dirichlet-multinomial marginal
    likelihood.

    Attributes:
        free: The current unconstrained coordinates of the step's sites, by name.
        point: Those coordinates as one vector.
        layout: The division of that vector into blocks and rows.
        counts: The counts of each Dirichlet or beta site that is integrated out.
        terms: A function from such a vector to the terms of the log density.
    """

    def __init__(self, step: Step, problem: Problem, state: State) -> None:
        self.step, self.problem, self.state = step, problem, state
        coordinates = problem.program.coordinates(state.draw | problem.held)
        self.free = {name: coordinates[name] for name in step.sites}
        self.point = ravel_pytree(self.free)[0]
        plates = {name: problem.program.sites[name].facts.plates for name in step.sites}
        self.layout = Layout.of(self.free, plates, step.plate)
        self.counts = {
            each.sites[0]: site_counts(each, problem, state)
            for each in step.integrated
            if each.kind != "normal"
        }
        self.terms = jax.jit(lambda x: self.terms_at({}, self.layout.unravel(x)))  # Traced once.

    def terms_at(self, values: Draw, free: Draw) -> Terms:
        """Return the terms at new `values` of some sites and new coordinates `free` of others.

        The terms include the log Jacobians of the sites in `free`.
        """
        problem, (draw, assignments, statistics, *_) = self.problem, self.state
        sites, values_of = problem.program.sites, problem.at(draw | values, free)
        names = [name for name in self.step.terms if name not in self.counts]
        terms = problem.log_terms(draw | values, assignments, statistics, names, free)
        for name, counts in self.counts.items():
            prior, plates = values_of(sites[name].form).concentration, sites[name].facts.plates
            terms[name] = Term(log_rising(prior, counts), plates)
            terms[f"{name} total"] = Term(-log_rising(prior.sum(-1), counts.sum(-1)), plates)
        for name, jacobian in problem.program.log_jacobians(values_of, free).items():
            terms[f"{name} Jacobian"] = Term(jacobian, sites[name].facts.plates)
        return terms

    def gradient(self, point: Point) -> tuple[Point, Terms]:
        """Return the gradient of the log density, and the terms of the log density.

        If the rows are independent, one forward-mode derivative gives the same entry of the
        gradient for every row. For short rows that is much faster than reverse mode, whose arrays
        XLA does not vectorise. Reverse mode is still used with batches of features, for which
        batches.py defines a fast derivative.
        """
        table = self.layout.blocks[0]
        is_short = self.step.plate is not None and table.shape[1] <= _LONGEST_FORWARD_ROW
        if not is_short or self.state.statistics.batches is not None:
            return jax.grad(lambda x: (total(terms := self.terms(x)), terms), has_aux=True)(point)
        problem, slopes = self.problem, []
        terms, linear = jax.linearize(self.terms, point)
        for entries in table.T:
            changes = linear(np.isin(np.arange(len(point)), entries).astype(point.dtype))
            slopes.append(by_row(changes, self.step.plate, problem.structure, problem.corpus))
        return jnp.concatenate(slopes)[np.argsort(table.T.ravel())], terms

    def gains(self, new: Terms, old: Terms) -> Array:
        """Return the change in the log density from `old` to `new`, per row."""
        problem = self.problem
        return by_row(difference(new, old), self.step.plate, problem.structure, problem.corpus)

    def values(self, values: Draw, free: Draw) -> Draw:
        """Return the constrained values of the step's sites. Non-finite entries keep old values."""
        draw, sites = self.state.draw, self.problem.program.sites
        found = self.problem.at(draw | values, free)({x: sites[x].value for x in self.step.sites})
        return {name: jnp.where(jnp.isfinite(x), x, draw[name]) for name, x in found.items()}


def newton_step(step: Step, problem: Problem, state: State) -> Draw:
    """Take one Newton step towards the conditional mode, and return the sites' new values.

    A line search tries each of `_NEWTON_LENGTHS`, and keeps the best length separately for each
    row.
    """
    target = Target(step, problem, state)
    gradient, precisions = expand(target, target.point)
    whitening = Whitening.of(precisions, target.layout.blocks)
    direction = jnp.nan_to_num(whitening.times(whitening.times(gradient, True)), posinf=0, neginf=0)
    lengths = jnp.array(_NEWTON_LENGTHS)
    tried = jax.lax.map(lambda length: target.terms(target.point + length * direction), lengths)
    gains = jax.vmap(target.gains, (0, None))(tried, jax.tree.map(lambda x: x[0], tried))
    best = lengths[jnp.nan_to_num(gains, nan=-jnp.inf).argmax(axis=0)][target.layout.rows]
    return target.values({}, target.layout.unravel(target.point + best * direction))


@dataclass(frozen=True)
class Layout:
    """The arrangement of some sites as one vector, which is cut into blocks.

    Curvature is computed within each block, and ignored between blocks.

    Attributes:
        unravel: A function that converts the vector back to one array per site.
        blocks: Tables of indices into the vector, with one line per block. Padding entries hold the
            vector's length.
        rows: For each coordinate, the row that it belongs to. Each row is accepted separately.
    """

    unravel: Callable[[Point], Draw]
    blocks: Blocks
    rows: Int[np.ndarray, " coordinate"]

    @classmethod
    def of(
        cls, values: Draw, plates: dict[str, tuple[str | None, ...]], plate: str | None
    ) -> Layout:
        """Choose the blocks.

        If `plate` is given, each of its rows is a block. Otherwise a short vector is a single
        block, and a long one has a block per site and per index of that site's plates. Any block
        that is longer than `_LARGEST_BLOCK` is cut further.
        """
        flat, unravel = ravel_pytree(values)
        tables, first = [], 0
        for name in sorted(values):
            index = first + np.arange(values[name].size).reshape(values[name].shape)
            axes = [
                axis for axis, each in enumerate(plates[name]) if each and plate in (None, each)
            ]
            index = np.moveaxis(index, axes, range(len(axes)))
            tables.append(index.reshape(math.prod(index.shape[: len(axes)]), -1))
            first += index.size
        rows = np.zeros(len(flat), int)
        if plate is not None:
            tables = [np.hstack(tables)]
            rows[tables[0]] = np.arange(len(tables[0]))[:, None]
        elif len(flat) <= _LARGEST_BLOCK:
            tables = [np.arange(len(flat))[None]]
        return cls(unravel, [_cut(table, len(flat)) for table in tables], rows)


def _cut(table: np.ndarray, padding: int) -> np.ndarray:
    """Split blocks that are too long into shorter ones, padding the last piece of each."""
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


def expand(target: Target, point: Point) -> Expansion:
    """Compute the gradient and the diagonal blocks of the negative Hessian at a point.

    One Hessian-vector product gives the same column of every block at once. That is exact if the
    blocks are independent. Otherwise the result is only an approximation, and each block gets a
    random sign so that the cross terms between blocks tend to cancel.
    """
    size, blocks, rng = len(point), target.layout.blocks, np.random.default_rng(0)
    signs, tangents = [rng.choice([-1.0, 1.0], (len(table), 1)) for table in blocks], []
    for table, sign in zip(blocks, signs, strict=True):
        # For each coordinate, find its index within its block and that block's sign.
        slot, own_sign = np.full(size + 1, -1), np.zeros(size + 1)
        slot[table], own_sign[table] = np.arange(table.shape[1]), sign
        tangents.append(jnp.where(jnp.arange(table.shape[1])[:, None] == slot, own_sign, 0))
    gradient, product = jax.linearize(lambda x: target.gradient(x)[0], point)
    directions = jnp.vstack(tangents)[:, :size]
    # XLA does not vectorise over a short axis, so a few products are computed in a loop.
    over = partial(jax.lax.map, product) if len(directions) <= _FEW_PRODUCTS else jax.vmap(product)
    products = jnp.pad(over(directions), [(0, 0), (0, 1)])
    precisions, ends = [], np.cumsum([table.shape[1] for table in blocks])[:-1]
    for table, sign, own in zip(blocks, signs, jnp.split(products, ends), strict=True):
        precision = -jnp.moveaxis(own[:, table], 0, 1) * sign[..., None]
        padding = (table == size)[..., None] * np.eye(table.shape[1])
        precisions.append((precision + precision.mT) / 2 + padding)
    return Expansion(gradient, precisions)


class Whitening(NamedTuple):
    """A block-diagonal matrix A for which A Aᵀ is the inverse of the curvature.

    Multiplying standard normal noise by A gives a step on the scale of the target.
    """

    factors: list[Float[Array, "block entry entry"]]
    blocks: Blocks

    @classmethod
    def of(cls, precisions: list[Array], blocks: Blocks) -> Whitening:
        """Factorise each block, using its absolute diagonal if it is not positive definite."""

        def factor(precision: Array) -> Array:
            identity, diagonal = jnp.eye(precision.shape[-1]), jnp.abs(precision.diagonal(0, 1, 2))
            scales = jnp.where(jnp.isfinite(diagonal) & (diagonal > 0), jax.lax.rsqrt(diagonal), 1)
            if len(identity) == 1:
                return scales[..., None]
            inverse = matrices.solve_lower(matrices.cholesky(precision), identity).mT
            definite = jnp.isfinite(inverse).all(axis=(1, 2), keepdims=True)
            return jnp.where(definite, inverse, scales[..., None] * identity)

        return cls([*map(factor, precisions)], blocks)

    def times(self, vector: Point, transposed: bool = False) -> Point:
        """Multiply a vector by A, or by its transpose."""
        padded, indices = jnp.append(vector, 0), np.concatenate([x.ravel() for x in self.blocks])
        pieces = [
            ((factor.mT if transposed else factor) * padded[table][:, None]).sum(axis=-1).ravel()
            for factor, table in zip(self.factors, self.blocks, strict=True)
        ]
        return jnp.concatenate(pieces)[np.argsort(indices)[: len(vector)]]
