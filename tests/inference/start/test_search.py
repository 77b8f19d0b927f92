"""The search's score against SciPy, and its optima against planted parts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from planted_tables import as_table, planted_table
from scipy import optimize, stats

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.reader import plain_structure
from sharedparts.inference.start import em, empirical_bayes, search
from sharedparts.inference.start.surrogate import surrogates_of
from sharedparts.model import Priors, observe, shared_parts, varying_weights
from sharedparts.model.call import ModelCall
from sharedparts.model.numerics.precision import precision


def problem_of(model, corpus, *args):
    call = ModelCall(model, (corpus, *args), {})
    stated = next((x for x in args if isinstance(x, Priors)), None)
    return Problem(call.program, plain_structure(call.program), stated_priors=stated)


def searched(problem, seeds, rounds=60):
    keys = [jax.random.PRNGKey(seed) for seed in seeds]
    starts, (searches,) = search.searched(
        keys, problem, search.fitted_surrogates(problem), rounds, str
    )
    return [np.asarray(start["assignments"]) for start in starts], searches


@pytest.mark.every_jax
def test_the_bound_of_certain_assignments_is_their_marginal_likelihood():
    corpus = planted_table(2, seed=0, num_points=60, num_axes=3)[0]
    stated = Priors(alpha=0.7, beta=0.3, part_cov_dof=4, part_mean_strength=0.2, origin=[9, 0, 5])
    priors, (data,) = (
        stated.for_corpus(corpus),
        surrogates_of(problem_of(shared_parts, corpus, 3, stated, False)),
    )

    def by_scipy(parts):
        """Multiply the predictive densities of the features, one after another."""
        total, labels = 0, corpus.category_index[corpus.image_index]
        for i, (word, point) in enumerate(zip(corpus.words, corpus.positions, strict=True)):
            own = np.flatnonzero(parts[:i] == parts[i])
            total += np.log(np.sum(labels[own] == labels[i]) + 0.7)
            total += np.log((np.sum(corpus.words[own] == word) + 0.3) / (len(own) + 5 * 0.3))
            earlier, strength, dof = (
                corpus.positions[own] - priors.origin,
                0.2 + len(own),
                2 + len(own),
            )
            mean = earlier.sum(axis=0) / strength
            scale = priors.part_cov_scale + earlier.T @ earlier - strength * np.outer(mean, mean)
            student = stats.multivariate_t(mean, scale * (1 + 1 / strength) / dof, df=dof)
            total += student.logpdf(point - priors.origin)
        return total

    @jax.jit
    def by_bound(data, parts):
        shares = jax.nn.one_hot(parts, 4, dtype=jnp.float32)
        return em.log_evidence_bound(data, em.first_fit(data, 4)._replace(responsibilities=shares))

    rng = np.random.default_rng(0)
    with precision(True):
        gaps = [
            by_bound(data, z) - by_scipy(z) for z in (rng.integers(n, size=60) for n in (1, 2, 3))
        ]
    assert np.ptp(gaps) < 1e-3  # The bound leaves out a constant.


@pytest.mark.slow
def test_fitted_priors_make_the_parts_likeliest_and_recover_the_concentration():
    rng = np.random.default_rng(0)
    parts = rng.multinomial(1, rng.dirichlet(np.full(4, 6), 200).repeat(30, axis=0)).argmax(axis=1)
    positions = rng.normal(
        np.array([[0, 0], [0, 70], [90, 10], [60, 60]])[parts], rng.uniform(2, 6, (4, 2))[parts]
    )
    (data,) = surrogates_of(problem_of(varying_weights, as_table(positions, 0 * parts, 30), 4))
    sizes = search._prior_within(4)
    fitted = empirical_bayes.with_fitted_position_prior(data, sizes)
    assert empirical_bayes.with_fitted_likeness(data, sizes).likeness == pytest.approx(24)

    points, _, (sums, dof) = data.gaussian[0]
    sets = [points[parts == k] for k in range(4)]

    def loss(logs):
        strength, scale = np.exp(logs[0]) * sums[0, 0], np.exp(logs[1]) * sums[1:, 1:]
        return -sum(
            stats.invwishart.logpdf(np.cov(x.T), dof, scale)
            + stats.multivariate_normal.logpdf(x.mean(axis=0), cov=np.cov(x.T) / strength)
            for x in sets
        )

    best = np.exp(optimize.minimize(loss, [0, 0]).x)
    assert best.min() > 2
    factors = np.diag(fitted.gaussian[0].prior.sums) / np.diag(sums)
    np.testing.assert_allclose(factors, best[[0, 1, 1]], rtol=0.01)


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("model", [shared_parts, varying_weights])
def test_the_planted_number_of_parts_is_chosen(model):
    numbers = [2, 3, 4, 5, 7, 8, 10, 12, 14, 15]
    tables = (planted_table(count, seed=100 + count)[0] for count in numbers)
    problems = (problem_of(model, corpus, 2, None, False) for corpus in tables)
    chosen = [search.chosen_num_parts(problem, str) for problem in problems]
    assert np.sum(np.equal(chosen, numbers)) >= 9


@pytest.mark.slow
def test_searches_agree_on_many_parts_in_three_axes_without_sharing_any(share_recovered):
    corpus, parts = planted_table(14, seed=1, num_axes=3)
    problem = problem_of(shared_parts, corpus, 14, None, False)
    starts, _ = searched(problem, range(3))
    assert min(share_recovered(start, parts) for start in starts) > 0.95
    assert len({start.tobytes() for start in starts}) == 3  # Each has its own numbering.
    # After as many rounds, a search is where it would have been without the others.
    (alone,), (together, *_) = (searched(problem, seeds, rounds=3)[0] for seeds in ([0], range(3)))
    np.testing.assert_array_equal(alone, together)


def marked_groups(corpus, num_parts):
    centre = sample("centre", dist.Dirichlet(jnp.ones(num_parts)))
    with plate("image", corpus.num_images):
        weights = sample("weights", dist.Dirichlet(6 * centre))
    with plate("part", num_parts):
        words = sample("words", dist.Dirichlet(jnp.ones(5)))
        mean = sample("mean", dist.Normal(jnp.zeros(1), 5).to_event(1))
        size, shade = (
            sample("log_size", dist.Normal(0, 5)),
            sample("dark", dist.Dirichlet(jnp.ones(2))),
        )
    marks = {"size": dist.LogNormal(size, 0.3), "shade": dist.Categorical(shade)}
    observe(corpus, weights, dist.Categorical(words), dist.Normal(mean, 1).to_event(1), marks=marks)


@pytest.mark.slow
def test_parts_that_differ_only_in_their_marks_are_found_with_weights_per_group(share_recovered):
    rng = np.random.default_rng(0)
    parts = rng.multinomial(1, rng.dirichlet(np.ones(3), 20).repeat(50, axis=0)).argmax(axis=1)
    size = rng.lognormal(np.array([0, 2, 4])[parts], 0.3)
    shade = np.where(rng.random(1000) < np.array([0.05, 0.95, 0.5])[parts], "dark", "light")
    size[::20] = np.nan
    corpus = as_table(rng.normal(size=(1000, 1)), np.zeros(1000, int), size=size, shade=shade)
    problem = problem_of(marked_groups, corpus, 3)
    (data,) = surrogates_of(problem)
    assert (len(data.alpha), data.likeness) == (20, 6)
    assert share_recovered(searched(problem, [0])[0][0], parts) > 0.95
