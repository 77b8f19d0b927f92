"""A user's edited copy of the model is honoured or refused by name, and never ignored."""

import inspect

import jax
import numpy as np
import numpyro
import pytest

from sharedparts.inference import BlockedGibbs, UnsupportedModelError
from sharedparts.inference.conjugate.problem import read_problem
from sharedparts.inference.reading.released import changed_likelihood, check_model
from sharedparts.model import Priors, models, simulate
from sharedparts.model.call import ModelCall

CORPUS, _ = simulate(num_categories=2, images_per_category=2, features_per_image=5)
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
        ("= reference_positions(", "= 2 * reference_positions(", "position"),
        ("(part_mean, part_cov))", "(part_mean, part_cov + 1e-6 * jnp.eye(2)))", "position"),
        ("part_cov / priors.part_mean_strength", "100 * jnp.eye(2)", "part_mean"),
        (MEAN_PRIOR, "dist.Laplace(jnp.zeros(2)).to_event(1)", "part_mean"),
        ("    if reference:", '    numpyro.factor("pull", 1.0)\n    if reference:', "pull"),
        ("    if reference:", '    numpyro.sample("z", dist.Normal())\n    if reference:', "z"),
    ],
    ids=["tempered", "2r", "jitter", "independent mean", "family", "factor", "site"],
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
    check_model(call_of(model))
    stated = call_of(models.shared_parts, Priors(origin=[3, -1], alpha=[0.5, 1, 4]))
    ours, theirs = (read_problem(call) for call in (call_of(model), stated))
    np.testing.assert_array_equal(ours.alpha.base, [[0.5, 1, 4]] * 2)
    np.testing.assert_array_equal(ours.parts.centre.array(), [[[3, -1]] * 3])
    jax.tree.map(np.testing.assert_allclose, ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_copies_of_the_built_in_models_pass_the_check_that_the_originals_skip(name):
    priors = Priors(alpha=numpyro.distributions.LogNormal(), beta=np.linspace(0.1, 1, 12))
    copy = edited(model=models.MODELS[name])
    assert copy not in models.MODELS.values()
    check_model(call_of(copy, priors))


@pytest.mark.slow
def test_scoring_notices_another_likelihood_but_not_another_prior():
    doubled = edited(("= reference_positions(", "= 2 * reference_positions("))
    assert changed_likelihood(call_of(doubled)) == "position"
    laplace = edited((MEAN_PRIOR, "dist.Laplace(jnp.zeros(2)).to_event(1)"))
    assert changed_likelihood(call_of(laplace)) is None
