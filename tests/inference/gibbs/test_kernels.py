"""The Gibbs kernels from their default start, and under `MCMC`."""

import dataclasses
import pickle

import jax
import layouts
import numpy as np
import pytest
from numpyro.infer import MCMC

from sharedparts.inference import (
    BlockedGibbs,
    CollapsedGibbs,
    CollapsedGibbsEM,
    algorithms,
    register,
    registry,
)
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading.reader import plain_structure
from sharedparts.inference.start import search
from sharedparts.model import Corpus, author_topic, shared_parts, unshared_parts
from sharedparts.model.call import ModelCall

KERNELS = [CollapsedGibbsEM, CollapsedGibbs, BlockedGibbs]


def begin(kernel, *args, seed=0, given=None):
    state = kernel.init(jax.random.key(seed), 0, given, args, {})
    return read_problem(ModelCall(kernel.model, args, {}), state.structure), state


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_planted_parts_are_recovered_and_one_seed_gives_one_result(
    kernel, planted, priors, sweeps, share_recovered
):
    (corpus, truth), kernel = planted, kernel(shared_parts)
    first, again, other = (
        sweeps(kernel, *begin(kernel, corpus, 4, priors, seed=seed), 20)[-1] for seed in (0, 0, 1)
    )
    assert_same(first.draw, again.draw)
    assert first.log_joint != other.log_joint
    for state in (first, other):
        assert share_recovered(state.assignments, truth["assignments"]) > 0.99
        assert state.occupied_parts == 4
        errors = state.draw["reference"] - truth["reference"]
        assert errors.std(axis=0).max() < 0.1  # Two posterior deviations, against a spread of 0.3.


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.rotating
def test_an_empty_part_and_identical_positions_give_finite_draws(kernel, planted, sweeps, priors):
    (corpus, _), kernel = planted, kernel(shared_parts)
    flat = corpus.with_observations(corpus.words * 0, corpus.positions * 0 + 3)
    for each in (corpus, flat):
        problem, state = begin(kernel, each, 4, dataclasses.replace(priors, alpha=1e-3, beta=1e-3))
        assert all(np.isfinite(value).all() for value in state.draw.values())
        state = state._replace(assignments=state.assignments * 0)
        for after in sweeps(kernel, problem, state, 5):
            assert all(
                np.isfinite(value).all() for value in [after.log_joint, *after.draw.values()]
            )


@pytest.mark.slow
@pytest.mark.parametrize(("num_parts", "kernels"), [(5, KERNELS), (1, [BlockedGibbs])])
@pytest.mark.rotating
def test_tiny_corpora_give_finite_draws(num_parts, kernels, sweeps):
    """More parts than features, or just one; one image a category; an image with no features."""
    corpus = Corpus.from_arrays([[0, 1], [], [1]], [[(0, 0), (1, 2)], [], [(1, 1)]], list("abc"))
    for kernel in (kernel(shared_parts) for kernel in kernels):
        for state in sweeps(kernel, *begin(kernel, corpus, num_parts), 10):
            assert all(
                np.isfinite(value).all() for value in [state.log_joint, *state.draw.values()]
            )
            assert state.occupied_parts == len(set(state.assignments.tolist()))


@pytest.mark.slow
def test_the_start_finds_many_parts_in_any_layout(priors, share_recovered):
    priors = dataclasses.replace(priors, part_cov_scale=0.07)
    for seed, layout in enumerate(layouts.LAYOUTS):
        corpus, parts = layouts.planted(layout, 8, shift_sd=1.0, seed=seed)
        _, state = begin(BlockedGibbs(shared_parts), corpus, 8, priors, seed=seed)
        assert share_recovered(state.assignments, parts) > 0.99


@pytest.mark.slow
def test_the_start_searches_each_category_of_the_unshared_model(planted, priors, share_recovered):
    corpus, truth = planted
    _, state = begin(BlockedGibbs(unshared_parts), corpus, 4, priors)
    for category in range(3):
        mine = corpus.category_index[corpus.image_index] == category
        assert share_recovered(state.assignments[mine], truth["assignments"][mine]) > 0.95


