"""The exact samplers against enumeration, and against Geweke's joint-distribution test."""

import dataclasses
import itertools

import jax
import joint
import numpy as np
import pytest
from numpyro.handlers import condition
from scipy import special, stats

from sharedparts.inference import BlockedGibbs, CollapsedGibbs
from sharedparts.inference.gibbs.given_assignments import exact_moves
from sharedparts.inference.gibbs.moves import gaussian, shortlists
from sharedparts.inference.gibbs.moves.collapsed_pass import Tracker, collapsed_pass
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.sweep import Move, State, run_sweep
from sharedparts.model import Corpus, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import ModelCall
from sharedparts.model.corpus import as_table
from sharedparts.model.frames import Columns
from sharedparts.model.numerics import overrelaxation, streams
from sharedparts.model.numerics.trees import take

KERNELS = [CollapsedGibbs, BlockedGibbs]
CORPUS = Corpus.from_arrays(
    [[0, 1], [2, 0], [1]], [[(0, -2), (2, -1)], [(1.5, -3), (0.2, -1.7)], [(3, 0)]], [1, 0, 1]
)
PRIORS = joint.FIXED


def log_joint(model, parts, corpus=CORPUS, priors=PRIORS):
    """log p(z, w, x) by the chain rule, one feature at a time, with SciPy's Student-t."""
    images = corpus.image_index
    categories = corpus.category_index[images]
    groups = images if model is lda else categories
    owners = parts + 2 * categories * (model is unshared_parts)
    total = 0.0
    for i, (part, word) in enumerate(zip(parts, corpus.words, strict=True)):
        counts = (
            np.bincount(parts[:i][groups[:i] == groups[i]], minlength=len(priors.alpha))
            + priors.alpha
        )
        total += np.log(counts[part] / counts.sum())
        earlier = np.flatnonzero(owners[:i] == owners[i])
        counts = np.bincount(corpus.words[earlier], minlength=3) + priors.beta
        total += np.log(counts[word] / counts.sum())
        if model in (shared_parts, unshared_parts):
            points = corpus.positions[earlier] - priors.origin
            strength, dof = priors.part_mean_strength + len(points), priors.part_cov_dof - 1
            dof, mean = dof + len(points), points.sum(axis=0) / strength
            scale = priors.part_cov_scale + points.T @ points - strength * np.outer(mean, mean)
            student = stats.multivariate_t(mean, scale * (strength + 1) / (strength * dof), df=dof)
            total += student.logpdf(corpus.positions[i] - priors.origin)
    return total


@pytest.mark.parametrize(
    "model", [shared_parts, pytest.param(unshared_parts, marks=pytest.mark.slow), author_topic, lda]
)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.every_jax
def test_assignments_follow_the_enumerated_posterior(kernel, model, unoptimised):
    everything = np.array(list(itertools.product([0, 1], repeat=5)))
    log_joints = np.array([log_joint(model, parts) for parts in everything])
    call = ModelCall(model, (CORPUS, 2, PRIORS, False), {})
    problem = read_problem(call, read_structure(call))

    # The test needs independent draws. Given the Gaussians, parts swap every 60 sweeps or so.
    spacing = 240 if kernel is BlockedGibbs and model is shared_parts else 24

    @jax.jit(**unoptimised)
    def run(problem, state):
        def advance(state, _):
            state = jax.lax.fori_loop(
                0, spacing, lambda _, s: kernel(model).step(problem, s), state
            )
            return state, (state.assignments, state.log_joint)

        return jax.lax.scan(advance, state, length=1500)[1]

    def p_value(visits):
        kept = np.bincount(visits[6:], minlength=32)
        expected = special.softmax(log_joints) * kept.sum()
        cells = np.where(expected < 5, -1, np.arange(32))
        pooled = [[counts[cells == c].sum() for c in set(cells)] for counts in (kept, expected)]
        return stats.chisquare(*pooled).pvalue

    state = kernel(model).start(jax.random.key(0), problem, {"assignments": everything[9]})
    parts, reported = jax.device_get(run(problem, state))
    visits = parts @ 2 ** np.arange(5)[::-1]
    np.testing.assert_allclose(reported, log_joints[visits], atol=1e-3)
    assert p_value(visits) > 1e-3

    other = ModelCall(
        model, (CORPUS, 2, dataclasses.replace(PRIORS, beta=3 * PRIORS.beta), False), {}
    )
    wrong = read_problem(other, problem.structure)
    assert p_value(np.asarray(run(wrong, state)[0]) @ 2 ** np.arange(5)[::-1]) < 1e-3


