"""Eqs. (9) to (12) against a literal NumPy version that loops over features."""

import jax
import joint
import numpy as np
import pytest
from scipy import stats

from sharedparts.inference import CollapsedGibbs
from sharedparts.inference.conditionals import (
    ReferencePosterior,
    e_step,
    m_step,
    part_moments,
    sampled_references,
)
from sharedparts.inference.gibbs.moves import assign_with_em as em
from sharedparts.inference.gibbs.moves.assign_collapsed import StudentTracker
from sharedparts.inference.gibbs.moves.collapsed_pass import collapsed_pass
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.sweep import State
from sharedparts.model import shared_parts, simulate
from sharedparts.model.call import ModelCall
from sharedparts.model.numerics.loops import read
from sharedparts.model.numerics.plane import Symmetric, Vector

CORPUS, TRUTH = simulate(
    num_categories=2, num_parts=2, num_words=3, images_per_category=3, features_per_image=7
)
PARTS, PRIORS = TRUTH["assignments"].astype(np.int32), joint.FIXED
IMAGES, LABELS, X = CORPUS.image_index, CORPUS.category_index, CORPUS.positions


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def problem():
    call = ModelCall(shared_parts, (CORPUS, 2, PRIORS), {})
    return read_problem(call, read_structure(call))


@pytest.fixture
def draw(problem):
    return (
        CollapsedGibbs(shared_parts).start(jax.random.key(0), problem, {"assignments": PARTS}).draw
    )


@pytest.fixture
def statistics(problem, draw):
    return jax.jit(Problem.statistics)(problem, draw, PARTS)


def rough_posterior():
    roots = np.random.default_rng(0).normal(0, 0.3, (len(CORPUS), 2, 2))
    return TRUTH["reference"] + roots[:, 0], roots @ roots.mT


def as_posterior(means, covs):
    return ReferencePosterior(Vector.of(means), Symmetric.of(covs))


def literal_m_step(means, covs, parts=PARTS):
    def mode(points, spreads, centre, owner):
        strength = getattr(PRIORS, f"{owner}_mean_strength")
        mean = (sum(points) + strength * centre) / (len(points) + strength)
        scale = getattr(PRIORS, f"{owner}_cov_scale")
        scale = scale + strength * np.outer(mean - centre, mean - centre)
        for point, spread in zip(points, spreads, strict=True):
            scale = scale + spread + np.outer(point - mean, point - mean)
        return mean, scale / (len(points) + getattr(PRIORS, f"{owner}_cov_dof") + 3)

    offsets, spreads = X - means[IMAGES], covs[IMAGES]
    return (
        [mode(offsets[parts == j], spreads[parts == j], PRIORS.origin, "part") for j in (0, 1)],
        [mode(means[o == LABELS], covs[o == LABELS], np.zeros(2), "reference") for o in (0, 1)],
    )


def literal_e_step(of_parts, of_categories, parts=PARTS):
    means, covs = [], []
    for image, label in enumerate(LABELS):
        precision = np.linalg.inv(of_categories[label][1])
        pull = precision @ of_categories[label][0]
        for feature in np.flatnonzero((image == IMAGES) & (parts >= 0)):
            mean, cov = of_parts[parts[feature]]
            precision = precision + np.linalg.inv(cov)
            pull = pull + np.linalg.solve(cov, X[feature] - mean)
        covs.append(np.linalg.inv(precision))
        means.append(covs[-1] @ pull)
    return np.array(means), np.array(covs)