@pytest.mark.parametrize(("num_images", "num_parts"), [(500, 32), (5000, 10)])
def test_a_large_problem_is_not_searched(num_images, num_parts):
    words = np.zeros((num_images, 100))
    corpus = Corpus.from_arrays(words, np.zeros((*words.shape, 2)), [0] * num_images, 600)
    call = ModelCall(shared_parts, (corpus, num_parts), {})
    assert search.default_rounds(Problem(call.program, plain_structure(call.program))) == 0


@pytest.mark.slow
def test_mcmc_thins_reports_pickles_and_resumes_with_new_priors(planted, priors):
    corpus, kernel = planted[0], CollapsedGibbsEM(author_topic)
    mcmc = MCMC(kernel, num_warmup=2, num_samples=6, thinning=2, progress_bar=False)
    mcmc.run(jax.random.key(0), corpus, 4, priors, extra_fields=("assignments",))
    assert set(mcmc.get_extra_fields()) == {"assignments", "log_joint", "occupied_parts"}

    (problem, state), step, history = begin(kernel, corpus, 4, priors), jax.jit(kernel.step), []
    for _ in range(8):
        history.append(state := step(problem, state))
    assert_same(
        mcmc.get_extra_fields()["assignments"], np.stack([s.assignments for s in history[3::2]])
    )
    np.testing.assert_allclose(mcmc.get_samples()["word_probs"][-1], state.draw["word_probs"], 1e-4)

    mcmc = pickle.loads(pickle.dumps(mcmc))
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.last_state.rng_key, corpus, 4, dataclasses.replace(priors, alpha=[1, 1, 1, 1e6]))
    assert "assignments" not in mcmc.get_extra_fields()
    assert mcmc.get_samples()["part_weights"][..., 3].min() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_vectorized_chains_are_the_sequential_ones(kernel, planted, priors):
    found = []
    for method in ("sequential", "vectorized"):
        options = {"num_chains": 2, "chain_method": method, "progress_bar": False}
        mcmc = MCMC(kernel(author_topic), num_warmup=2, num_samples=3, **options)
        mcmc.run(jax.random.key(0), planted[0], 4, priors, extra_fields=("assignments",))
        found.append(mcmc.get_extra_fields(group_by_chain=True)["assignments"])
    assert_same(*found)
    assert (found[0][0] != found[0][1]).any()


def test_mistakes_in_the_call_are_named(planted):
    corpus, kernel = planted[0], BlockedGibbs(shared_parts)
    with pytest.raises(ValueError, match="init_params takes"):
        begin(kernel, corpus, 4, given={"part_mean": 0})
    for parts in (np.zeros(3, int), np.full(corpus.num_features, 4)):
        with pytest.raises(ValueError, match="a part from 0 to 3 for each of the 540 features"):
            begin(kernel, corpus, 4, given={"assignments": parts})
    with pytest.raises(ValueError, match="no observations"):
        begin(kernel, corpus.without_observations(), 4)
    with pytest.raises(TypeError, match="Pass the Corpus"):
        begin(kernel, corpus.words, 4)
    with pytest.raises(ValueError, match="schedule must be"):
        CollapsedGibbsEM(shared_parts, schedule="sweep")
    far = corpus.with_observations(corpus.words, corpus.positions + 1e6)
    with pytest.warns(UserWarning, match="float32 is too coarse"):
        begin(kernel, far, 4)


def test_the_registry_takes_new_names_and_keeps_its_own(monkeypatch):
    monkeypatch.setattr(registry, "_ALGORITHMS", algorithms())
    register("mine", BlockedGibbs)
    assert algorithms()["mine"] is BlockedGibbs
    with pytest.raises(ValueError, match="built-in"):
        register("blocked", CollapsedGibbs)


def test_a_corpus_used_in_float32_can_then_be_used_in_float64(planted):
    corpus = planted[0]
    positions = jax.jit(lambda program: program.corpus.positions + 0)
    as_mcmc_does = jax.jit(lambda: positions(ModelCall(shared_parts, (corpus, 4), {}).program))
    assert as_mcmc_does().dtype == np.float32
    with jax.enable_x64():
        assert_same(positions(ModelCall(shared_parts, (corpus, 4), {}).program), corpus.positions)
