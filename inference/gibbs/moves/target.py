"""The density that a step aims at when it has no closed form, and its local curvature."""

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
    """The terms of one step as a function of its sites, with the other sites as they are.

    Dirichlet sites that the step integrates out contribute their Dirichlet-multinomial evidence.

    Attributes:
        free: The unconstrained coordinates of the step's sites.
        point: Those coordinates as one vector.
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
        """The terms at new values of some sites and coordinates of others, with Jacobians."""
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
        """The gradient of the log density, and its terms.

        If the rows are independent, one forward derivative serves the same entry of them all. With
        short rows that is far quicker than the reverse mode, whose arrays XLA does not vectorise.
        Batches of features have a quick reverse mode of their own.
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
        """The change in the log density, per row of the step's plate."""
        problem = self.problem
        return by_row(difference(new, old), self.step.plate, problem.structure, problem.corpus)

    def values(self, values: Draw, free: Draw) -> Draw:
        """The step's sites. An entry that has overflowed stays as it was."""
        draw, sites = self.state.draw, self.problem.program.sites
        found = self.problem.at(draw | values, free)({x: sites[x].value for x in self.step.sites})
        return {name: jnp.where(jnp.isfinite(x), x, draw[name]) for name, x in found.items()}


def newton_step(step: Step, problem: Problem, state: State) -> Draw:
    """One step of Newton's method towards the mode, of whichever length does best in each row."""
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
        cls, values: Draw, plates: dict[str, tuple[str | None, ...]], plate: str | None
    ) -> Layout:
        """A block is a row of `plate`, a cell of a site's plates, or all of a short vector."""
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
    """One product with the Hessian serves the same entry of every block.

    That is exact if the blocks are independent. Otherwise random signs keep their couplings from
    adding up, and the result is only a guide.
    """
    size, blocks, rng = len(point), target.layout.blocks, np.random.default_rng(0)
    signs, tangents = [rng.choice([-1.0, 1.0], (len(table), 1)) for table in blocks], []
    for table, sign in zip(blocks, signs, strict=True):
        # For each coordinate, its place in its block and that block's sign.
        place, own_sign = np.full(size + 1, -1), np.zeros(size + 1)
        place[table], own_sign[table] = np.arange(table.shape[1]), sign
        tangents.append(jnp.where(jnp.arange(table.shape[1])[:, None] == place, own_sign, 0))
    gradient, product = jax.linearize(lambda x: target.gradient(x)[0], point)
    directions = jnp.vstack(tangents)[:, :size]
    # XLA does not vectorise over a short axis, so a few products take turns.
    over = partial(jax.lax.map, product) if len(directions) <= _FEW_PRODUCTS else jax.vmap(product)
    products = jnp.pad(over(directions), [(0, 0), (0, 1)])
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
            inverse = matrices.solve_lower(matrices.cholesky(precision), identity).mT
            definite = jnp.isfinite(inverse).all(axis=(1, 2), keepdims=True)
            return jnp.where(definite, inverse, scales[..., None] * identity)

        return cls([*map(factor, precisions)], blocks)

    def times(self, vector: Point, transposed: bool = False) -> Point:
        padded, places = jnp.append(vector, 0), np.concatenate([x.ravel() for x in self.blocks])
        pieces = [
            ((factor.mT if transposed else factor) * padded[table][:, None]).sum(axis=-1).ravel()
            for factor, table in zip(self.factors, self.blocks, strict=True)
        ]
        return jnp.concatenate(pieces)[np.argsort(places)[: len(vector)]]
