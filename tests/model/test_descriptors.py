"""Corpora of descriptors, and densities over them against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import special, stats

from sharedparts import load_corpus, save_corpus
from sharedparts.inference.density import likelihood_terms, total
from sharedparts.inference.shards import Shards
from sharedparts.inference.statistics import Statistics
from sharedparts.model import (
    Corpus,
    Priors,
    descriptor_parts,
    log_likelihood,
    observe,
    per_category,
    shared_parts,
    simulate,
)
from sharedparts.model.call import ModelCall

RNG = np.random.default_rng(0)
LENGTHS, LABELS, SIZE = (400, 0, 250), np.array([1, 0, 0]), 4
FAR = 300  # Sums of squares about zero would lose the answer in float32.
CORPUS = Corpus.from_arrays(
    None,
    [RNG.normal(size=(n, 2)) for n in LENGTHS],
    LABELS,
    descriptors=[RNG.normal(FAR, 1, (n, SIZE)) for n in LENGTHS],
)
WEIGHTS, PLACES = np.array([0.2, 0.5, 0.3]), RNG.normal(size=(3, 2))
MEANS, SDS = RNG.normal(FAR, 1, (3, 3, SIZE)), RNG.uniform(0.5, 2, (3, 3, SIZE))


def normal(mean, sd):
    return dist.Normal(mean, sd).to_event(1)


def of(family, mean, sd):
    """Feature × part, from parameters that are image × part × entry."""
    mean, sd = (np.broadcast_to(x, (3, 3, SIZE))[CORPUS.image_index] for x in (mean, sd))
    return family.logpdf(CORPUS.descriptors[:, None].astype(float), mean, sd).sum(axis=-1)


APPEARANCES = {
    "shared": (lambda: normal(MEANS[0], 1.5), of(stats.norm, MEANS[0], 1.5)),
    "by category": (
        lambda: per_category(normal(MEANS[:2], SDS[0])),
        of(stats.norm, MEANS[LABELS], SDS[0]),
    ),
    "a scale by image": (
        lambda: normal(MEANS[0], SDS[:, :1]),
        of(stats.norm, MEANS[0], SDS[:, :1]),
    ),
    "joined families": (
        lambda: [per_category(normal(MEANS[:2, :2], 2.0)), dist.Laplace(MEANS[:, 2:]).to_event(1)],
        np.c_[of(stats.norm, MEANS[LABELS], 2)[:, :2], of(stats.laplace, MEANS, 1)[:, 2]],
    ),
}


@pytest.mark.parametrize("name", APPEARANCES)
def test_densities_with_and_without_the_assignments(name):
    appearance, of_looks = APPEARANCES[name]
    z = RNG.integers(3, size=CORPUS.num_features)

    def model(corpus):
        observe(corpus, WEIGHTS, appearance(), normal(PLACES, 1.0))

    @jax.jit
    def densities(program):
        values_of, corpus = program.at(), program.corpus
        statistics = Statistics.of(
            mixture := values_of(program.mixture), shards := Shards(corpus), z
        )
        found = values_of([program.sites[name].log_prob for name in ("descriptor", "position")])
        return *found, total(likelihood_terms(mixture, shards, statistics))

    of_descriptor, of_position, given_z = densities(ModelCall(model, (CORPUS,), {}).program)
    first = of_looks + np.log(WEIGHTS)
    joint = first + stats.norm.logpdf(CORPUS.positions[:, None], PLACES).sum(axis=-1)
    assert of_descriptor == pytest.approx(special.logsumexp(first, axis=1), abs=2e-3)
    assert of_descriptor + of_position == pytest.approx(special.logsumexp(joint, axis=1), abs=2e-3)
    assert given_z == pytest.approx(joint[np.arange(len(z)), z].sum(), rel=2e-5)


@pytest.mark.slow
def test_predictive_draws_pair_each_look_with_its_place():
    def model(corpus):
        looks = [normal(jnp.zeros((1, SIZE)), 0.1), normal(jnp.full((1, SIZE), 5.0), 0.2)]
        observe(corpus, jnp.array([1.0, 3.0]), looks, normal(jnp.array([[0, 0], [9, 9.0]]), 0.1))

    sites = handlers.trace(handlers.seed(model, 0)).get_trace(CORPUS.without_observations())
    descriptors, positions = (np.asarray(sites[n]["value"]) for n in ("descriptor", "position"))
    second = descriptors[:, 0] > 2.5
    assert second.mean() == pytest.approx(0.75, abs=0.06)
    assert descriptors[second].std() == pytest.approx(0.2, rel=0.1)
    assert (second == (positions[:, 0] > 4)).all()


def test_a_new_image_is_scored_with_its_flip_summed_out():
    corpus, rng = CORPUS.subsample(features_per_image=6), np.random.default_rng(1)
    sites = {
        "look_sd": np.array(1.3),
        "part_weights": rng.dirichlet(np.ones(3), 2),
        "part_cov": stats.invwishart(5, np.eye(2)).rvs(2, rng),
        "part_mean": rng.normal(size=(2, 2)),
        "part_look": MEANS[0, :2],
        "category_look": MEANS[1:, :2, :2],
        "clutter_look": MEANS[2, 2:],
    }
    stated = {"model": descriptor_parts, "num_parts": 2, "num_clutter": 1}
    with pytest.raises(ValueError, match="train="):
        log_likelihood(corpus, sites, **stated)
    scores = log_likelihood(corpus, sites, train=corpus, priors=Priors(origin=0), **stated)
    for image, category in np.ndindex(3, 2):
        one = corpus[image]
        looks = np.c_[sites["part_look"][:, :2], sites["category_look"][category]]
        looks = np.r_[looks, sites["clutter_look"]]
        first = stats.norm.logpdf(one.descriptors[:, None], looks, 1.3).sum(axis=-1)
        totals = []
        for x in one.positions, one.positions * [-1, 1]:
            pairs = zip(sites["part_mean"], sites["part_cov"], strict=True)
            places = [stats.multivariate_normal(*pair).logpdf(x) for pair in pairs]
            places.append(stats.uniform(-3 * corpus.spread, 6 * corpus.spread).logpdf(x).sum(1))
            joints = first + np.transpose(places) + np.log(sites["part_weights"][category])
            totals.append(special.logsumexp(joints, axis=1).sum())
        assert scores[image, category] == pytest.approx(special.logsumexp(totals, b=0.5), abs=1e-2)


def test_indexing_and_files_keep_the_descriptors(tmp_path):
    save_corpus(CORPUS[[2, 0]], tmp_path / "a.nc")
    read = load_corpus(tmp_path / "a.nc")
    assert repr(read) == "Corpus(2 images, 650 features, 2 categories, descriptors of length 4)"
    assert np.array_equal(read.descriptors, np.roll(CORPUS.descriptors, 250, axis=0))


@pytest.mark.parametrize(
    ("descriptors", "message"),
    [
        (None, "words, descriptors or both"),
        ([[[1, 2]]], "2 images but descriptors for 1"),
        ([[[1, 2]], [[1, 2, 3]]], r"Image 1: .* shape \(1, 2\)"),
        ([[[1, 2]], [["a", "b"]]], "Image 1: descriptors must be numbers"),
        ([[[1, np.nan]], [[1, 2]]], "Image 0: a descriptor is NaN"),
    ],
)
def test_bad_descriptors_are_named(descriptors, message):
    with pytest.raises(ValueError, match=message):
        Corpus.from_arrays(None, [[(0, 0)], [(1, 1)]], descriptors=descriptors)


def test_a_model_refuses_the_other_kind_of_corpus():
    with pytest.raises(ValueError, match="has only descriptors"):
        handlers.seed(shared_parts, 0)(CORPUS, 2)
    with pytest.raises(ValueError, match="extract --descriptors"):
        handlers.seed(descriptor_parts, 0)(simulate()[0], 2)
