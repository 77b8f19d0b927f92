"""Refining a run: the best chain, the rounds, the independent chains, and coverage."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from sharedparts import SharedParts, load, plots
from sharedparts.estimator import results_of
from sharedparts.fitting import sampling
from sharedparts.inference import diagnose, parts_in_use
from sharedparts.model import Corpus, Priors, observe
from sharedparts.plots.canvas import offscreen

PRIORS = Priors(beta=1.0, part_cov_scale=0.3, origin=(0, 0))
CORNERS = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])


def square(height):
    """Four clusters that mirror each other. Two parts can pair them by rows or by columns."""
    noise = np.random.default_rng(0).normal(0, 0.1, (6, 1, 10, 2))
    positions = ((noise + np.array([1, height])) * CORNERS[:, None]).reshape(6, 40, 2)
    return Corpus.from_arrays(np.zeros((6, 40), int), positions, [0] * 6, 2)


def in_modes(corpus, axes):
    """A run whose chains are held in modes: each splits the features along one axis."""
    run = SharedParts(2, priors=PRIORS, reference=False, num_chains=len(axes), progress=False)
    run.inference = "blocked"
    task = sampling.task_for(run, corpus)
    starts = [
        sampling.start(task, given={"assignments": (corpus.positions[:, axis] > 0).astype(int)})
        for axis in (0, 1)
    ]
    starts[0]._states = [starts[axis]._states[chain] for chain, axis in enumerate(axes)]
    run._fitted = sampling.finish(task, starts[0], False, "")
    return run


@pytest.fixture(scope="module")
def unequal():
    """Splitting along the longer side, y, fits better. Only chain 1 does so."""
    return in_modes(square(1.5), [0, 1, 0])


@pytest.fixture(scope="module")
def refined(unequal):
    return unequal.refine()


def test_the_best_chain_is_named_with_its_lead_and_is_shown(unequal):
    corpus, diagnosis = unequal.corpus_, unequal.diagnosis_
    posterior = unequal.posterior_["posterior"].to_dataset().isel(draw=slice(50, None))

    def fit(draw):
        parts = zip(draw["part_mean"].values, draw["part_cov"].values, strict=True)
        logs = np.column_stack(
            [stats.multivariate_normal(*x).logpdf(corpus.positions) for x in parts]
        )
        weights = draw["part_weights"].values[0] * draw["word_probs"].values[:, 0]
        return special.logsumexp(logs, axis=1, b=weights).sum()

    fits = np.mean([[fit(posterior.isel(chain=c, draw=d)) for d in range(50)] for c in range(3)], 1)
    assert (diagnosis.verdict, diagnosis.best_chain) == ("not converged", 1)
    np.testing.assert_allclose(diagnosis.nats_behind, fits.max() - fits, atol=0.05)
    lines = diagnosis.message.splitlines()
    assert "different parts" in lines[0]
    assert "refine()" in lines[1]
    assert "Chain 1 fits best" in diagnosis.message
    assert max(map(len, lines)) <= 88

    by_default, by_first = unequal.explain(corpus), unequal.explain(corpus, chain=0)
    assert (by_default.attrs["chain"], by_first.attrs["chain"]) == (1, 0)
    assert abs(np.corrcoef(by_default["part"], by_default["y"])[0, 1]) > 0.9
    assert abs(np.corrcoef(by_first["part"], by_first["x"])[0, 1]) > 0.9
    with offscreen():
        assert "chain 1, the best" in plots.category_parts(unequal)[0].get_xlabel()
        assert "(chain 0)" in plots.category_parts(unequal, chain=0)[0].get_xlabel()
    with pytest.warns(UserWarning, match="All 2 parts"), pytest.warns(match="only chain 1"):
        assert parts_in_use(unequal).name == "probability within one mode"


def test_refining_samples_the_best_mode_and_remembers_the_others(unequal, refined):
    diagnosis, means = refined.diagnosis_, refined.posterior_["posterior"]["part_mean"]
    assert diagnosis.verdict == "converged within one mode"
    assert "found other modes" in diagnosis.message
    assert "0 of the 2 parts recurred" in diagnosis.message
    assert unequal.diagnosis_.verdict == "not converged"
    # The parts keep the numbers that they had in the best chain, and the chains have separated.
    np.testing.assert_allclose(
        means.mean("draw"), [unequal.estimates_["part_mean"][1]] * 3, atol=0.05
    )
    assert abs(np.corrcoef(means.values[:, :, 0, 0])[0, 1]) < 0.2
    with offscreen():
        assert plots.part_stability(refined).get_title().startswith("0 of 2 parts recur")


@pytest.mark.slow
def test_a_refined_run_is_saved_and_extended(refined, tmp_path):
    refined.save(tmp_path / "run.nc")
    longer = load(tmp_path / "run.nc").set_params(progress=False)
    assert longer.diagnosis_.message == refined.diagnosis_.message
    longer.extend(100)
    assert longer.num_samples == refined.num_samples + 100
    assert diagnose(longer.to_arviz()).verdict == "converged within one mode"
    assert longer.posterior_["independent_chains"].equals(refined.posterior_["independent_chains"])


@pytest.mark.slow
def test_chains_that_part_are_restarted_and_a_spent_budget_is_admitted(unequal, monkeypatch):
    rounds, finish = [], sampling.finish

    def parting(task, chains, *args):
        rounds.append((chains.history.iteration, task.recipe["num_warmup"]))
        results = finish(task, chains, *args)
        apart = results_of(unequal).posterior.copy()
        return dataclasses.replace(results, posterior=apart) if len(rounds) == 1 else results

    monkeypatch.setattr(sampling, "finish", parting)
    assert unequal.refine().diagnosis_.verdict == "converged within one mode"
    assert rounds == [(0, 500), (0, 1000)]
    rounds.clear()
    message = unequal.refine(time_budget=0).diagnosis_.message
    assert "They began together" in " ".join(message.split())
    assert len(rounds) == 1


@pytest.mark.slow
@pytest.mark.parametrize("axes", [[0] * 9 + [1], [0, 1] * 5], ids=["one of ten", "five of ten"])
def test_two_equally_good_modes_are_never_called_converged(axes):
    run = in_modes(square(1.0), axes)
    assert run.diagnosis_.verdict == "not converged"
    assert "found other modes" in (diagnosis := run.refine().diagnosis_).message
    assert diagnosis.verdict == "converged within one mode"


@pytest.mark.slow
def test_an_approximate_run_is_refined_by_the_exact_sampler(fitted):
    refined = fitted.refine()
    assert (fitted.inference_, refined.inference_) == ("gibbs-em", "blocked")
    assert "found no other mode" in refined.diagnosis_.message
    assert not refined.diagnosis_.approximate


def known_spread(corpus, num_parts):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(num_parts, 20.0)))
    with numpyro.plate("part", num_parts):
        words = numpyro.sample("words", dist.Dirichlet(jnp.full(corpus.num_words, 5.0)))
        centres = jnp.stack([jnp.arange(num_parts) * 2.5, jnp.zeros(num_parts)], axis=1)
        mean = numpyro.sample("mean", dist.Normal(centres, 0.3).to_event(1))
    observe(corpus, weights, dist.Categorical(words), dist.Normal(mean, 1).to_event(1))


@pytest.mark.slow
@pytest.mark.rotating
def test_refined_intervals_have_their_stated_coverage():
    """Overlapping parts that are drawn from the prior, so that 80% intervals cover 80%."""
    rng, covered = np.random.default_rng(0), []
    for seed in range(12):
        truth = {"weights": rng.dirichlet([20] * 6), "words": rng.dirichlet([5] * 4, 6)}
        truth["mean"] = rng.normal(np.outer(np.arange(6), [2.5, 0]), 0.3)
        parts = rng.choice(6, (4, 100), p=truth["weights"])
        words = np.sum(truth["words"].cumsum(1)[parts] < rng.random((4, 100, 1)), axis=-1)
        corpus = Corpus.from_arrays(words, rng.normal(truth["mean"][parts]), [0] * 4, 4)
        run = SharedParts(6, model=known_spread, random_state=seed, progress=False).fit(corpus)
        run = run.refine()
        assert run.diagnosis_.verdict == "converged within one mode"
        for name, value in truth.items():
            low, high = np.quantile(run.posterior_["posterior"][name], [0.1, 0.9], axis=(0, 1))
            covered += [*((low < value) & (value < high)).ravel()]
    # Of about 420 free numbers, the share has a standard deviation of 0.02.
    assert np.mean(covered) == pytest.approx(0.8, abs=0.06)


@pytest.mark.slow
@pytest.mark.rotating
def test_a_model_that_gibbs_refuses_is_refined_by_nuts():
    def tempered(corpus):
        with numpyro.plate("part", 2):
            mean = numpyro.sample(
                "mean", dist.Normal(jnp.array([[0, -1], [0, 1]]), 0.2).to_event(1)
            )
        with numpyro.handlers.scale(scale=0.1):
            words = dist.Categorical(jnp.ones(2) / 2)
            observe(corpus, jnp.ones(2), words, dist.Normal(mean, 0.5).to_event(1))

    run = SharedParts(model=tempered, inference="svi", progress=False).fit(square(1.5)).refine()
    assert (run.inference_, run.diagnosis_.verdict) == ("nuts", "converged within one mode")
    # Each mean has a prior precision of 25, and 120 points that count a tenth, at 4 each.
    heights = run.posterior_["posterior"]["mean"].values[..., 1]
    np.testing.assert_allclose(heights.mean(axis=(0, 1)), np.array([-97, 97]) / 73, atol=0.03)
    np.testing.assert_allclose(heights.std(axis=(0, 1)), 73**-0.5, rtol=0.15)
