"""Which inputs each output of a function depends on, read from its jaxpr."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

# Two functions made of these that agree at a random point agree everywhere. A clip or a branch,
# in contrast, can hide wherever no probe looks.
_ANALYTIC = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "integer_pow", "sqrt", "rsqrt", "cholesky"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack", "slice"}
    | {"gather", "dynamic_slice", "select_n", "dot_general", "reduce_sum", "copy", "square"}
    | {"convert_element_type"}
)


@dataclass(frozen=True)
class Dependence:
    """The inputs that reach an output, and those among them that pass a clip or the like."""

    sources: frozenset[str] = frozenset()
    kinked: frozenset[str] = frozenset()

    def __or__(self, other: "Dependence") -> "Dependence":
        return Dependence(self.sources | other.sources, self.kinked | other.kinked)


def dependence(
    function: Callable[..., Mapping[str, Any]], inputs: Mapping[str, Any], *others: Any
) -> dict[str, Dependence]:
    """For each entry of `function(inputs, *others)`. It may name too many inputs, never too few."""
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(dict(inputs), *others)
    given = [
        Dependence(frozenset([name]))
        for name in sorted(inputs)
        for _ in jax.tree.leaves(inputs[name])
    ]
    found = _followed(traced.jaxpr, given + [Dependence()] * len(jax.tree.leaves(others)))
    by_entry = jax.tree.unflatten(jax.tree.structure(outputs), found)
    return {name: _joined(jax.tree.leaves(entry)) for name, entry in by_entry.items()}


def _followed(jaxpr: Jaxpr, inputs: list[Dependence]) -> list[Dependence]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def of(variables: list[Any]) -> list[Dependence]:
        none = Dependence()
        return [none if isinstance(v, Literal) else known.get(v, none) for v in variables]

    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            found = _followed(equation.params["jaxpr"].jaxpr, of(equation.invars))
        else:
            merged = _joined(of(equation.invars))
            real = all(
                jnp.issubdtype(getattr(v.aval, "dtype", int), jnp.floating)
                for v in equation.outvars
            )
            if equation.primitive.name not in _ANALYTIC or not real:
                merged = Dependence(merged.sources, merged.sources)
            found = [merged] * len(equation.outvars)
        known |= zip(equation.outvars, found, strict=True)
    return of(list(jaxpr.outvars))


def _joined(several: list[Dependence]) -> Dependence:
    merged = Dependence()
    for one in several:
        merged |= one
    return merged
