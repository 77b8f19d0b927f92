"""NUTS, SVI and the exact samplers on one posterior, and ArviZ on their output."""

import dataclasses

import arviz_plots
import arviz_stats
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS, init_to_value
from scipy import stats

from sharedparts.inference import (
    BlockedGibbs,
    CollapsedGibbs,
    TunedNUTS,
    algorithms,
    diagnose,
    sample_assignments,
    starting_point,
    to_arviz,
)
from sharedparts.inference.gradient import coordinates
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import author_topic, lda, shared_parts, simulate, unshared_parts
from sharedparts.model.call import ModelCall

pytestmark = [pytest.mark.slow, pytest.mark.rotating]
CORPUS, TRUTH = simulate(
    num_categories=2, num_parts=3, num_words=6, images_per_category=4, features_per_image=30
)


@pytest.fixture(scope="module")
def learning(priors):
    return dataclasses.replace(priors, alpha=dist.Gamma(4.0, 2.0), beta=dist.Gamma(8.0, 8.0))


def sample(kernel, *args, num_chains=4, num_warmup=300, num_samples=1000):
    options = {"num_chains": num_chains, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, **options)
    mcmc.run(jax.random.key(0), CORPUS, *args)
    return mcmc


@pytest.fixture(scope="module")
def runs(learning):
    kernels = {"nuts": TunedNUTS, "collapsed": CollapsedGibbs, "blocked": BlockedGibbs}
    return {name: sample(kernel(shared_parts), 3, learning) for name, kernel in kernels.items()}


@pytest.fixture(scope="module")
def trees(runs):
    return {name: to_arviz(mcmc) for name, mcmc in runs.items()}


def columns(tree):
    """chain × draw × parameter, with the parts in the order of the planted ones."""
    posterior = tree["posterior"].to_dataset()
    means = posterior["part_mean"].mean(["chain", "draw"]).values
    order = np.linalg.norm(TRUTH["part_mean"][:, None] - means, axis=-1).argmin(axis=1)
    sites = [site.values for _, site in sorted(posterior.isel(part=order).items())]
    return np.concatenate([site.reshape(*site.shape[:2], -1) for site in sites], -1, dtype=float)


def z_scores(first, second):
    errors = [array_stats.mcse(draws, chain_axis=0, draw_axis=1) for draws in (first, second)]
    return (first.mean(axis=(0, 1)) - second.mean(axis=(0, 1))) / np.hypot(*errors)


@pytest.mark.parametrize("name", ["collapsed", "blocked"])
def test_exact_samplers_agree_with_nuts_on_means_and_spreads(name, trees):
    ours, theirs = columns(trees[name]), columns(trees["nuts"])
    # Over about 280 scores in all, a false alarm has probability 0.002.
    assert np.abs(z_scores(ours, theirs)).max() < 4.5
    spreads = [np.abs(draws - draws.mean(axis=(0, 1))) for draws in (ours, theirs)]
    assert np.abs(z_scores(*spreads)).max() < 4.5


def test_the_origin_has_the_same_spread_under_nuts_and_gibbs(runs):
    origins = [
        np.abs(runs[name].get_samples(True)["reference"].mean(axis=2), dtype=float)
        for name in ("nuts", "blocked")
    ]
    assert np.abs(z_scores(*origins)).max() < 4


@pytest.mark.parametrize("name", ["nuts", "collapsed", "blocked"])
def test_chains_agree_after_relabelling_and_not_before(name, runs, trees):
    def r_hat(tree):
        return max(float(site.max()) for site in arviz_stats.rhat(tree).data_vars.values())

    assert r_hat(trees[name]) < 1.01
    assert r_hat(to_arviz(runs[name], relabel=False)) > 1.5
    assert diagnose(trees[name]).verdict == "converged"


def test_svi_lands_on_the_posterior_and_both_give_assignments(
    runs, trees, learning, share_recovered
):
    svi = sample(algorithms()["svi"](shared_parts), 3, learning, num_warmup=100, num_samples=100)
    tree, exact = to_arviz(svi), columns(trees["blocked"])
    gaps = (columns(tree).mean(axis=(0, 1)) - exact.mean(axis=(0, 1))) / exact.std(axis=(0, 1))
    assert np.abs(gaps).max() < 1
    assert "approximate" in str(diagnose(tree))
    for mcmc in (svi, runs["nuts"]):
        draw = {name: values[-1] for name, values in mcmc.get_samples().items()}
        parts = sample_assignments(jax.random.key(1), draw, CORPUS)
        assert share_recovered(parts, TRUTH["assignments"]) > 0.99