@pytest.mark.parametrize(
    ("model", "priors"),
    [
        pytest.param(shared_parts, joint.LEARNED, id="shared-learned"),
        pytest.param(unshared_parts, joint.FIXED, id="unshared"),
    ],
)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_geweke_with_reference_positions(kernel, model, priors, unoptimised):
    run, problem = joint.runner(kernel(model), **unoptimised), joint.problem_of(model, priors)

    def worst(problem):
        scores = joint.geweke(run, problem, model, priors, replicates=1000, steps=6)
        return np.abs(list(scores.values())).max()

    assert worst(problem) < 4  # For 25 scores, a false alarm has probability 0.002.
    # A conditional for the covariances with one degree of freedom too many.
    wrong = dataclasses.replace(priors, part_cov_dof=priors.part_cov_dof + 1)
    assert worst(joint.problem_of(model, wrong)) > 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "held",
    [("word_probs", "part_cov", "reference_cov"), ("part_weights", "part_mean", "reference_mean")],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_geweke_with_conditioned_sites(kernel, held, unoptimised):
    """Each replicate holds its own draw of these sites, so the prior must still be kept."""
    rng = np.random.default_rng(0)
    draw = joint.from_prior(rng, shared_parts, PRIORS, 2000)
    sampler = kernel(model := lambda *args, held: condition(shared_parts, held)(*args))

    def call(corpus, draw):
        return ModelCall(model, (corpus, 2, PRIORS), {"held": {name: draw[name] for name in held}})

    structure = sampler.read(call(joint.BLANK, take(draw, 0)))
    assert structure.conjugate

    def sweep(replicate):
        key, draw, (parts, words, positions) = replicate
        corpus = dataclasses.replace(joint.BLANK, words=words, positions=positions)
        problem = read_problem(call(corpus, draw), structure)
        state = sampler.start(key, problem, {"assignments": parts})
        state = sampler.step(problem, state._replace(draw={n: draw[n] for n in structure.latent}))
        return draw | state.draw, state.assignments

    run, first = jax.jit(lambda *each: jax.lax.map(sweep, each), **unoptimised), draw
    for step in range(6):
        features = joint.features_given(rng, draw)
        draw, parts = jax.device_get(
            run(jax.random.split(jax.random.key(step), 2000), draw, features)
        )
    assert {name for name in draw if np.allclose(draw[name], first[name])} == {*held}
    swept = joint.quantities(draw, (parts, *features[1:]))
    draw = joint.from_prior(rng, shared_parts, PRIORS, 20_000)
    direct = joint.quantities(draw, joint.features_given(rng, draw))
    assert max(abs(stats.ttest_ind(swept[n], direct[n], equal_var=False)[0]) for n in swept) < 4


@pytest.mark.slow
def test_geweke_of_the_shift_of_one_category_alone(monkeypatch, unoptimised):
    """In a whole sweep the other moves would hide much of its error."""
    monkeypatch.setattr(gaussian, "_SHIFT_COST", 1e-9)
    problem = joint.problem_of(shared_parts, PRIORS)
    (step,) = (step for step in problem.structure.steps if step.kind == "category shift")

    def worst(step):
        kernel = BlockedGibbs(shared_parts)
        kernel.moves = lambda structure: [gaussian.category_shift(step)]
        run = joint.runner(kernel, **unoptimised)
        scores = joint.geweke(run, problem, shared_parts, PRIORS, replicates=2000, steps=10)
        return np.abs(list(scores.values())).max()

    assert worst(step) < 4
    assert worst(step._replace(terms=tuple(x for x in step.terms if x != "reference_mean"))) > 4


