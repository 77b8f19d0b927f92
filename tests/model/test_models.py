import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

from sharedparts.model import (
    Corpus,
    Priors,
    author_topic,
    lda,
    shared_parts,
    simulate,
    unshared_parts,
)

PRIORS = Priors(
    alpha=[0.7, 1.6, 1.1],
    beta=0.6,
    part_cov_dof=9.5,
    part_cov_scale=[[2.0, 0.7], [0.7, 1.0]],
    part_mean_strength=0.6,
    reference_cov_dof=10.5,
    reference_cov_scale=[[1.0, -0.5], [-0.5, 1.5]],
    reference_mean_strength=0.9,
    origin=[1.0, -2.0],
)
CORPUS = Corpus.from_arrays(
    [[0, 3], [2], [1, 1, 3], [0]],
    [[(0, -2), (2, -1)], [(1.5, -3)], [(0.2, -1.7), (3, 0), (1, 1)], [(-1, -1)]],
    ["b", "a", "b", "a"],
)
UNOPTIMISED = {"compiler_options": {"xla_backend_optimization_level": 0}}


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (shared_parts, True),
        (shared_parts, False),
        (unshared_parts, True),
        (author_topic, False),
        (lda, False),
    ],
)
def test_log_density_is_scipys(model, reference):
    rng, sites, expected = np.random.default_rng(0), {}, []

    def sample(name, laws, shape):
        values = [np.squeeze(law.rvs(random_state=rng)) for law in laws]
        expected.extend(law.logpdf(value) for law, value in zip(laws, values, strict=True))
        sites[name] = np.reshape(values, (*shape, *values[0].shape))
        return values

    normal, labels = stats.multivariate_normal, CORPUS.category_index
    groups, owners = (4 if model is lda else 2), (2, 3) if model is unshared_parts else (3,)
    sample("part_weights", [stats.dirichlet(PRIORS.alpha)] * groups, (groups,))
    sample("word_probs", [stats.dirichlet([0.6] * 4)] * np.prod(owners), owners)
    if model in (shared_parts, unshared_parts):
        laws = [stats.invwishart(9.5, PRIORS.part_cov_scale)] * np.prod(owners)
        covs = sample("part_cov", laws, owners)
        sample("part_mean", [normal(PRIORS.origin, cov / 0.6) for cov in covs], owners)
    if reference:
        laws = [stats.invwishart(10.5, PRIORS.reference_cov_scale)] * 2
        covs = sample("reference_cov", laws, (2,))
        means = sample("reference_mean", [normal([0, 0], cov / 0.9) for cov in covs], (2,))
        sample("reference", [normal(means[o], covs[o]) for o in labels], (4,))
    for word, position, image in zip(
        CORPUS.words, CORPUS.positions, CORPUS.image_index, strict=True
    ):
        total = 0
        for j, weight in enumerate(sites["part_weights"][image if model is lda else labels[image]]):
            part = (labels[image], j) if model is unshared_parts else j
            weight = weight * sites["word_probs"][part][word]
            if "part_mean" in sites:
                mean = sites["part_mean"][part] + (sites["reference"][image] if reference else 0)
                weight *= normal(mean, sites["part_cov"][part]).pdf(position)
            total += weight
        expected.append(np.log(total))

    @jax.jit(**UNOPTIMISED)
    def density(sites):
        return log_density(model, (CORPUS, 3, PRIORS, reference), {}, sites)[0]

    with jax.enable_x64():
        np.testing.assert_allclose(density(sites), sum(expected), rtol=1e-10)


@pytest.mark.slow
def test_prior_predictive_has_the_priors_moments():
    predictive = Predictive(shared_parts, num_samples=3000)
    blank = CORPUS.without_observations()
    made = jax.jit(lambda key: predictive(key, blank, 3, PRIORS), **UNOPTIMISED)(jax.random.key(0))
    assert (made["word"].shape, made["position"].shape) == ((3000, 7), (3000, 7, 2))
    assert stats.chisquare(np.bincount(made["word"][:, 0])).pvalue > 1e-3
    cov = PRIORS.part_cov_scale / (9.5 - 3) * (1 + 1 / 0.6)
    cov += PRIORS.reference_cov_scale / (10.5 - 3) * (1 + 1 / 0.9)
    gaps = np.asarray(made["position"][:, 0]) - PRIORS.origin
    assert stats.ttest_1samp(gaps, 0).pvalue.min() > 1e-3
    assert stats.ttest_1samp(gaps[:, :, None] * gaps[:, None] - cov, 0).pvalue.min() > 1e-3


def test_posterior_predictive_ties_words_to_positions_as_the_parts_do():
    corpus, truth = simulate(num_parts=3, images_per_category=20, part_sd=0.1)
    draws = {name: value[None] for name, value in truth.items() if name != "assignments"}
    predictive = Predictive(shared_parts, draws)
    blank = corpus.without_observations()
    made = jax.jit(lambda key: predictive(key, blank, 3), **UNOPTIMISED)(jax.random.key(0))
    offsets = np.asarray(made["position"][0]) - truth["reference"][corpus.image_index]
    squares = ((offsets[:, None] - truth["part_mean"]) ** 2).sum(axis=-1)
    assert stats.kstest(squares.min(axis=1) / 0.1**2, stats.chi2(2).cdf).pvalue > 1e-3
    counts = np.zeros((3, 12))
    np.add.at(counts, (squares.argmin(axis=1), np.asarray(made["word"][0])), 1)
    expected = truth["part_weights"].sum(axis=0)[:, None] * truth["word_probs"] * 800
    assert np.abs((counts - expected) / np.sqrt(expected + 1)).max() < 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Corpus.from_arrays([[0]], [[(0, 0)]]), 2), "Corpus with labels"),
        ((CORPUS, 0), "whole and positive"),
        ((CORPUS, 2, PRIORS), "alpha has 3 entries"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        shared_parts(*arguments)
