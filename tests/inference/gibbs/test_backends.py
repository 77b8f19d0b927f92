"""The draws do not depend on XLA's experimental features, nor on the path for accelerators."""

import jax
import numpy as np
import pytest

from sharedparts.inference import BlockedGibbs, CollapsedGibbs, CollapsedGibbsEM
from sharedparts.inference.gibbs.moves import assign_in_parallel, shortlists
from sharedparts.inference.problem import read_problem
from sharedparts.model import shared_parts
from sharedparts.model.call import ModelCall
from sharedparts.model.numerics import loops

pytestmark = [pytest.mark.slow, pytest.mark.rotating]


def swept(kernel, corpus):
    """The compiler's input for a sweep, and the state after three."""
    jax.clear_caches()
    call, given = ModelCall(shared_parts, (corpus, 4), {}), np.arange(corpus.num_features) % 4
    state = kernel.init(jax.random.PRNGKey(0), 0, {"assignments": given}, call.args, {})
    problem, step = read_problem(call, state.structure), jax.jit(kernel.step)
    for _ in range(3):
        state = step(problem, state)
    return step.lower(problem, state).as_text(), state


def assert_same_draws(first, second):
    np.testing.assert_array_equal(first.assignments, second.assignments)
    for name, value in first.draw.items():
        np.testing.assert_allclose(second.draw[name], value, rtol=1e-3, atol=1e-5)


@pytest.fixture(autouse=True)
def _forget_what_was_traced():
    yield
    jax.clear_caches()


@pytest.mark.skipif(not loops.FUSED, reason="the experimental features are off already")
@pytest.mark.parametrize("kernel", [BlockedGibbs, CollapsedGibbs, CollapsedGibbsEM])
@pytest.mark.every_jax
def test_without_the_experimental_features(kernel, planted, monkeypatch):
    fused_text, fused = swept(kernel(shared_parts), planted[0])
    monkeypatch.setattr(loops, "FUSED", False)
    plain_text, plain = swept(kernel(shared_parts), planted[0])
    assert "xla_cpu_small_call" in fused_text
    assert "xla_cpu_small_call" not in plain_text
    assert_same_draws(fused, plain)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.every_jax
def test_the_accelerators_path_on_the_cpu(listed, planted, monkeypatch):
    for name, value in {"CORE": 2, "BLOCK": 1, "_is_suited": lambda _: listed}.items():
        monkeypatch.setattr(shortlists, name, value)
    usual_text, usual = swept(BlockedGibbs(shared_parts), planted[0])
    monkeypatch.setattr(jax.lax, "platform_dependent", _other_platforms)
    monkeypatch.setattr(assign_in_parallel, "_TILE_ENTRIES", 400)  # The last tile is not full.
    tiled_text, tiled = swept(BlockedGibbs(shared_parts), planted[0])
    assert tiled_text != usual_text
    assert_same_draws(usual, tiled)


def _other_platforms(*args, default, **_):
    return default(*args)
