"""Relabelling and the verdicts, on draws made up so that the right answer is known."""

import re

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

from sharedparts.inference import diagnose, parts_in_use, sample_assignments
from sharedparts.inference.posterior.alignment import match_parts, with_origin_fixed
from sharedparts.inference.posterior.datatree import posterior_tree
from sharedparts.inference.posterior.diagnosis import Agreement, diagnosis_given
from sharedparts.inference.posterior.export import with_groups
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, author_topic, lda, shared_parts, simulate, unshared_parts
from sharedparts.model.call import ModelCall
from sharedparts.model.parameters import Parameters

CORPUS, TRUTH = simulate(images_per_category=2)
TRUTH.pop("assignments")
CALL = ModelCall(shared_parts, (CORPUS, 4), {})


def noisy_draws(num_draws=400):
    rng = np.random.default_rng(0)
    draws = {}
    for name, value in TRUTH.items():
        noise = rng.normal(0, 0.01, (2, num_draws, *value.shape))
        draws[name] = value + noise if name.endswith(("mean", "reference")) else value * (1 + noise)
    return draws


def shuffled(draws):
    """Other part numbers and another origin in every draw."""
    rng = np.random.default_rng(1)
    orders = rng.random((*draws["reference"].shape[:2], 4)).argsort(axis=-1)
    index = *np.indices(orders.shape)[:2], orders
    moved = draws | {name: draws[name][index] for name in ("word_probs", "part_mean", "part_cov")}
    moved["part_weights"] = draws["part_weights"].mT[index].mT
    shift = rng.normal(size=(*orders.shape[:2], 1, 2))
    moved["part_mean"] = moved["part_mean"] + shift
    return moved | {name: moved[name] - shift for name in ("reference", "reference_mean")}


def tree_of(draws, fields=None, **options):
    return posterior_tree(CALL, read_structure(CALL), shuffled(draws), fields or {}, **options)


def in_one_line(diagnosis):
    return " ".join(diagnosis.message.split())


def test_relabelling_and_fixing_the_origin_undo_both_symmetries():
    draws = noisy_draws()
    posterior = tree_of(draws)["posterior"]
    assert posterior["part_weights"].dims == ("chain", "draw", "category", "part")
    assert tuple(posterior["category"].values) == CORPUS.categories
    order = np.argsort(posterior["word_probs"].values[0, 0, :, 0])
    order = order[np.argsort(np.argsort(draws["word_probs"][0, 0, :, 0]))]
    centre = draws["reference"].mean(axis=2, keepdims=True)
    draws["part_mean"] += centre
    for name in ("reference", "reference_mean"):
        draws[name] -= centre
    for name, values in draws.items():
        np.testing.assert_allclose(posterior.isel(part=order)[name], values, atol=1e-12)


def test_unshared_parts_have_an_order_and_an_origin_in_each_category():
    banks = [shuffled(noisy_draws(10)), noisy_draws(10), noisy_draws(10)]
    draws = banks[1] | {
        name: np.stack([bank[name] for bank in banks], axis=2)
        for name in ("word_probs", "part_mean", "part_cov")
    }
    draws["reference"][:, :, :2] = banks[0]["reference"][:, :, :2]
    fixed = with_origin_fixed(
        draws, read_structure(ModelCall(unshared_parts, (CORPUS, 4), {})), CORPUS
    )
    orders, agreement = match_parts(Parameters(**fixed), unshared=True)
    means = np.take_along_axis(fixed["part_mean"], orders[..., None], axis=3)
    assert means.std(axis=(0, 1)).max() < 0.03
    assert agreement.min() > 0.99
    np.testing.assert_allclose(fixed["reference"].reshape(2, 10, 3, 2, 2).sum(3), 0, atol=1e-12)


def test_converged():
    tree = tree_of(noisy_draws())
    assert diagnose(tree).verdict == "converged"
    assert "approximate" not in str(diagnose(tree))
    tree.attrs |= {"algorithm": "CollapsedGibbsEM", "approximate": 1}
    assert "CollapsedGibbsEM is approximate" in str(diagnose(tree))


def test_converged_on_predictions_but_with_different_parts():
    """Two parts lie in one place with equal weights, and the chains divide their words apart."""
    draws = noisy_draws()
    draws["part_mean"][:, :, 1] = draws["part_mean"][:, :, 0]
    draws["part_cov"][:, :, 1] = draws["part_cov"][:, :, 0]
    draws["part_weights"][..., :2] = draws["part_weights"][..., :2].mean(axis=-1, keepdims=True)
    draws["word_probs"][1, :, :2] = draws["word_probs"][1, :, :2].mean(axis=1, keepdims=True)
    tree = tree_of(draws)
    diagnosis = diagnosis_given(tree, Agreement(0.95, 0.97, 100))
    assert (diagnosis.verdict, diagnosis.disputed_parts) == ("converged on predictions", 2)
    assert re.search("2 of 4 recur.*95% of new images.*change about 3%", in_one_line(diagnosis))
    assert diagnosis.prediction_agreement_interval == pytest.approx(
        stats.beta(95.5, 5.5).interval(0.95)
    )
    for too_little in Agreement(), Agreement(0.949, 0.99, 100), Agreement(1, 1, 10):
        assert diagnosis_given(tree, too_little).verdict == "not converged"
    assert "94% of new" in in_one_line(diagnosis_given(tree, Agreement(0.949, 0.99, 100)))
    assert tree["alignment"]["agreed"].sum() == 2


