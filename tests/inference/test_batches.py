"""Families without sufficient statistics, summed in batches of features, against plain NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import observe, simulate
from sharedparts.model.call import ModelCall

FAMILIES = {
    "student": lambda mean, sd: dist.MultivariateStudentT(3.0, mean, sd[..., None] * jnp.eye(2)),
    "student per axis": lambda mean, sd: dist.StudentT(jnp.array([3.0, 9.0]), mean, sd).to_event(1),
    "truncated": lambda mean, sd: dist.TruncatedNormal(mean, sd, low=-4, high=4).to_event(1),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "length"), [*((name, 30) for name in FAMILIES), ("student per axis", 5)]
)
def test_the_sum_and_its_derivatives(family, length, unoptimised):
    corpus, truth = simulate(num_parts=3, images_per_category=2, features_per_image=length)
    z, make = jnp.asarray(truth["assignments"]), FAMILIES[family]
    means = truth["reference"][:, None] + truth["part_mean"]

    def model(corpus):
        with numpyro.plate("part", 3):
            sd = numpyro.sample("sd", dist.LogNormal(jnp.zeros(2), 1).to_event(1))
        observe(corpus, jnp.ones(3), dist.Categorical(truth["word_probs"]), make(means * sd, sd))

    call = ModelCall(model, (corpus,), {})
    problem = Problem(call.program, read_structure(call))

    def ours(sd):
        statistics = problem.statistics({"sd": jnp.ones((3, 2))}, z)
        assert len(statistics.batches.features) == (8 if length == 30 else 1)
        return problem.log_terms({"sd": sd}, z, statistics, ["<places 0>"])[
            "<places 0>"
        ].values.sum()

    def plain(sd):
        return make((means * sd)[corpus.image_index, z], sd[z]).log_prob(corpus.positions).sum()

    @jax.jit(static_argnums=0, **unoptimised)
    def expanded(function, sd):
        return jax.jvp(jax.value_and_grad(function), [sd], [sd])

    sd = np.random.default_rng(0).uniform(0.5, 1.5, (3, 2)).astype(np.float32)
    for found, expected in zip(
        *(jax.tree.leaves(expanded(f, sd)) for f in (ours, plain)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
