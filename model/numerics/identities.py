"""Testing whether two expressions are identical, without a tolerance and without compiling.

Trial values in floating point cannot prove that a model has a given form. A difference may be lost
in rounding, or a clip may act only at values that were not tried. This module instead evaluates a
graph at random points in the integers modulo a large prime. Addition, multiplication and division
are exact there, and every other function is replaced by a hash of its arguments.

Expressions that give the same result are then equal for all real inputs, except with a probability
of about one in 10⁹ (Schwartz, 1980; Zippel, 1979). The converse does not hold. Nothing is known
about the hashed functions, so exp(log(x)) differs from x. Callers must treat "different" as "not
known to be equal".

A *residue* is an integer modulo the prime, and is stored in a float64 array. Integers and booleans
that do not depend on any residue, such as an image's category, keep their own types and values, so
that they can serve as indices.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import lax

from sharedparts.model.numerics.graphs import (
    Equation,
    Graph,
    Node,
    Traced,
    bind,
    described,
    evaluate,
)

PRIME = 2**31 - 19  # Two is a primitive root, so no two powers of two have the same residue.
_LONGEST_TABLE = 64

Residues = np.ndarray


class Expression:
    """A function of named arrays that is evaluated exactly, in modular arithmetic.

    It is evaluated at a base point, or at that point with some of the arrays changed.

    Args:
        function: A function from a dict of arrays to any pytree. Values that it closes over are
            treated as constants.
        like: The shape and type of each array.
        base: Residues for some of the arrays. The others are chosen at random.
    """

    def __init__(
        self, function: Callable[..., Any], like: Mapping[str, Any], base: Mapping[str, Any] = {}
    ) -> None:
        types = {name: jax.dtypes.canonicalize_dtype(x.dtype) for name, x in like.items()}
        traced = Traced.of(
            function, {n: jax.ShapeDtypeStruct(x.shape, types[n]) for n, x in like.items()}
        )
        (self._inputs,), self.outputs = traced.graph.inputs, traced.graph.outputs
        self.base = {name: random_residues(x.shape, name) for name, x in like.items()} | dict(base)
        self._constants = traced.constants()
        self._known = {self._inputs[name]: np.asarray(x) for name, x in self.base.items()}

    def __call__(self, changes: Mapping[str, Any] = {}, wanted: Any = None) -> Any:
        """The function's residues, or those of the `wanted` outputs, with some arrays changed."""
        changed = {self._inputs[name]: np.asarray(x) for name, x in changes.items()}
        known = {node: x for node, x in self._known.items() if node.sources.isdisjoint(changed)}
        known |= {node: x % PRIME if _is_residue(x) else x for node, x in changed.items()}
        wanted = self.outputs if wanted is None else wanted
        found = evaluate(wanted, known, lambda node: _encoded(self._constants[node]), _apply)
        self._known |= {node: x for node, x in known.items() if node.sources.isdisjoint(changed)}
        return jax.tree.map(_residues, found)


def identical(first: Any, second: Any) -> bool:
    """Whether two pytrees of residues are equal, after broadcasting."""
    return jax.tree.all(jax.tree.map(lambda a, b: np.all(a == b), first, second))


def random_residues(shape: tuple[int, ...], seed: str) -> Residues:
    """Return pseudo-random residues of this shape, which are determined by the seed."""
    return _hash(np.arange(math.prod(shape)).reshape(shape), zlib.crc32(seed.encode()))


def multiply(a: Any, b: Any) -> Residues:
    return np.asarray(np.asarray(a, np.int64) * np.asarray(b, np.int64) % PRIME, float)


def divide(a: Any, b: Any) -> Residues:
    return multiply(a, _inverses(np.ravel(np.where(b == 0, 1, b))).reshape(np.shape(b)))


def total(a: Residues, axes: Any = None) -> Residues:
    return np.asarray(np.sum(np.asarray(a, np.int64), axes) % PRIME, float)