def test_not_converged_says_why():
    stuck, drifting, lost = noisy_draws(), noisy_draws(), noisy_draws()
    lost["reference_cov"][1, :, 2] *= 1.05
    stuck["part_cov"][1] *= 2
    drifting["part_cov"] *= np.linspace(3, 1, 400)[:, None, None, None]
    divergences = {"diverging": np.arange(800).reshape(2, 400) % 20 == 0}
    for tree, cause in [
        (tree_of(stuck), "modes .* apart"),
        (tree_of(drifting), "still moves"),
        (tree_of(noisy_draws(), divergences), "40 transitions diverged"),
        (tree_of(noisy_draws()).isel(draw=slice(10)), "10 draws are too few"),
        (tree_of(noisy_draws()).isel(chain=[0]), "one chain cannot"),
        (tree_of(noisy_draws(), {"loss": np.zeros((2, 400))}), "SVI"),
        (tree_of(noisy_draws(30)), "effective sample size|R-hat is [0-9]"),
        (tree_of(lost), "R-hat is .* for reference_cov"),
    ]:
        assert diagnose(tree).verdict == "not converged"
        assert re.search(cause, in_one_line(diagnose(tree)))


def test_lda_is_told_from_author_topic_with_as_many_images_as_categories():
    corpus = Corpus.from_arrays([[0, 0], [1]], [[(0, 0), (1, 1)], [(0, 1)]], ["b", "a"])
    draw = {"part_weights": np.array([[1, 1e-9], [1e-9, 1]]), "word_probs": np.eye(2) * 0.6 + 0.2}
    key = jax.random.key(0)
    assert sample_assignments(key, draw, corpus, model=lda).tolist() == [0, 0, 1]
    assert sample_assignments(key, draw, corpus, model=author_topic).tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="model="):
        sample_assignments(key, draw, corpus)
    of_each = jax.jit(jax.vmap(lambda x: sample_assignments(key, x, corpus, model=lda)))
    assert of_each({name: np.stack([x, x]) for name, x in draw.items()}).tolist() == [[0, 0, 1]] * 2

    call = ModelCall(lda, (corpus, 2), {})
    structure = read_structure(call)
    tree = posterior_tree(
        call, structure, {name: value[None, None] for name, value in draw.items()}, {}
    )
    tree = with_groups(tree, call, structure, log_likelihood=True, posterior=False, prior=False)
    np.testing.assert_allclose(tree["sample_stats"]["feature_log_likelihood"], np.log(0.8), 1e-5)
    # With uniform weights, a word's probability is uniform between 0.2 and 0.8.
    np.testing.assert_allclose(np.exp(tree["log_likelihood"]["features"][0, 0]), [0.28, 0.5], 0.03)


def with_own_sites(corpus, num_parts):
    shared_parts(corpus, num_parts)
    numpyro.sample("own", dist.Normal())
    numpyro.sample("many", dist.Normal(np.zeros(500)).to_event(1))


@pytest.fixture(scope="module")
def diagnose_with():
    call = ModelCall(with_own_sites, (CORPUS, 4), {})
    structure, rng = read_structure(call), np.random.default_rng(2)
    usual = {"own": rng.normal(size=(2, 400)), "many": rng.normal(size=(2, 400, 500))}

    def judged(name, change):
        draws = noisy_draws() | usual
        draws[name] = change(draws[name].copy())
        with np.errstate(invalid="ignore"):
            return diagnose(posterior_tree(call, structure, draws, {}))

    return judged


def _one_entry_apart(values):
    values[1, :, 321] += 1.5
    return values


def _broken_down(values):
    values[1, 300:] = np.nan
    return values


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("own", lambda x: x, "^Converged"),
        ("own", lambda x: x + np.array([[0], [3]]), r"^Not converged: R-hat is 1.\d+ for own"),
        ("own", lambda x: x[:, ::16].repeat(16, axis=1), "^Not converged: .*own"),
        ("own", lambda x: 0 * x, "^Not converged: a chain is stuck: own"),
        ("many", _one_entry_apart, "^Not converged: R-hat .* for many"),
        ("word_probs", lambda x: x[:, :1] + 0 * x, "^Not converged: a chain is stuck: word_probs"),
        ("part_cov", _broken_down, "^Not converged: a chain is stuck"),
    ],
    ids=["sound", "apart", "slow", "frozen", "one of many", "stuck", "NaN"],
)
def test_every_site_is_checked(diagnose_with, name, change, message):
    assert re.search(message, diagnose_with(name, change).message)


def test_a_variable_that_the_user_added_is_checked_too():
    tree = tree_of(noisy_draws())
    noise = np.random.default_rng(4).normal(size=(3, 400, 2))
    tree["posterior"]["name"] = xr.DataArray(list("abcd"), dims="part")
    tree["posterior"]["derived"] = xr.DataArray(noise, dims=["entry", "draw", "chain"])
    assert diagnose(tree).verdict == "converged"
    tree["posterior"]["derived"] += 2 * tree["posterior"]["chain"]
    assert re.search("^Not converged: R-hat .* for derived", diagnose(tree).message)


def test_r_hat_is_arvizs(diagnose_with):
    values = np.random.default_rng(3).normal([[0], [2]], size=(2, 400))
    assert diagnose_with("own", lambda _: values).r_hat == pytest.approx(arviz_stats.rhat(values))


def test_parts_are_counted_by_their_share():
    draws = noisy_draws()
    draws["part_weights"][:, :100, :, 0] = 1e-3
    draws["part_weights"][..., 1] = 1e-4
    tree = tree_of(draws)
    assert parts_in_use(tree).to_dict() == {2: 0.25, 3: 0.75}
    with pytest.warns(UserWarning, match="All 4 parts are in use"):
        assert parts_in_use(tree, min_share=1e-5).to_dict() == {4: 1}
    draws["part_weights"][0, :, :, 0] = 1e-3
    with pytest.warns(UserWarning, match="different modes, and mostly use 2, 3 parts"):
        assert parts_in_use(tree_of(draws)).name == "probability within one mode"
