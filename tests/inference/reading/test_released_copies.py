"""An edit to the first release's model, with no `observe`, is honoured or refused by name."""

import dataclasses
import inspect

import jax
import numpy as np
import numpyro
import pytest
from released import models

from sharedparts.inference import BlockedGibbs, UnsupportedModelError
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Priors, simulate
from sharedparts.model.call import ModelCall
from sharedparts.model.models import MODELS

CORPUS, _ = simulate(num_categories=2, images_per_category=2, features_per_image=500)
POSITION = 'numpyro.sample("position", place, obs=corpus.positions)'
MEAN_PRIOR = "dist.MultivariateNormal(priors.origin, part_cov / priors.part_mean_strength)"


def edited(*replacements, model=models.shared_parts):
    source, namespace = inspect.getsource(model), dict(vars(models))
    for old, new in replacements:
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, namespace)
    return namespace[model.__name__]


def call_of(model, priors=None):
    return ModelCall(model, (CORPUS, 3, priors), {})


def initialise(model):
    return BlockedGibbs(model).init(jax.random.key(0), 0, None, (CORPUS, 3), {})


@pytest.mark.parametrize(
    ("old", "new", "site"),
    [
        (POSITION, f"with numpyro.handlers.scale(scale=0.9): {POSITION}", "position"),
        (
            POSITION,
            f"with numpyro.handlers.scale(scale=min(1, 1500 / len(category))): {POSITION}",
            "position",
        ),
        ("= reference_positions(", "= 2 * reference_positions(", "position"),
        ("(part_mean, part_cov))", "(part_mean, part_cov + 1e-6 * jnp.eye(2)))", "position"),
        ("part_cov / priors.part_mean_strength", "100 * jnp.eye(2)", "part_mean"),
        (MEAN_PRIOR, "dist.Laplace(jnp.zeros(2)).to_event(1)", "part_mean"),
        ("    if reference:", '    numpyro.factor("pull", 1.0)\n    if reference:', "pull"),
        ("    if reference:", '    numpyro.sample("z", dist.Normal())\n    if reference:', "z"),
    ],
    ids=[
        "tempered",
        "tempered if long",
        "2r",
        "jitter",
        "independent mean",
        "family",
        "factor",
        "site",
    ],
)
def test_an_edit_that_breaks_the_conditionals_is_refused(old, new, site):
    with pytest.raises(UnsupportedModelError, match=f"site '{site}'"):
        initialise(edited((old, new)))


def test_another_prior_mean_and_an_asymmetric_alpha_are_honoured():
    """The samplers see nothing but the problem, and are exact for such priors (test_exactness)."""
    model = edited(
        ("(priors.origin,", "(jnp.array([3.0, -1.0]),"),
        ("Dirichlet(alpha)", "Dirichlet(jnp.array([0.5, 1.0, 4.0]))"),
    )
    stated = call_of(MODELS["shared_parts"], Priors(origin=[3, -1], alpha=[0.5, 1, 4]))
    ours, theirs = (
        read_problem(call, read_structure(call)).priors for call in (call_of(model), stated)
    )
    np.testing.assert_array_equal(ours.alpha, [[0.5, 1, 4]] * 2)
    np.testing.assert_array_equal(ours.parts.centre.array(), [[[3, -1]] * 3])
    jax.tree.map(np.testing.assert_allclose, ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_copies_of_the_released_models_are_read_as_todays_are(name):
    priors = Priors(alpha=numpyro.distributions.LogNormal(), beta=np.linspace(0.1, 1, 12))
    old, new = (read_structure(call_of(each[name], priors)) for each in (models.MODELS, MODELS))
    assert not old.observes
    assert dataclasses.replace(old, observes=True) == new


@pytest.mark.slow
def test_scoring_notices_another_likelihood_but_not_another_prior():
    doubled = edited(("= reference_positions(", "= 2 * reference_positions("))
    assert "site 'position'" in read_structure(call_of(doubled)).obstacle
    laplace = edited((MEAN_PRIOR, "dist.Laplace(jnp.zeros(2)).to_event(1)"))
    assert read_structure(call_of(laplace)).scoring == "stock"
