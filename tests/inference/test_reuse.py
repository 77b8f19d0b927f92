"""Models share compiled code when only their numbers differ, and each still gets its own answer."""

import os
import subprocess
import sys
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import MCMC
from scipy import integrate, stats

from sharedparts import SharedParts
from sharedparts.inference import BlockedGibbs, describe_moves
from sharedparts.model import observe, per_category, simulate

pytestmark = pytest.mark.slow

CORPUS = simulate(num_parts=2, num_categories=2, images_per_category=4, features_per_image=10)[0]
READINGS = np.array([1.0, 2.0, 4.5])
CENTRE = 0.0


def topics(corpus):
    with plate("category", corpus.num_categories):
        weights = sample("weights", dist.Dirichlet(jnp.ones(2)))
    with plate("part", 2):
        words = sample("words", dist.Dirichlet(jnp.ones(corpus.num_words)))
    return per_category(weights), dist.Categorical(words)


def with_level(width):
    """A model with a normal site whose prior has one number in a global and one in a closure."""

    def model(corpus, noise=1.0):
        level = sample("level", dist.Normal(CENTRE, width))
        sample("readings", dist.Normal(level, noise), obs=READINGS)
        observe(corpus, *topics(corpus))

    return model


def check_level(draws, width, noise=1.0):
    """The draws are independent, so they can be tested against the textbook's posterior."""
    precision = 1 / width**2 + len(READINGS) / noise**2
    mean = (CENTRE / width**2 + READINGS.sum() / noise**2) / precision
    assert stats.kstest(np.ravel(draws), stats.norm(mean, precision**-0.5).cdf).pvalue > 1e-3


def fit(model, **options):
    settings = {"num_warmup": 50, "num_samples": 500, "progress": False, "random_state": 0}
    return SharedParts(model=model, **settings | options).fit(CORPUS)


@contextmanager
def compilations():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.every_jax
def test_a_changed_number_compiles_nothing_and_changes_the_posterior(monkeypatch):
    with compilations() as first:
        check_level(fit(model := with_level(1.0)).posterior_["posterior"]["level"], 1.0)
    assert first
    with compilations() as later:
        check_level(fit(with_level(0.3)).posterior_["posterior"]["level"], 0.3)
        monkeypatch.setitem(globals(), "CENTRE", -6.0)
        check_level(fit(model).posterior_["posterior"]["level"], 1.0)
        monkeypatch.setitem(globals(), "READINGS", READINGS + 5)
        check_level(fit(model).posterior_["posterior"]["level"], 1.0)
        run = fit(model, model_kwargs={"noise": 3.0})
        check_level(run.posterior_["posterior"]["level"], 1.0, noise=3.0)
    assert later == []


def test_one_mcmc_follows_a_global(monkeypatch):
    mcmc = MCMC(BlockedGibbs(with_level(1.0)), num_warmup=0, num_samples=500, progress_bar=False)
    for centre in (0.0, -6.0):
        monkeypatch.setitem(globals(), "CENTRE", centre)
        mcmc.run(jax.random.key(0), CORPUS)
        check_level(mcmc.get_samples()["level"], 1.0)


@pytest.mark.parametrize("floor", [0.0, 0.4])
def test_a_number_decides_whether_a_site_is_conjugate(floor):
    def model(corpus):
        share = sample("share", dist.Beta(2, 2))
        sample("seen", dist.Bernoulli(floor + (1 - floor) * share), obs=np.arange(10) < 5)
        observe(corpus, *topics(corpus))

    run = fit(model, num_samples=2000)
    move = describe_moves(run.posterior_).set_index("sites")["move"]["share"]
    assert move == ("slice sampling" if floor else "beta draw")
    grid = np.linspace(0, 1, 2001)
    density = stats.beta(2, 2).pdf(grid) * stats.binom(10, floor + (1 - floor) * grid).pmf(5)
    totals = integrate.cumulative_trapezoid(density, initial=0)
    draws = run.posterior_["posterior"]["share"].values[:, ::5].ravel()
    assert stats.kstest(draws, lambda x: np.interp(x, grid, totals / totals[-1])).pvalue > 1e-3