def in_turn_from_shortlists(key, problem, state):
    """The pass of Gibbs/EM, which is exact if there are no positions."""
    lists = shortlists.Shortlists.of(problem, state.draw)
    uniforms, corpus = streams.uniform(key, state.assignments.shape), problem.corpus
    blocks = lists.blocks(key, corpus.category_index[corpus.image_index], state.assignments)
    return collapsed_pass(uniforms, problem, state, Tracker(), None, lists, blocks)[0], 1.0


@pytest.mark.slow
@pytest.mark.parametrize("model", [shared_parts, author_topic])
def test_shortlists_keep_the_enumerated_posterior(model, monkeypatch, unoptimised):
    """Three features and four parts: a core of one, a block of two, and a short block."""
    for name, value in {"CORE": 1, "BLOCK": 2, "_is_suited": lambda _: True}.items():
        monkeypatch.setattr(shortlists, name, value)
    corpus, priors = CORPUS[1:], dataclasses.replace(PRIORS, alpha=[0.7, 1.6, 0.4, 1.0])
    everything = np.array(list(itertools.product(range(4), repeat=3)))
    posterior = special.softmax([log_joint(model, z, corpus, priors) for z in everything])
    kernel, options = BlockedGibbs(model), {"reference": False}
    if model is author_topic:
        in_turn = Move("in turn", ("assignments",), in_turn_from_shortlists)
        kernel.moves, options = lambda structure: [in_turn, *exact_moves(structure)], {}
    call = ModelCall(model, (corpus, 4, priors), options)
    problem, rng = read_problem(call, read_structure(call)), np.random.default_rng(0)
    state = kernel.start(jax.random.key(0), problem, {"assignments": everything[0]})
    given_z = exact_moves(problem.structure)

    def replicate(start):
        """From an exact draw of z, and of the parameters given it."""
        key, z = start
        inner = State(state.draw, z, problem.statistics(state.draw, z), None, {}, False)
        draw = run_sweep(given_z, jax.random.split(key, len(given_z)), problem, inner)[0].draw
        exact = state._replace(draw=draw, assignments=z, rng_key=jax.random.fold_in(key, 9))
        return jax.lax.fori_loop(0, 8, lambda _, s: kernel.step(problem, s), exact).assignments

    first = everything[rng.choice(64, 8000, p=posterior)].astype(np.int32)
    starts = jax.random.split(jax.random.key(1), 8000), first
    last = np.asarray(jax.jit(lambda x: jax.lax.map(replicate, x), **unoptimised)(starts))
    visits = np.bincount(last @ [16, 4, 1], minlength=64)
    assert stats.chisquare(visits, 8000 * posterior).pvalue > 1e-3
    assert (last != first).mean() > 0.1


@pytest.mark.slow
@pytest.mark.every_jax
def test_geweke_with_the_overrelaxed_updates_of_a_table(unoptimised, monkeypatch):
    """The priors are strong, since a variate with a small shape is drawn afresh."""
    strong = {
        "alpha": [3.0, 5.0],
        "beta": [0.4, 3.0, 6.0],
        "part_cov_dof": 9,
        "reference_cov_dof": 9,
    }
    priors = dataclasses.replace(joint.FIXED, **strong)
    problem = joint.problem_of(shared_parts, priors, as_table(joint.BLANK, (), Columns()))
    kernel = BlockedGibbs(shared_parts)
    assert sum("overrelaxed" in move.name for move in kernel.moves(problem.structure)) == 5

    def worst():
        run = joint.runner(kernel, **unoptimised)
        scores = joint.geweke(run, problem, shared_parts, priors, replicates=2000, steps=6)
        return np.abs(list(scores.values())).max()

    assert worst() < 4
    # A reflection that forgets to shrink the noise is too wide.
    monkeypatch.setattr(overrelaxation, "normals", lambda current, noise: noise - 0.75 * current)
    assert worst() > 4