@pytest.mark.parametrize("model", [unshared_parts, author_topic, lda])
def test_related_models_agree_under_plain_nuts_and_gibbs(model, priors):
    """One part has no modes or labels to disagree on. Topics are compared through θφ."""
    num_parts, found = (1 if model is unshared_parts else 2), []
    for kernel in (NUTS(model), BlockedGibbs(model)):
        mcmc = sample(kernel, num_parts, priors, False, num_chains=1, num_samples=800)
        draws = mcmc.get_samples(True)
        summary = draws.get("part_cov")
        if summary is None:
            summary = draws["part_weights"] @ draws["word_probs"]
        found.append(np.asarray(summary, float).reshape(1, 800, -1))
    assert np.abs(z_scores(*found)).max() < 4.5


@pytest.mark.parametrize("model", [shared_parts, unshared_parts])
def test_coordinates_are_invertible_with_a_unit_jacobian(model):
    call = ModelCall(model, (CORPUS, 3), {})
    shapes = {name: site.value for name, site in call.program.latent.items()}
    problem = read_problem(call, read_structure(call))
    names = ("part_mean", "reference_mean", "reference")
    flat, unravel = jax.flatten_util.ravel_pytree({n: np.zeros(shapes[n].shape) for n in names})

    @jax.jit(static_argnums=0)
    def matrix(to_sites):
        def moved(values):
            values = coordinates._moved(problem, unravel(values), to_sites=to_sites)
            return jax.flatten_util.ravel_pytree(values)[0]

        return jax.jacfwd(moved)(flat)

    np.testing.assert_allclose(matrix(True) @ matrix(False), np.eye(len(flat)), atol=1e-5)
    np.testing.assert_allclose(abs(np.linalg.det(matrix(True))), 1, rtol=1e-4)


def test_sparse_weights_keep_their_density_where_they_underflow():
    alpha = np.array([2.0, 0.001, 0.002, 0.004])

    def prior_only(corpus):
        numpyro.sample("weights", dist.Dirichlet(alpha))

    with jax.enable_x64():
        call = ModelCall(prior_only, (CORPUS,), {})
        problem = read_problem(call, read_structure(call))

        def log_density(x):
            return -coordinates.potential(problem, {"weights": np.array(x)})

        x, transform = np.array([0.3, -1.0, 2.0]), dist.transforms.StickBreakingTransform()
        expected = stats.dirichlet(alpha).logpdf(transform(x))
        assert log_density(x) == pytest.approx(
            expected + transform.log_abs_det_jacobian(x, transform(x))
        )
        # Far out, a weight's logarithm has an exponential tail whose rate is its concentration.
        assert log_density([0, -2e3, 0]) - log_density([0, -3e3, 0]) == pytest.approx(1)
        assert log_density([2e3, 0, 0]) - log_density([3e3, 0, 0]) == pytest.approx(7)
        corner = {"weights": np.array([1, 1e-300, 1e-30, 1e-300])}
        assert abs(coordinates.start(problem, jax.random.key(0), corner)[0]["weights"]).max() < 40


@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
@pytest.mark.filterwarnings("ignore:The inplace keyword", "ignore:Dataset.to_array")  # In ArviZ.
def test_arviz_works_on_gibbs_and_on_plain_nuts(learning):
    plt.switch_backend("agg")
    start = starting_point(shared_parts, jax.random.key(0), CORPUS, 3, learning)
    plain = NUTS(shared_parts, init_strategy=init_to_value(values=start), max_tree_depth=5)
    plain = sample(plain, 3, learning, num_chains=2, num_warmup=100, num_samples=100)
    blocked = sample(BlockedGibbs(shared_parts), 3, learning, num_chains=2, num_samples=100)
    trees = {
        "nuts": to_arviz(plain, log_likelihood=True),
        "blocked": to_arviz(blocked, log_likelihood=True, posterior_predictive=True),
    }
    assert "diverging" in trees["nuts"]["sample_stats"]
    assert trees["blocked"]["posterior_predictive"]["position"].shape == (2, 100, 240, 2)
    for tree in trees.values():
        assert "part_weights[category 1, 2]" in arviz_stats.summary(tree).index
        assert arviz_stats.ess(tree)["part_mean"].min() > 10
        for plot in (arviz_plots.plot_trace, arviz_plots.plot_rank):
            figure = plot(tree, var_names=["part_mean"], backend="matplotlib").viz["figure"].item()
            assert len(figure.axes) >= 6
            plt.close(figure)
    first, second = (arviz_stats.loo(tree) for tree in trees.values())
    assert first.n_data_points == len(CORPUS)
    assert abs(first.elpd - second.elpd) < first.se / 2
    assert set(arviz_stats.compare(trees).index) == set(trees)
