"""Relabelling and the verdicts, on draws made up so that the right answer is known."""

import re

import jax
import numpy as np
import pytest

from sharedparts.inference import diagnose, sample_assignments
from sharedparts.inference.posterior.alignment import match_parts, with_origin_fixed
from sharedparts.inference.posterior.datatree import posterior_tree
from sharedparts.inference.posterior.export import with_groups
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, lda, shared_parts, simulate, unshared_parts
from sharedparts.model.call import ModelCall
from sharedparts.model.parameters import Parameters

CORPUS, TRUTH = simulate(images_per_category=2)
TRUTH.pop("assignments")
CALL = ModelCall(shared_parts, (CORPUS, 4), {})


def noisy_draws(num_draws=200):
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
    diagnosis = diagnose(tree)
    assert (diagnosis.verdict, diagnosis.disputed_parts) == ("converged on predictions", 2)
    assert tree["alignment"]["agreed"].sum() == 2


def test_not_converged_says_why():
    stuck, drifting = noisy_draws(), noisy_draws()
    stuck["part_cov"][1] *= 2
    drifting["part_cov"] *= np.linspace(3, 1, 200)[:, None, None, None]
    divergences = {"diverging": np.arange(400).reshape(2, 200) % 10 == 0}
    for tree, cause in [
        (tree_of(stuck), "modes .* apart"),
        (tree_of(drifting), "longer warm-up"),
        (tree_of(noisy_draws(), divergences), "40 transitions diverged"),
        (tree_of(noisy_draws()).isel(draw=slice(10)), "10 draws are too few"),
    ]:
        assert diagnose(tree).verdict == "not converged"
        assert re.search(cause, str(diagnose(tree)))


def test_lda_is_told_from_author_topic_with_as_many_images_as_categories():
    corpus = Corpus.from_arrays([[0, 0], [1]], [[(0, 0), (1, 1)], [(0, 1)]], ["b", "a"])
    draw = {"part_weights": np.array([[1, 1e-9], [1e-9, 1]]), "word_probs": np.eye(2) * 0.6 + 0.2}
    key = jax.random.key(0)
    assert sample_assignments(key, draw, corpus, by_image=True).tolist() == [0, 0, 1]
    assert sample_assignments(key, draw, corpus, by_image=False).tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="by_image"):
        sample_assignments(key, draw, corpus)

    call = ModelCall(lda, (corpus, 2), {})
    structure = read_structure(call)
    tree = posterior_tree(
        call, structure, {name: value[None, None] for name, value in draw.items()}, {}
    )
    tree = with_groups(tree, call, structure, log_likelihood=True, posterior=False, prior=False)
    np.testing.assert_allclose(tree["sample_stats"]["feature_log_likelihood"], np.log(0.8), 1e-5)
    np.testing.assert_allclose(tree["log_likelihood"]["features"][0, 0], np.log([0.64, 0.8]), 1e-5)