@pytest.mark.rotating
def test_a_multiple_of_r_is_not_taken_for_the_papers_model():
    """Both models have the same graph, and only the first suits the paper's sampler and scorer."""

    def stretched(factor):
        def model(corpus):
            weights, words = topics(corpus)
            sites = {}
            for name, size in {"part": 2, "category": corpus.num_categories}.items():
                with plate(name, size):
                    cov = sample(f"{name}_cov", dist.InverseWishart(6, jnp.eye(2)))
                    prior = dist.MultivariateNormal(jnp.zeros(2), 10 * cov)
                    sites[name] = sample(f"{name}_mean", prior), cov
            with plate("image", corpus.num_images):
                prior = dist.MultivariateNormal(
                    *(x[corpus.category_index] for x in sites["category"])
                )
                r = sample("r", prior)
            place = dist.MultivariateNormal(
                factor * r[:, None] + sites["part"][0], sites["part"][1]
            )
            observe(corpus, weights, words, place)

        return model

    runs = [fit(stretched(factor), num_samples=100) for factor in (1.0, 2.0)]
    assert [run.inference_ for run in runs] == ["gibbs-em", "blocked"]
    for factor, run in zip((1.0, 2.0), runs, strict=True):
        image, sites = CORPUS[0], run.estimates_
        axis = np.linspace(-4, 4, 401)
        grid = np.stack(np.meshgrid(axis, axis), axis=-1)
        scores = []
        for state in range(len(sites["weights"])):
            s = {name: np.asarray(x[state], float) for name, x in sites.items()}
            log_joint = stats.multivariate_normal(
                s["category_mean"][0], s["category_cov"][0]
            ).logpdf(grid)
            for word, position in zip(image.words, image.positions, strict=True):
                parts = [
                    s["weights"][0, j]
                    * s["words"][j, word]
                    * stats.multivariate_normal(s["part_mean"][j], s["part_cov"][j]).pdf(
                        position - factor * grid
                    )
                    for j in range(2)
                ]
                log_joint += np.log(sum(parts) + 1e-300)
            scores.append(np.exp(log_joint).sum() * (axis[1] - axis[0]) ** 2)
        assert run.log_likelihood(image)[0, 0] == pytest.approx(np.log(np.mean(scores)), abs=0.1)


SCRIPT = """
import os, sys, jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist
from sharedparts import SharedParts
from sharedparts.model import author_topic, simulate

os.environ["JAX_COMPILATION_CACHE_DIR"] = sys.argv[1]  # After the imports, as in a notebook.
events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def model(corpus, num_parts):
    level = numpyro.sample("level", dist.Normal(float(sys.argv[2]), 0.01))
    numpyro.factor("with LAPACK", -jnp.linalg.eigvalsh(level * jnp.eye(2)).sum())
    numpyro.deterministic("seen", getattr(jnp, sys.argv[3])(level))
    author_topic(corpus, num_parts)

run = SharedParts(2, model=model, num_warmup=50, num_samples=20, progress=False).fit(simulate()[0])
changed = {name for name, value in jax.config.values.items() if value != settings[name]}
assert changed <= {"jax_compilation_cache_dir"}, changed
print(float(run.posterior_["posterior"]["seen"].mean()))
print(events.count("/jax/compilation_cache/cache_misses"))
"""


@pytest.mark.rotating
@pytest.mark.every_jax
def test_jaxs_variable_turns_on_a_disk_cache_that_is_never_stale(tmp_path):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    for centre, function, compiles in [(1, "sin", True), (2, "sin", False), (2, "cos", True)]:
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(centre), function]
        seen, misses = map(float, subprocess.check_output(command, env=environment).split())
        assert seen == pytest.approx(getattr(np, function)(centre), abs=0.01)
        assert bool(misses) == compiles


HINDERED = """
import contextlib, sys, jax, numpyro
private, sys.modules["jax._src.config"] = sys.modules["jax._src.config"], None
from sharedparts.model import simulate
from sharedparts.model.numerics import compilation
sys.modules["jax._src.config"] = private  # JAX itself still needs it.
from sharedparts import SharedParts

assert compilation._caching_threshold is contextlib.nullcontext
compilation._UNOPTIMISED["xla_no_such_option"] = True
run = SharedParts(2, model="author_topic", num_warmup=2, num_samples=3, progress=False)
print(run.fit(simulate()[0]).posterior_["posterior"].sizes["draw"])
"""


@pytest.mark.rotating
@pytest.mark.every_jax
def test_a_fit_survives_an_unknown_option_a_missing_private_module_and_an_unusable_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "file" / "cache")}
    assert int(subprocess.check_output([sys.executable, "-c", HINDERED], env=environment)) == 3
