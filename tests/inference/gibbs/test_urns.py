"""`varying_weights` and its moves, against the joint distribution drawn here with NumPy."""

import dataclasses

import gallery
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from sharedparts.inference import BlockedGibbs
from sharedparts.inference.gibbs.moves import urns
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, Priors, lda, log_likelihood, shared_parts, varying_weights
from sharedparts.model.call import ModelCall
from sharedparts.model.numerics.families import log_rising

PRIORS = Priors(
    alpha=1.5, beta=0.7, part_cov_dof=8, part_cov_scale=4.0, part_mean_strength=1.0, origin=0
)
GROUPS = np.repeat(np.arange(5), [6, 1, 4, 7, 3])
AGES = np.array([31.0, 55, 40, 22, 47])


def table(**columns):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"image": GROUPS, "label": GROUPS % 2, "word": np.arange(21) % 3})
    frame[["x", "y", "delay"]] = rng.lognormal(size=(21, 3))
    frame = frame.assign(age=AGES[GROUPS]).drop(columns=[*{"age", "delay"} - {*columns.values()}])
    return Corpus.from_frame(frame, **columns)


def dirichlet(rng, concentration):
    logs = (
        np.log(rng.gamma(concentration + 1))
        - rng.exponential(size=concentration.shape) / concentration
    )
    return np.maximum(special.softmax(logs, axis=-1), 1e-30)


def expected_weights(draw, corpus):
    logs = np.log(draw["part_weights"][:, corpus.category_index])
    if "raw_effect" in draw:
        logs = logs + stats.zscore(AGES)[:, None] * draw["raw_effect"].mT
    return special.softmax(logs, axis=-1)


def from_prior(rng, corpus, count):
    draw = {"part_weights": dirichlet(rng, np.full((count, 2, 3), 1.5))}
    draw["concentration"] = rng.lognormal(2.5, 2, (count, 2))
    draw["word_probs"] = dirichlet(rng, np.full((count, 3, 3), 0.7))
    draw["part_cov"] = cov = stats.invwishart(8, 4 * np.eye(2)).rvs((count, 3), rng)
    draw["part_mean"] = (np.linalg.cholesky(cov) @ rng.normal(size=(count, 3, 2, 1)))[..., 0]
    if corpus.covariates:
        logs = np.log(corpus.mark_values["delay"])
        draw["raw_effect"] = rng.normal(size=(count, 3, 1))
        draw["mark_delay_mean"] = rng.normal(logs.mean(), 3 * logs.std(), (count, 3))
        draw["mark_delay_precision"] = rng.gamma(1, 20 / logs.var(), (count, 3))
    totals = draw["concentration"][:, corpus.category_index, None]
    return draw | {"group_weights": dirichlet(rng, totals * expected_weights(draw, corpus))}


def data_given(rng, draw):
    def choose(probs):
        return np.int32((probs.cumsum(-1)[..., :-1] < rng.random((*probs.shape[:-1], 1))).sum(-1))

    z = choose(draw["group_weights"][:, GROUPS])
    own = np.arange(len(z))[:, None], z
    noise = np.linalg.cholesky(draw["part_cov"][own]) @ rng.normal(size=(*z.shape, 2, 1))
    data = {"words": choose(draw["word_probs"][own]), "mark_values": {}}
    if "mark_delay_mean" in draw:
        sd = draw["mark_delay_precision"][own] ** -0.5
        delays = np.exp(np.clip(rng.normal(draw["mark_delay_mean"][own], sd), -80, 80))
        data["mark_values"]["delay"] = np.where(rng.random(z.shape) < 0.3, np.nan, delays)
    return z, data | {"positions": draw["part_mean"][own] + noise[..., 0]}