def objective(gaussians):
    """The log posterior with r integrated out, plus half the log determinants."""
    (means, covs), (centres, spreads) = (
        [np.asarray(value.array()).reshape(2, *shape) for value, shape in zip(pair, [(2,), (2, 2)])]  # noqa: B905
        for pair in (gaussians["part"], gaussians["reference"])
    )
    total = 0.0
    for image, label in enumerate(LABELS):
        parts = PARTS[image == IMAGES]
        cov = np.kron(np.ones((len(parts),) * 2), spreads[label])
        for index, part in enumerate(parts):
            cov[2 * index : 2 * index + 2, 2 * index : 2 * index + 2] += covs[part]
        mean = (means[parts] + centres[label]).ravel()
        total += stats.multivariate_normal(mean, cov).logpdf(X[image == IMAGES].ravel())
    for owner, centre, pairs in [
        ("part", PRIORS.origin, zip(means, covs, strict=True)),
        ("reference", np.zeros(2), zip(centres, spreads, strict=True)),
    ]:
        dof, scale, strength = (
            getattr(PRIORS, f"{owner}_{name}") for name in ("cov_dof", "cov_scale", "mean_strength")
        )
        for mean, cov in pairs:
            total += stats.invwishart(dof, scale).logpdf(cov) + np.log(np.linalg.det(cov)) / 2
            total += stats.multivariate_normal(centre, cov / strength).logpdf(mean)
    return total


@jax.jit
def iterate(problem, image_parts, reference_posterior):
    gaussians = m_step(problem, image_parts, reference_posterior)
    return gaussians, e_step(problem, image_parts, gaussians)


