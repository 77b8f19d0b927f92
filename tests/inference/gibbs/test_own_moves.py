"""A user's own move, and the table of moves."""

from functools import partial

import jax
import jax.numpy as jnp
import joint
import numpy as np
import pytest
from numpyro.infer import MCMC

from sharedparts.inference import BlockedGibbs, Move, describe_moves
from sharedparts.model import author_topic, shared_parts


def _even_weights(key, problem, state):
    weights = jnp.full_like(state.draw["part_weights"], 0.25)
    return state._replace(draw=state.draw | {"part_weights": weights}), 0.5


@pytest.mark.parametrize("replaces", [False, True])
def test_a_move_ends_the_sweep_and_is_listed_with_its_acceptance(planted, replaces):
    move = Move("even", "part_weights", _even_weights, replaces=replaces)
    kernel = BlockedGibbs(author_topic, moves=[move])
    mcmc = MCMC(kernel, num_warmup=2, num_samples=3, progress_bar=False)
    mcmc.run(jax.random.key(0), planted[0], 4)
    np.testing.assert_array_equal(mcmc.get_samples()["part_weights"], 0.25)
    table = describe_moves(mcmc)
    assert table.iloc[-1].tolist() == ["part_weights", "even", 0.5]
    assert (table["sites"] == "part_weights").sum() == (1 if replaces else 2)
    assert table["acceptance_rate"][:-1].eq(1).all()


def test_a_move_of_an_unknown_site_is_refused(planted):
    kernel = BlockedGibbs(author_topic, moves=[Move("even", "weights", _even_weights)])
    with pytest.raises(ValueError, match="'weights', which is not a latent site"):
        kernel.init(jax.random.key(0), 0, None, (planted[0], 4), {})


def _stretch(key, problem, state, free_entries):
    step_key, accept_key = jax.random.split(key)
    step, cov = 0.5 * jax.random.normal(step_key), state.draw["part_cov"]
    jacobian = free_entries * len(cov) * step
    return state.metropolis(accept_key, problem, {"part_cov": cov * jnp.exp(step)}, jacobian)


@pytest.mark.slow
@pytest.mark.parametrize(("free_entries", "is_right"), [(3, True), (4, False)])
def test_gewekes_test_tells_a_right_move_from_a_wrong_one(free_entries, is_right, unoptimised):
    move = Move("stretch", ["part_cov"], partial(_stretch, free_entries=free_entries))
    run = joint.runner(BlockedGibbs(shared_parts, moves=[move]), **unoptimised)
    problem = joint.problem_of(shared_parts, joint.FIXED)
    scores = joint.geweke(run, problem, shared_parts, joint.FIXED, replicates=1000, steps=6)
    assert (np.abs(list(scores.values())).max() < 4) == is_right