def quantities(draw, z, data, corpus):
    own, found = (np.arange(len(z))[:, None], z), {}
    for site, values in draw.items():
        values = np.log(values) if site == "concentration" else np.arcsinh(values)
        values = values.reshape(len(z), -1)
        found |= {f"{site} last": values[:, -1], f"{site} squares": (values**2).mean(axis=1)}
    expected, gaps = expected_weights(draw, corpus), data["positions"] - draw["part_mean"][own]
    spread = np.abs(draw["group_weights"] - expected).sum(axis=-1)
    return found | {
        "position fit": np.log1p((gaps**2).sum(axis=-1)).mean(axis=1),
        "fit of the category": expected[own[0], GROUPS, z].mean(axis=1),
        "fit of the group": draw["group_weights"][own[0], GROUPS, z].mean(axis=1),
        "neighbours alike": np.mean((z[:, 1:] == z[:, :-1]) * (np.diff(GROUPS) == 0), axis=1),
        "spread by concentration": spread[:, 0] * np.log(draw["concentration"][:, 0]),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({}, id="plain"),
        pytest.param(
            {"marks": "delay", "covariates": "age"}, id="both", marks=pytest.mark.rotating
        ),
    ],
)
def test_sweeps_keep_the_joint_distribution_unless_the_data_come_from_another(columns):
    corpus, kernel, rng = table(**columns), BlockedGibbs(varying_weights), np.random.default_rng(0)
    args = corpus, 3, PRIORS
    first = kernel.init(jax.random.PRNGKey(0), 0, {"assignments": GROUPS % 3}, args, {})
    problem = read_problem(ModelCall(varying_weights, args, {}), first.structure)

    @jax.jit(compiler_options={"xla_backend_optimization_level": 0})
    def sweep(*replicates):
        def one(replicate):
            key, draw, z, data = replicate
            state = first._replace(draw=draw, assignments=z, rng_key=key)
            state = kernel.step(problem.on(dataclasses.replace(problem.corpus, **data)), state)
            return state.draw, state.assignments, state.acceptance

        return jax.lax.map(one, replicates)

    def scores(distort):
        draw = start = from_prior(rng, corpus, 4000)
        for _ in range(8):
            z, data = data_given(rng, distort(draw))
            keys = rng.integers(2**32, size=(len(z), 2), dtype=np.uint32)
            draw, z, acceptance = jax.device_get(sweep(keys, draw, z, data))
            draw = {name: x.astype(float) for name, x in draw.items()}
        assert min(x.mean() for x in acceptance.values()) > 0.2
        assert all(np.mean(draw[name] != start[name].astype(np.float32)) > 0.9 for name in draw)
        prior = from_prior(rng, corpus, 40_000)
        swept = quantities(draw, z, data, corpus)
        direct = quantities(prior, *data_given(rng, prior), corpus)
        return np.abs([stats.ttest_ind(swept[x], direct[x], equal_var=False)[0] for x in swept])

    def shrunk(draw):
        weights = 0.8 * draw["group_weights"] + 0.2 * expected_weights(draw, corpus)
        return draw | {"group_weights": weights}

    # With at most 23 scores, a false alarm has probability 0.0015.
    assert scores(lambda draw: draw).max() < 4 < scores(shrunk).max()


@pytest.mark.slow
def test_scores_equal_an_average_over_the_prior_of_the_weights():
    corpus, rng = table(marks="delay", covariates="age"), np.random.default_rng(1)
    draw = {name: x[:1] for name, x in from_prior(rng, corpus, 2).items()}
    draw["concentration"] = np.array([[2.0, 9.0]])
    draw["mark_delay_precision"] = np.array([[0.5, 1.0, 2.0]])
    found = log_likelihood(corpus, draw, model=varying_weights, train=corpus, priors=PRIORS)
    s = {name: x[0] for name, x in draw.items()}
    densities = np.column_stack(
        [
            s["word_probs"][j, corpus.words]
            * stats.multivariate_normal(s["part_mean"][j], s["part_cov"][j]).pdf(corpus.positions)
            * stats.lognorm(
                s["mark_delay_precision"][j] ** -0.5, 0, np.exp(s["mark_delay_mean"][j])
            ).pdf(corpus.mark_values["delay"])
            for j in range(3)
        ]
    )
    for group, category in enumerate(corpus.category_index):
        total = s["concentration"][category] * expected_weights(draw, corpus)[0, group]
        weights = dirichlet(rng, np.tile(total, (400_000, 1)))
        reference = np.log(np.prod(weights @ densities[group == GROUPS].T, axis=1).mean())
        assert found[group, category] == pytest.approx(reference, abs=0.1)


@pytest.mark.parametrize(
    ("model", "urn", "by_tables"),
    [
        (varying_weights, "group_weights", ["part_weights"]),
        (gallery.image_weights, "image_weights", ["part_weights"]),
        (lda, "part_weights", []),
        (shared_parts, None, []),
    ],
)
def test_the_faster_updates_are_found_from_the_structure(model, urn, by_tables):
    structure = read_structure(ModelCall(model, (table(), 3), {}))
    assert structure.urn == urn
    assert [step.sites[0] for step in structure.steps if step.kind == "tables"] == by_tables
    assert not any(step.overrelaxed for step in structure.steps if step.is_urn)


def test_lanes_cover_each_image_once_and_skip_the_padding():
    images = np.r_[9, 9, np.repeat([0, 1, 3, 4, 8], [5, 1, 30, 2, 2]), 9]
    starts, ends = map(np.asarray, urns._lanes(images, 9, 4))
    assert np.concatenate([*map(np.arange, starts, ends)]).tolist() == list(range(2, 42))
    assert (images[starts] != images[starts - 1]).all()


def test_log_rising_equals_scipys_up_to_a_term_in_the_steps():
    start, steps = np.geomspace(1e-8, 1e4, 40)[:, None], np.array([0, 1, 2, 7, 300, 20_000])
    found = np.asarray(log_rising(np.float32(start), np.float32(steps)), float)
    exact = special.gammaln(start + steps) - special.gammaln(start)
    np.testing.assert_allclose(found - found[20], exact - exact[20], rtol=1e-5, atol=2e-5)
