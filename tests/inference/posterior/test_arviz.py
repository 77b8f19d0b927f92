"""ArviZ's own functions work on our output, and give few enough panels to read."""

import arviz_plots as azp
import arviz_stats as azs
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpyro.infer import MCMC
from scipy import stats

from sharedparts.inference import BlockedGibbs, algorithms, diagnose, to_arviz
from sharedparts.model import Priors, shared_parts, simulate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Estimated shape parameter"),
    # What ArviZ itself asks of xarray and pandas.
    pytest.mark.filterwarnings("ignore:Dataset.to_array", "ignore:The inplace keyword"),
]

CORPUS, _ = simulate(images_per_category=12, features_per_image=8)
GROUPS = dict.fromkeys(["log_likelihood", "posterior_predictive", "log_prior"], True)


def sampled(priors=None, **options):
    kernel = BlockedGibbs(shared_parts)
    mcmc = MCMC(
        kernel,
        num_warmup=100,
        num_samples=200,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), CORPUS, 4, priors, **options)
    return mcmc


@pytest.fixture(scope="module")
def tree():
    return to_arviz(sampled(), prior_predictive=True, **GROUPS)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.mark.every_jax
def test_summaries(tree):
    assert azs.summary(tree, group="overview").index.tolist() == [
        "log_joint",
        "feature_log_likelihood",
        "word_entropy",
        "spread_of_parts",
    ]
    assert "part_mean[0, x]" in azs.summary(tree, var_names=["part_mean"]).index


@pytest.mark.parametrize(
    ("plot", "options", "panels"),
    [
        (azp.plot_trace, {"group": "overview"}, 4),
        (azp.plot_rank, {"group": "overview"}, 4),
        (azp.plot_pair, {"group": "overview"}, 10),
        (azp.plot_forest, {"var_names": ["part_mean"]}, 2),
        (azp.plot_ppc_dist, {"var_names": ["position"]}, 2),
        (azp.plot_ppc_rootogram, {"var_names": ["word"]}, 1),
        (azp.plot_loo_pit, {}, 2),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_plots(tree, plot, options, panels):
    plot(tree, backend="matplotlib", **options)
    assert 0 < len([ax for ax in plt.gcf().axes if ax.has_data()]) <= panels


def test_loo_pit_is_uniform_under_the_true_model(tree):
    values = azs.loo_pit(tree)
    assert values["position"].dims == ("feature", "axis")
    for name in ("word", "position"):
        assert stats.kstest(values[name].values.ravel(), "uniform").pvalue > 1e-3


@pytest.mark.rotating
def test_loo_and_prior_sensitivity_notice_a_prior_that_is_too_strong(tree):
    wide = to_arviz(sampled(Priors(part_cov_dof=100, part_cov_scale=12.0)), **GROUPS)
    assert azs.loo(tree).n_data_points == len(CORPUS)
    assert azs.compare({"wide": wide, "usual": tree}).index[0] == "usual"
    pulls = [
        azs.psense_summary(each, var_names="part_cov", prior_var_names="part_cov")["prior"].max()
        for each in (tree, wide)
    ]
    assert pulls[1] > max(pulls[0], 0.05)


@pytest.mark.parametrize("site", ["reference", "word_probs"])
@pytest.mark.rotating
def test_a_site_can_be_dropped(tree, site):
    mcmc = sampled(extra_fields=(f"~draw.{site}",))
    dropped = to_arviz(mcmc)
    assert {*tree["posterior"]} - {*dropped["posterior"]} == {site}
    assert "feature_log_likelihood" not in dropped["sample_stats"]
    np.testing.assert_array_equal(dropped["posterior"]["part_cov"], tree["posterior"]["part_cov"])
    assert f"did not keep {site}" in diagnose(dropped).message
    with pytest.raises(ValueError, match=f"did not keep '{site}'"):
        to_arviz(mcmc, log_likelihood=True)


def test_options_that_cannot_be_honoured_are_named():
    mcmc = MCMC(BlockedGibbs(shared_parts), num_warmup=1, num_samples=1, jit_model_args=True)
    with pytest.raises(ValueError, match="jit_model_args"):
        mcmc.run(jax.random.key(0), CORPUS, 4)
    with pytest.raises(ValueError, match="init_params"):
        algorithms()["svi"](shared_parts).init(jax.random.key(0), 1, {"x": 0}, (CORPUS, 4), {})
    with pytest.raises(ValueError, match="a value for every latent site"):
        algorithms()["nuts"](shared_parts).init(jax.random.key(0), 1, {"x": 0}, (CORPUS, 4), {})
