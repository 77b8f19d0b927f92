"""What is read from a model, and what is refused."""

import dataclasses
import inspect

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC

from sharedparts.inference import (
    BlockedGibbs,
    CollapsedGibbs,
    CollapsedGibbsEM,
    TunedNUTS,
    UnsupportedModelError,
    to_arviz,
)
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, models, shared_parts, simulate
from sharedparts.model.call import ModelCall

CORPUS, TRUTH = simulate(num_categories=2, images_per_category=3, features_per_image=20)
OBSERVE, WEIGHTS = "    observe(  # Eq. (2).", "weights=part_weights[category]"
OWN_ARRAY = np.linspace(-1, 1, len(CORPUS))


def edited(*replacements):
    """`shared_parts`, with each text replaced by the next."""
    source = inspect.getsource(shared_parts)
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, namespace := vars(models) | {"OWN_ARRAY": OWN_ARRAY})
    return namespace["shared_parts"]


def added(*lines):
    return OBSERVE, "".join(f"    {line}\n" for line in lines) + OBSERVE


def read(model, priors=None):
    return read_structure(ModelCall(model, (CORPUS, 4, priors), {}))


def start(kernel):
    return kernel.init(jax.random.key(0), 0, None, (CORPUS, 4), {})


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize(
    "model", [models.shared_parts, models.unshared_parts, models.author_topic, models.lda]
)
def test_the_built_in_models_pass_the_checks_that_they_are_spared(model):
    priors = Priors(alpha=dist.LogNormal(), beta=np.linspace(0.1, 1, 12))
    assert read(lambda *args: model(*args), priors) == read(model, priors)


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize(
    "replacements",
    [
        ("r[:, None] + part_mean", "2 * r[:, None] + part_mean"),
        ("part_mean, part_cov),", "part_mean, part_cov + 1e-6 * jnp.eye(2)),"),
        ("+ part_mean", "+ jnp.clip(part_mean, -50, 50)"),
        ("part_cov / priors.part_mean_strength", "100 * jnp.eye(2)"),
        added("numpyro.factor('pull', -part_mean[0, 0] ** 2)"),
        added("numpyro.sample('unused', dist.Normal())"),
    ],
    ids=["2r", "jitter", "distant clip", "independent mean", "factor", "site"],
)
def test_the_collapsed_samplers_point_to_the_blocked_one(replacements):
    with pytest.raises(UnsupportedModelError, match=r"site '\w+'.*Use BlockedGibbs"):
        start(CollapsedGibbs(edited(*replacements)))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        ("scale(scale=0.5)", "'word' is tempered"),
        ("scale(scale=min(1, 1000 / corpus.num_features))", "'word' is tempered"),
        ("mask(mask=corpus.words > 0)", "'word' is masked"),
    ],
    ids=["tempered", "tempered if long", "masked"],
)
def test_features_that_do_not_count_once_are_refused(handler, cause):
    model = edited(OBSERVE, f"    numpyro.handlers.{handler[:-1]}, fn=observe)(")
    with pytest.raises(UnsupportedModelError, match=f"{cause}.*NUTS and SVI"):
        start(BlockedGibbs(model))


@pytest.mark.slow
@pytest.mark.rotating
def test_a_discrete_site_that_images_share_is_refused_by_name():
    model = edited(*added("r = r * numpyro.sample('moves', dist.Bernoulli(0.5))"))
    with pytest.raises(UnsupportedModelError, match=r"site 'moves'.*Sum it out"):
        start(BlockedGibbs(model))
    with pytest.raises(UnsupportedModelError, match=r"'moves' is discrete.*BlockedGibbs"):
        start(TunedNUTS(model))


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize(
    "place",
    ["OWN_ARRAY[:, None, None] + part_mean", "r[:, None] - r.mean(axis=0) + part_mean"],
    ids=["an array of its own", "centred on the corpus"],
)
def test_a_model_that_treats_a_lone_image_differently_cannot_score(place):
    structure = read(edited("r[:, None] + part_mean", place))
    assert structure.scoring == "none"
    assert "corpus.covariates" in structure.obstacle


@pytest.mark.slow
@pytest.mark.rotating
def test_an_axis_over_parts_is_found_and_only_a_symmetry_is_relabelled():
    boosted = WEIGHTS, f"{WEIGHTS} * boost"
    prior = "boost = numpyro.sample('boost', dist.LogNormal({}).to_event(1))"
    alike = read(edited(*boosted, *added(prior.format("jnp.zeros(4)"))))
    assert alike.relabels
    assert alike.dims["boost"] == ("part",)
    assert not read(edited(*boosted, *added(prior.format("jnp.arange(4.0)")))).relabels
    assert not read(shared_parts, Priors(alpha=[1, 1, 1, 2])).relabels


@pytest.mark.slow
@pytest.mark.rotating
@pytest.mark.parametrize("kernel", [CollapsedGibbs, CollapsedGibbsEM])
def test_a_scope_and_a_deterministic_site_change_no_draw(kernel):
    def draws(model):
        mcmc = MCMC(kernel(model), num_warmup=0, num_samples=3, progress_bar=False)
        mcmc.run(jax.random.key(0), CORPUS, 4, init_params={"assignments": TRUTH["assignments"]})
        return mcmc

    model = edited(*added("numpyro.deterministic('size', jnp.linalg.det(part_cov))"))
    scoped, plain = draws(handlers.scope(model, "a")), draws(shared_parts).get_samples()
    for name, values in plain.items():
        np.testing.assert_allclose(scoped.get_samples()[f"a/{name}"], values, rtol=1e-4, atol=1e-6)
    posterior = to_arviz(scoped)["posterior"]
    np.testing.assert_allclose(posterior["a.size"], np.linalg.det(posterior["a.part_cov"]), 1e-4)


def test_a_structure_survives_json():
    structure = dataclasses.replace(read(shared_parts), clutter=(0, 2), steps=())
    assert type(structure).from_json(structure.to_json()) == structure


def test_only_a_location_or_scale_gets_a_non_centred_move():
    model = edited(
        *added(
            'dof = numpyro.sample("dof", dist.Gamma(4.0, 1.0))',
            'spread = numpyro.sample("spread", dist.LogNormal(0.0, 1.0))',
            "offsets = dist.StudentT(dof, jnp.zeros((4, 2)), spread).to_event(2)",
            'part_mean = part_mean + numpyro.sample("offset", offsets)',
        )
    )
    pairs = [step.sites for step in read(model).steps if step.kind == "non-centred slice"]
    assert pairs == [("spread", "offset")]
