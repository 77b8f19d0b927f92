"""A traced function as a graph of JAX primitives, with its numerical constants as arguments.

`jax.jit` caches compiled code by a function's identity, and builds the function's constants into
that code. Here the constants are lifted out, and two graphs are equal if they do the same
operations. A function that is redefined, even with other constants, then reuses the compiled code.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.trees import Tree

# While a graph is being recorded, a model's matrix factorisations are kept as they are. Otherwise
# they are replaced by the versions in `matrices.py`, which avoid LAPACK.
_IS_RECORDING = ContextVar("is_recording", default=False)
# A custom derivative usually calls the function itself, so its description must not recurse.
_IS_IN_RULE = ContextVar("is_in_rule", default=False)


@dataclass(eq=False, repr=False)
class Node:
    """A symbolic array in a graph. `sources` are the inputs that it is computed from."""

    shape: tuple[int, ...]
    dtype: Any
    equation: Equation | None = None
    sources: frozenset[Node] = frozenset()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Equation(NamedTuple):
    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Node]
    outputs: list[Node]


def bind(equation: Equation, arguments: Sequence[Any]) -> Sequence[Any]:
    """Apply the equation's primitive, as JAX's own evaluation of a jaxpr does."""
    primitive = equation.primitive
    if primitive.name in matrices.WITHOUT_LAPACK and not _IS_RECORDING.get():
        return [matrices.WITHOUT_LAPACK[primitive.name](*arguments, **equation.params)]
    results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(
    wanted: Tree,
    known: dict[Node, Any],
    missing: Callable[[Node], Any] | None = None,
    apply: Callable[[Equation, Sequence[Any]], Sequence[Any]] = bind,
) -> Tree:
    """Compute a pytree of nodes, and nothing that it does not need.

    Args:
        wanted: The nodes to compute.
        known: The values found so far. New ones are added to it.
        missing: Gives the value of an input that is not known.
        apply: Computes the results of one equation from its arguments.

    Returns:
        `wanted`, with a value in place of each node.
    """
    pending = jax.tree.leaves(wanted)
    while pending:
        if (node := pending.pop()) in known:
            continue
        if (equation := node.equation) is None:
            assert missing is not None
            known[node] = missing(node)
        elif unknown := [each for each in equation.inputs if each not in known]:
            pending += [node, *unknown]
        else:
            results = apply(equation, [known[each] for each in equation.inputs])
            known.update(zip(equation.outputs, results, strict=True))
    return jax.tree.map(known.__getitem__, wanted)


class Graph:
    """The operations of a jaxpr, with all nested calls of `jit` inlined.

    Attributes:
        inputs: A pytree with a node for each input of the jaxpr.
        outputs: A pytree with a node for each output.
        equations: The operations that the outputs need, in order.
        numbers: The values of the jaxpr's own literals and constants. These are ignored when graphs
            are compared.
        fixed: The values of the literals inside the functions that it calls, and the exponents of
            squares. These count when graphs are compared.
    """

    def __init__(self, closed: ClosedJaxpr | Jaxpr, in_tree: Any = None, out_tree: Any = None):
        self.numbers: dict[Node, Any] = {}
        self.fixed: dict[Node, Any] = {}
        variables: Any = getattr(closed, "jaxpr", closed).invars
        inputs = [Node(each.aval.shape, each.aval.dtype) for each in variables]
        for node in inputs:
            node.sources = frozenset([node])
        outputs = self._inline(closed, inputs, self.numbers)
        self.inputs: Any = inputs if in_tree is None else in_tree.unflatten(inputs)
        self.outputs: Any = outputs if out_tree is None else out_tree.unflatten(outputs)

        # Evaluating with placeholders visits what the outputs need, in a reproducible order.
        self.equations: list[Equation] = []
        self._visited = dict.fromkeys(inputs)
        evaluate(outputs, self._visited, lambda _: None, self._record)
        self.numbers = {node: self.numbers[node] for node in self._visited if node in self.numbers}

    def _inline(self, closed: Any, inputs: list[Node], constants: dict[Node, Any]) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)

        def constant(variable: Any, value: Any) -> Node:
            node = Node(variable.aval.shape, variable.aval.dtype)
            constants[node] = value if isinstance(value, jax.Array) else np.array(value, node.dtype)
            return node

        def nodes_of(variables: Sequence[Any]) -> list[Node]:
            return [constant(x, x.val) if isinstance(x, Literal) else nodes[x] for x in variables]

        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            nodes[variable] = constant(variable, value)
        for each in jaxpr.eqns:
            equation = Equation(each.primitive, each.params, nodes_of(each.invars), outputs := [])
            if each.primitive.name == "pow" and np.all(getattr(each.invars[1], "val", 0) == 2):
                # XLA turns a square into a product only if it knows the exponent.
                self.fixed[equation.inputs[1]] = constants.pop(equation.inputs[1])
            if each.primitive.name == "jit":
                outputs += self._inline(each.params["jaxpr"], equation.inputs, self.fixed)
            else:
                sources = sources_of(equation.inputs)
                outputs += [
                    Node(x.aval.shape, x.aval.dtype, equation, sources) for x in each.outvars
                ]
            nodes.update(zip(each.outvars, outputs, strict=True))
        return nodes_of(jaxpr.outvars)

    def _record(self, equation: Equation, _: Sequence[Any]) -> list[None]:
        self.equations.append(equation)
        return [None] * len(equation.outputs)

    @cached_property
    def digest(self) -> bytes:
        """A hash of the operations and their derivatives, wiring, shapes and `fixed` values."""
        return hashlib.sha256(self._description.encode()).digest()

    @property
    def calls_back(self) -> bool:
        """Whether the graph has a Python callback, whose code the digest does not cover."""
        return "callback" in self._description

    @cached_property
    def _description(self) -> str:
        index = {node: number for number, node in enumerate(self._visited)}
        description = (
            [(node.shape, str(node.dtype), described(self.fixed.get(node))) for node in index],
            [
                (each.primitive.name, _parameters(each), [index[node] for node in each.inputs])
                for each in self.equations
            ],
            [index[node] for node in jax.tree.leaves(self.outputs)],
        )
        return repr(description)

    @cached_property
    def trees(self) -> Any:
        return jax.tree.structure((self.inputs, self.outputs))

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self.digest, self.trees) == (
            other.digest,
            other.trees,
        )


def sources_of(nodes: Any) -> frozenset[Node]:
    """The inputs that a pytree of nodes is computed from."""
    return frozenset().union(*(node.sources for node in jax.tree.leaves(nodes)))


def _parameters(equation: Equation) -> Any:
    """Describe an equation's parameters.

    A custom derivative is a Python function that is made anew at every trace, so it is described
    by the operations that it performs.
    """
    if not equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
        return described(equation.params)
    if _IS_IN_RULE.get():
        return described(equation.params["call_jaxpr"])

    def derivative(*inputs: Any) -> Any:
        # The leading inputs are values that the function closes over, which have no derivative.
        count = equation.params["num_consts"]
        outputs, pull_back = jax.vjp(lambda *x: bind(equation, inputs[:count] + x), *inputs[count:])
        return pull_back(jax.tree.map(jax.numpy.ones_like, outputs))

    (context := copy_context()).run(_IS_IN_RULE.set, True)
    shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in equation.inputs]
    try:
        rule = context.run(lambda: described(jax.make_jaxpr(derivative)(*shapes)))
    except (TypeError, ValueError, NotImplementedError, AttributeError):
        rule = None  # The function has no usable derivative, so no compiled code can hold one.
    return described(equation.params["call_jaxpr"]), rule


def described(value: Any) -> Any:
    """Convert a parameter or constant to a form whose `repr` identifies it uniquely."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        graph = Graph(value)
        return graph.digest, "callback" * graph.calls_back, described(list(graph.numbers.values()))
    if isinstance(value, Mapping):
        return [(name, described(each)) for name, each in sorted(value.items())]
    if hasattr(value, "random_bits"):  # A random generator's functions print their addresses.
        return value.name
    if isinstance(value, tuple | list):
        return [described(each) for each in value]
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return hashlib.sha256(np.asarray(value).tobytes()).digest()
    return value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function as a pytree, whose leaves are its constants and whose graph is static."""

    numbers: list[Any]
    graph: Graph = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *example: Any) -> Traced:
        """Trace the function as it is now, for arguments of these shapes."""
        (context := copy_context()).run(_IS_RECORDING.set, True)
        # Without a new closure, JAX could reuse a trace in which a global had another value.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        closed, shapes = context.run(trace, *example)
        graph = Graph(closed, jax.tree.structure(example), jax.tree.structure(shapes))
        # The graph lives on in JAX's caches, where it must not keep data or tracers alive.
        numbers, graph.numbers = list(graph.numbers.values()), dict.fromkeys(graph.numbers)
        return cls(numbers, graph)

    def equals(self, other: Traced) -> bool:
        return self.graph == other.graph and described(self.numbers) == described(other.numbers)

    def constants(self) -> dict[Node, Any]:
        """The value of every node that is neither an input nor computed."""
        return self.graph.fixed | dict(zip(self.graph.numbers, self.numbers, strict=True))

    def __call__(self, *args: Any) -> Any:
        nodes, values = jax.tree.leaves(self.graph.inputs), jax.tree.leaves(args)
        inputs = {
            x: jax.numpy.asarray(value, x.dtype) for x, value in zip(nodes, values, strict=True)
        }
        return evaluate(self.graph.outputs, self.constants() | inputs)