def test_m_step_and_e_step_are_the_literal_equations(problem, statistics):
    gaussians, reference_posterior = iterate(
        problem, statistics.image_parts, as_posterior(*rough_posterior())
    )
    literal = literal_m_step(*rough_posterior())
    for owner, expected in zip(["part", "reference"], literal, strict=True):
        for found, wanted in zip(gaussians[owner], zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(np.reshape(found.array(), np.shape(wanted)), wanted)
    for found, wanted in zip(reference_posterior, literal_e_step(*literal), strict=True):
        np.testing.assert_allclose(found.array(), wanted)


def test_em_never_lowers_its_objective_even_near_the_optimum(problem, statistics):
    reference_posterior, values = as_posterior(*rough_posterior()), []
    for iteration in range(2001):
        gaussians, reference_posterior = iterate(
            problem, statistics.image_parts, reference_posterior
        )
        if iteration < 12 or iteration % 200 == 0:
            values.append(objective(gaussians))
    assert np.diff(values).min() > -1e-9
    assert values[-1] > values[0] + 0.1

    # With "+4" in place of "+3", the optimum would lie elsewhere and some of these would beat it.
    rng = np.random.default_rng(0)
    for _ in range(10):
        near = jax.tree.map(lambda leaf: leaf + rng.normal(0, 1e-4, leaf.shape), gaussians)
        reference_posterior = e_step(problem, statistics.image_parts, near)
        after, _ = iterate(problem, statistics.image_parts, reference_posterior)
        assert objective(near) < objective(after) <= values[-1] + 1e-9


def test_incremental_em_reaches_the_fixed_point_of_direct_em(problem, statistics):
    image_parts, first = statistics.image_parts, as_posterior(*rough_posterior())

    @jax.jit
    def both(problem, image_parts, first):
        tracker = em.PerImageEM(problem, image_parts, problem.image_bank)

        def visit(index, cache):
            image = index % len(CORPUS)
            return tracker.close(cache, tracker.open(cache, image), image, read(image_parts, image))

        cache = em.Cache.build(problem, image_parts, first)
        return jax.lax.fori_loop(0, 2000 * len(CORPUS), visit, cache).r_posterior

    direct = first
    for _ in range(2000):
        _, direct = iterate(problem, image_parts, direct)
    for found, wanted in zip(both(problem, image_parts, first), direct, strict=True):
        np.testing.assert_allclose(found.array(), wanted.array(), atol=1e-8)


def sweep(uniforms, problem, draw, parts, statistics, tracker, shared):
    state = State(draw, parts, statistics, None, {}, False)
    state, shared = collapsed_pass(uniforms, problem, state, tracker, shared)
    return state.assignments, state.statistics, shared


def literal_sweep(uniforms, means, covs, per_feature):
    """Sec. 3.2 with nothing cached: every estimate is made from all the features."""
    parts, means, covs = PARTS.copy(), means.copy(), covs.copy()

    def refresh(image):
        estimates = literal_m_step(means, covs, parts)
        means[image], covs[image] = (new[image] for new in literal_e_step(*estimates, parts))
        return estimates[0]

    for image, label in enumerate(LABELS):
        gaussians = literal_m_step(means, covs, parts)[0]
        for feature in np.flatnonzero(image == IMAGES):
            parts[feature], word, weights = -1, CORPUS.words[feature], []
            gaussians = refresh(image) if per_feature else gaussians
            for j, (mean, cov) in enumerate(gaussians):
                words = np.bincount(CORPUS.words[parts == j], minlength=3) + PRIORS.beta
                weight = np.sum((parts == j) & (LABELS[IMAGES] == label)) + PRIORS.alpha[j]
                place = stats.multivariate_normal(means[image] + mean, covs[image] + cov)
                weights.append(weight * words[word] / words.sum() * place.pdf(X[feature]))
            parts[feature] = weights[0] < (1 - uniforms[feature]) * sum(weights)
        refresh(image)
    return parts, means, covs


@pytest.mark.parametrize("schedule", [em.PerImageEM, em.PerFeatureEM])
def test_incremental_sweep_is_the_literal_one(schedule, problem, statistics, draw, unoptimised):
    @jax.jit(**unoptimised)
    def run(uniforms, problem, draw, statistics, reference_posterior):
        tracker = schedule(problem, statistics.image_parts, problem.image_bank)
        cache = em.Cache.build(problem, statistics.image_parts, reference_posterior)
        return sweep(uniforms, problem, draw, PARTS, statistics, tracker, cache)

    # Levels near 0 and 1 make unlikely parts win, so that many features move.
    uniforms = np.random.default_rng(0).beta(0.2, 0.2, len(PARTS)).clip(1e-9, 1 - 1e-9)
    parts, _, cache = run(uniforms, problem, draw, statistics, as_posterior(*rough_posterior()))
    expected, *reference_posterior = literal_sweep(
        uniforms, *rough_posterior(), schedule is em.PerFeatureEM
    )
    assert (expected != PARTS).sum() > 5
    np.testing.assert_array_equal(parts, expected)
    for found, wanted in zip(cache.r_posterior, reference_posterior, strict=True):
        np.testing.assert_allclose(found.array(), wanted, atol=1e-9)


def test_caches_equal_a_recount_after_many_sweeps(problem, statistics, draw, unoptimised):
    """The samplers rebuild these at each sweep. Here they are carried on, which is harder."""
    problem = joint.with_priors(
        problem, parts=problem.priors.parts._replace(dof=problem.priors.parts.dof - 2)
    )

    @jax.jit(**unoptimised)
    def run(problem, draw, statistics, uniforms):
        reference_posterior = sampled_references(problem, draw)
        student = StudentTracker(problem.priors.parts, problem.image_bank, reference_posterior.mean)

        def advance(state, uniforms):
            parts, statistics, moments = state
            return sweep(uniforms, problem, draw, parts, statistics, student, moments), parts

        first = (
            PARTS,
            statistics,
            part_moments(problem, statistics.image_parts, reference_posterior),
        )
        return jax.lax.scan(advance, first, uniforms)

    uniforms = np.random.default_rng(0).beta(0.2, 0.2, (200, len(PARTS))).clip(1e-9, 1 - 1e-9)
    (parts, statistics, moments), history = jax.device_get(run(problem, draw, statistics, uniforms))
    assert (np.diff(history, axis=0) != 0).sum() > 1000
    offsets = X - np.asarray(draw["reference"])[IMAGES]
    for j in (0, 1):
        mine = parts == j
        counts = np.bincount(CORPUS.words[mine], minlength=3)
        np.testing.assert_array_equal(statistics.word_counts[0, :, j], counts)
        counts = np.bincount(IMAGES[mine], minlength=len(CORPUS))
        np.testing.assert_array_equal(statistics.image_parts.count[:, j], counts)
        np.testing.assert_allclose(moments.mean.array()[0, j], offsets[mine].mean(axis=0))
        scatter = np.cov(offsets[mine].T, ddof=0) * mine.sum()
        np.testing.assert_allclose(moments.scatter.array()[0, j], scatter)
