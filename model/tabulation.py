"""Faster densities, made by precomputing everything that does not depend on the point.

A Student-t density, for example, has two gamma functions and a logarithm in its normaliser. They
are computed once per image and part, and not once per feature and part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sharedparts.model.numerics.graphs import Equation, Node, Traced, bind, evaluate
from sharedparts.model.numerics.precision import log1p
from sharedparts.model.rows import Owner, Rows

# The primitives that XLA compiles to plain arithmetic, with no call of a library.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "floor", "rem", "square"),
    *("integer_pow", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "tanh"),
    *("erf", "erfc", "lgamma", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"),
    *("select_n", "slice", "squeeze", "reshape", "broadcast_in_dim", "convert_element_type"),
}


@dataclass(frozen=True)
class Tabulated:
    """A log density split into precomputed tables and the arithmetic that involves the point.

    Attributes:
        tables: The quantities that do not depend on the point, with one entry per row and part.
        of_entries: A function of a point and one cell's `entries` that returns the log density.
        num_parts: The number of parts that the tables cover.
        constants: Quantities that all cells share. They come last in the list of `entries`.
    """

    tables: list[Rows]
    of_entries: Callable[[Array, list[Any]], Array]
    num_parts: int
    constants: tuple[Array, ...] = ()

    def entries(self, image: Array, category: Array, part: Array | None) -> list[Any]:
        return [*(table.cell(image, category, part) for table in self.tables), self.constants]

    def __call__(self, point: Array, image: Array, category: Array, part: Array | None) -> Array:
        entries = self.entries(image, category, part)
        if part is None:
            return self.of_parts(point, entries[:-1], self.num_parts)
        return self.of_entries(point, entries)

    def of_parts(self, point: Array, rows: list[Any], count: int) -> Array:
        """The log density under each of `count` parts, given their entries of each table."""
        return jax.vmap(lambda x: self.of_entries(point, [*x, self.constants]), axis_size=count)(
            rows
        )


def is_arithmetic(density: Traced) -> bool:
    """Whether all that a function of (point, row, part) does with the point is plain arithmetic."""
    return all(
        step.primitive.name in _ARITHMETIC and step.outputs[0].size == 1
        for step in _steps_with_the_point(density)
    )


def tabulated(density: Traced, owner: Owner, num_rows: int, num_parts: int) -> Tabulated:
    """Split a function of (point, row, part) into tables and the steps that use the point."""
    graph, steps, known = density.graph, _steps_with_the_point(density), density.constants()
    point_node, row_node, part_node = graph.inputs
    used = dict.fromkeys([*(node for step in steps for node in step.inputs), graph.outputs])
    early = [node for node in used if point_node not in node.sources and node not in graph.fixed]
    by_row = [node for node in early if row_node in node.sources]
    by_part = [node for node in early if node.sources == {part_node}]
    common = [node for node in early if not node.sources]
    # A value that is used only as a divisor is stored as its reciprocal, because multiplication is
    # many times faster than division.
    others = {x for step in steps for x in step.inputs[: 1 if _is_division(step) else None]}
    divisors = {*early} - others - {graph.outputs}

    def values(nodes: list[Node], given: dict[Node, Any]) -> list[Array]:
        found = zip(nodes, map(jnp.asarray, evaluate(nodes, given)), strict=True)
        return [1 / value if node in divisors else value for node, value in found]

    def table(nodes: list[Node], num_rows: int) -> Rows:
        def of_cell(row: Array, part: Array) -> list[Array]:
            return values(nodes, known | {row_node: row, part_node: part})

        rows, parts = (jnp.arange(count, dtype=jnp.int32) for count in (num_rows, num_parts))
        cells = jax.vmap(jax.vmap(of_cell, (None, 0)), (0, None))(rows, parts)
        return Rows(cells, owner if num_rows > 1 else "all")

    def apply(step: Equation, arguments: Sequence[Array]) -> Sequence[Array]:
        if _is_division(step) and step.inputs[1] in divisors:
            return [arguments[0] * arguments[1]]
        return [log1p(*arguments)] if step.primitive.name == "log1p" else bind(step, arguments)

    def of_entries(point: Array, entries: list[Any]) -> Array:
        given = dict(zip(by_row + by_part + common, jax.tree.leaves(entries), strict=True))
        given[point_node] = jnp.asarray(point, point_node.dtype)
        return evaluate(graph.outputs, graph.fixed | given, apply=apply)

    constants = tuple(values(common, known))
    return Tabulated([table(by_row, num_rows), table(by_part, 1)], of_entries, num_parts, constants)


def _steps_with_the_point(density: Traced) -> list[Equation]:
    point_node = density.graph.inputs[0]
    return [step for step in density.graph.equations if point_node in step.outputs[0].sources]


def _is_division(step: Equation) -> bool:
    return step.primitive.name == "div" and jnp.issubdtype(step.outputs[0].dtype, jnp.floating)