def determinant(matrices: Residues) -> Residues:
    """Compute determinants by Gaussian elimination. Random residues need no pivoting."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0, 0]
    multipliers = divide(matrices[..., 1:, :1], matrices[..., :1, :1])
    rest = (matrices[..., 1:, 1:] - multiply(multipliers, matrices[..., :1, 1:])) % PRIME
    return multiply(matrices[..., 0, 0], determinant(rest))


def _inverses(values: Residues) -> Residues:
    """Montgomery's trick: invert the products of pairs, so that only one number is inverted."""
    if len(values) <= 16:
        return np.array([pow(int(value), -1, PRIME) for value in values], float)
    pairs = np.append(values, [1] * (len(values) % 2)).reshape(-1, 2)
    of_products = _inverses(multiply(pairs[:, 0], pairs[:, 1]))
    return multiply(of_products[:, None], pairs[:, ::-1]).ravel()[: len(values)]


def _power(base: Residues, exponent: int) -> Residues:
    if exponent < 0:
        return divide(1, _power(base, -exponent))
    if exponent == 0:
        return np.ones_like(base)
    half = _power(multiply(base, base), exponent // 2)
    return multiply(half, base) if exponent % 2 else half


def _hash(*arrays: Any) -> Residues:
    """A residue that depends on each of the arrays, entry by entry, as if at random."""
    state: Any = np.ones(1, np.uint64)
    for array in arrays:
        for _ in range(2):
            state = (state ^ np.asarray(array).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(29)
    return (state % PRIME).astype(float).reshape(np.broadcast_shapes(*map(np.shape, arrays)))


def _is_residue(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def _residues(array: np.ndarray) -> Residues:
    return array if _is_residue(array) else np.asarray(array.astype(np.int64) % PRIME, float)


def _encoded(constant: Any) -> np.ndarray:
    """Convert a constant to residues. A float is a rational number, so this is exact."""
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return _hash(*np.moveaxis(np.asarray(jax.random.key_data(constant)), -1, 0))
    if not _is_residue(constant := np.asarray(constant)):
        return constant
    fractions, exponents = np.frexp(np.nan_to_num(constant.astype(float), posinf=1e308))
    distinct, index = np.unique(exponents, return_inverse=True)
    powers = np.array([pow(2, int(exponent) - 53, PRIME) for exponent in distinct])
    return multiply(
        (fractions * 2**53).astype(np.int64) % PRIME, powers[index].reshape(constant.shape)
    )


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dot(a: Residues, b: Residues, dimension_numbers: Any, **_: Any) -> Residues:
    """Evaluate `dot_general`, splitting each factor in two to keep sums of products exact."""
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    paired = dict(zip((*summed_b, *batch_b), (*summed_a, *batch_a), strict=True))
    of_a, of_b = range(a.ndim), [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [*batch_a, *(axis for axis in (*of_a, *of_b) if axis not in paired.values())]
    pieces = [
        multiply(np.einsum(x, of_a, y, of_b, kept, optimize=True) % PRIME, pow(2, i + j, PRIME))
        for x, i in zip(np.divmod(a, 2**16), (16, 0), strict=True)
        for y, j in zip(np.divmod(b, 2**16), (16, 0), strict=True)
    ]
    return np.sum(pieces, axis=0) % PRIME


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """Evaluate `select_n`, treating an unknown choice as a mixture that is linear in the cases."""
    if not _is_residue(which):
        return reduce(lambda x, k: np.where(which == k, cases[k], x), range(len(cases)), cases[0])
    first, *others = map(_residues, cases)
    steps = (multiply(_hash(which, k), case - first) for k, case in enumerate(others))
    return sum(steps, first) % PRIME


# These only move entries about, so they work on residues and on integers alike.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "iota": lambda shape, dimension, **_: np.indices(shape, sparse=True)[dimension],
    "optimization_barrier": lambda *xs: xs,
    **dict.fromkeys(["copy", "stop_gradient"], lambda x: x),
}
# These also only move entries, to or from positions that their other arguments give. Each value
# lists which arguments hold the data.
_INDEXED = {"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "pad": [0, 1]}
_INDEXED |= {"scatter": [0, 2], "scatter-add": [0, 2]}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["add", "add_any"], lambda a, b, **_: (a + b) % PRIME),
    "sub": lambda a, b: (a - b) % PRIME,
    "neg": lambda a: -a % PRIME,
    "mul": lambda a, b, **_: multiply(a, b),
    "square": lambda a: multiply(a, a),
    "abs": lambda a: _hash(multiply(a, a)),
    "integer_pow": lambda a, y: _power(a, y),
    "reduce_sum": lambda a, axes, **_: total(a, axes),
    "cumsum": lambda a, axis, reverse: np.flip(
        np.flip(a, (axis,) * reverse).astype(np.int64).cumsum(axis) % PRIME, (axis,) * reverse
    ).astype(float),
    "dot_general": _dot,
}
_ON_INTEGERS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ON_INTEGERS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ON_INTEGERS |= {"eq": np.equal, "ne": np.not_equal, "min": np.minimum, "max": np.maximum}
_ON_INTEGERS |= {"and": np.bitwise_and}
_ELEMENTWISE = frozenset(
    """acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igammac is_finite le lgamma log log1p logistic lt max min ne nextafter not or polygamma pow
    regularized_incomplete_beta rem round rsqrt sign sin sinh sqrt tan tanh xor zeta""".split()  # noqa: SIM905
)
_OF_MATRICES = "cholesky", "eigh", "geqrf", "householder_product", "lu", "svd", "triangular_solve"


def _apply(equation: Equation, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = _results(equation, list(arguments))
    results = results if isinstance(results, list | tuple) else [results]
    return [
        np.broadcast_to(_residues(np.asarray(x)) if _kind(node) == "f" else x, node.shape)
        for x, node in zip(results, equation.outputs, strict=True)
    ]


def _results(equation: Equation, arguments: list[np.ndarray]) -> Any:
    (primitive, params, inputs, outputs), name = equation, equation.primitive.name
    is_known, is_real = not any(map(_is_residue, arguments)), _kind(outputs[0]) == "f"
    if name in _MOVES:
        return _MOVES[name](*arguments, **params)
    if name == "select_n":
        return _select(*arguments)
    if name == "convert_element_type" and (is_real or is_known):
        return arguments[0] if is_real else arguments[0].astype(outputs[0].dtype)
    if name in _ON_INTEGERS and is_known:
        return _ON_INTEGERS[name](*arguments)
    if name in _INDEXED and (found := _indexed(equation, arguments)) is not None:
        return found
    if (results := _called(equation, arguments)) is not None:
        return results
    if is_known and all(_kind(node) in "biu" for node in outputs):
        typed = [x.astype(node.dtype) for x, node in zip(arguments, inputs, strict=True)]
        return [np.asarray(x) for x in bind(equation, typed)]

    arguments = [_residues(x) for x in arguments]
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*arguments, **params)
    if name == "div" and is_real:
        return divide(*arguments)
    salt = zlib.crc32(primitive.name.encode())
    if name == "triangular_solve":  # It is linear in its right-hand sides, which stay independent.
        (inverse,) = _opaque(equation._replace(outputs=inputs[:1]), arguments[:1], salt)
        rank = inverse.ndim - 2
        pair = [inverse, arguments[1]][:: 1 if params["left_side"] else -1]
        return _dot(pair[0], pair[1], (([rank + 1], [rank]), (range(rank), range(rank))))
    if name in _ELEMENTWISE:
        return _hash(salt, *arguments)
    if name in ("reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"):
        return _hash(salt, total(_hash(arguments[0]), params["axes"]))
    return _opaque(equation, arguments, salt)


def _opaque(equation: Equation, arguments: list[Residues], salt: int) -> list[Residues]:
    """Evaluate an unknown operation as a hash, so that each output depends on every input entry.

    Entries in different batch positions stay independent.
    """
    (primitive, params, _, outputs), rank = equation, 0
    if primitive.name in _OF_MATRICES:
        rank = arguments[0].ndim - 2
    elif primitive.name == "lu_pivots_to_permutation":
        rank = arguments[0].ndim - 1
    elif primitive.name in ("argmax", "argmin", "sort") or primitive.name.startswith("cum"):
        rank = params.get("axes", [params.get("axis", params.get("dimension"))])[0]

    def positions(shape: tuple[int, ...]) -> np.ndarray:
        return np.arange(math.prod(shape[rank:])).reshape(shape[rank:])

    named = [getattr(x, "__qualname__", x) for x in params.values()]
    settings = zlib.crc32(repr(described(named)).encode())
    sums = [total(_hash(x, positions(x.shape)), tuple(range(rank, x.ndim))) for x in arguments]
    summary = _hash(salt, settings, *sums)
    return [
        _hash(summary.reshape(summary.shape + (1,) * len(x.shape[rank:])), k, positions(x.shape))
        for k, x in enumerate(outputs)
    ]


def _indexed(equation: Equation, arguments: list[np.ndarray]) -> np.ndarray | None:
    """Evaluate an indexing operation, or return None if its indices are not known."""
    name, params = equation.primitive.name, equation.params
    if name == "gather" and _is_residue(index := arguments[1]):
        # A short table that is read at an unknown row is a choice among its rows.
        numbers, table = params["dimension_numbers"], arguments[0]
        if (
            index.shape[-1] != 1
            or (count := table.shape[numbers.start_index_map[0]]) > _LONGEST_TABLE
        ):
            return None
        rows: Any = [_indexed(equation, [table, np.full(index.shape, k)]) for k in range(count)]
        return _select(np.expand_dims(index[..., 0], numbers.offset_dims), *rows)
    if any(_is_residue(x) for k, x in enumerate(arguments) if k not in _INDEXED[name]):
        return None
    data = [x.astype(float) if k in _INDEXED[name] else x for k, x in enumerate(arguments)]
    with jax.enable_x64():
        if name.startswith("scatter"):
            scatter: Any = lax.scatter if name == "scatter" else lax.scatter_add
            found = scatter(*data, params["dimension_numbers"], mode=params["mode"])
        else:
            found = bind(equation, data)[0]
    found = np.nan_to_num(np.asarray(found), nan=PRIME - 1)
    if any(_is_residue(arguments[k]) for k in _INDEXED[name]):
        return found % PRIME
    return found.astype(equation.outputs[0].dtype)


def _called(equation: Equation, arguments: list[np.ndarray]) -> list[np.ndarray] | None:
    """The results of a primitive that holds jaxprs, or None if it cannot be followed inside."""
    name, params = equation.primitive.name, equation.params

    def run(jaxpr: Any) -> Callable[..., list[np.ndarray]]:
        graph = Graph(jaxpr)
        constants = {node: _encoded(x) for node, x in (graph.fixed | graph.numbers).items()}
        return lambda *xs: evaluate(
            graph.outputs, constants | dict(zip(graph.inputs, xs, strict=True)), apply=_apply
        )

    if "call_jaxpr" in params or name == "remat2":
        return run(params.get("call_jaxpr", params.get("jaxpr")))(*arguments)
    if name == "cond":
        branches = [run(branch)(*arguments[1:]) for branch in params["branches"]]
        return list(map(partial(_select, arguments[0]), *branches))
    if name == "custom_linear_solve":
        ends = np.cumsum(params["const_lengths"])
        return run(params["jaxprs"].solve)(*arguments[ends[1] : ends[2]], *arguments[ends[3] :])
    return None


def _kind(node: Node) -> str:
    """NumPy's letter for the node's type, or "key" for a random key, which has none."""
    return getattr(node.dtype, "kind", "key")
