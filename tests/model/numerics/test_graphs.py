"""A traced function gives the right values, and has the same graph if only numbers differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sharedparts.model.numerics.graphs import Traced

X = np.array([0.5, -1.0, 2.0], np.float32)


def curve(height, table=(1.0, 2.0, 3.0), inner=jnp.tanh):
    return lambda x: {"y": height * inner(x) + np.array(table), "most": jax.nn.relu(x).max()}


def test_other_numbers_give_the_same_graph_and_their_own_values():
    functions = curve(2.0), curve(3.5, (0.0, 7.0, 7.0))
    first, second = (Traced.of(function, X) for function in functions)
    assert first.graph == second.graph
    traces = []

    @jax.jit
    def run(traced):
        traces.append(traced)
        return traced(X)["y"]

    np.testing.assert_allclose(run(first), 2 * np.tanh(X) + [1, 2, 3], rtol=1e-6)
    np.testing.assert_allclose(run(second), 3.5 * np.tanh(X) + [0, 7, 7], rtol=1e-6)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda k: lambda x: x**k,
        lambda k: lambda x: x[:k].sum(),
        lambda k: lambda x: [x - jnp.sin(x), jnp.sin(x) - x][k - 1],
        lambda k: lambda x: jax.jit(lambda y: 1.5 * k * y)(x),
        lambda k: lambda x: jax.jit(lambda y: y + np.array([0, 0, k]))(x),
        lambda k: lambda x: jax.lax.fori_loop(0, 3, lambda _, y: 0.5 * k * y, x),
        lambda k: lambda x: jax.lax.cond(x[0] > 0, lambda: x + k, lambda: x),
        lambda k: lambda x: jax.checkpoint(lambda y: y + k)(x),
        lambda k: lambda x: jax.pure_callback(lambda y: y + k, X, x),
    ],
    ids=["power", "slice", "order", "jit", "array", "loop", "branch", "checkpoint", "callback"],
)
@pytest.mark.every_jax
def test_compiled_code_is_never_reused_for_another_function(make):
    run = jax.jit(lambda traced: traced(X))
    for k in (1, 2):
        np.testing.assert_allclose(run(Traced.of(make(k), X)), make(k)(jnp.asarray(X)), rtol=1e-6)


def test_a_function_is_traced_as_it_is_now():
    setting = [1.0]

    def function(x):
        return setting[0] * x

    Traced.of(function, X)
    setting[0] = 4.0
    np.testing.assert_array_equal(Traced.of(function, X)(X), 4 * X)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.every_jax
def test_a_custom_derivative_is_part_of_a_graph(kind):
    def graph_with(sign):
        if kind == "jvp":
            sinh = jax.custom_jvp(jnp.sinh)
            sinh.defjvps(lambda tangent, _, x: sign * jnp.cosh(x) * tangent)
        else:
            sinh = jax.custom_vjp(jnp.sinh)
            sinh.defvjp(lambda x: (sinh(x), x), lambda x, grad: (sign * jnp.cosh(x) * grad,))
        return Traced.of(sinh, np.ones(2, np.float32)).graph

    assert graph_with(1.0) == graph_with(1.0) != graph_with(-1.0)
