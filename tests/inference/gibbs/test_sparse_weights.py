"""Hamiltonian steps on weights that are far smaller than single precision's rounding error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import MCMC
from scipy.special import digamma

from sharedparts.inference import BlockedGibbs
from sharedparts.model import shared_parts, simulate
from sharedparts.model.distributions import StickBreaking


def test_stick_breaking_keeps_tiny_weights_and_has_the_right_jacobian():
    transform, weights = StickBreaking(), np.float32([1e-15, 0.3, 0.7, 1e-9, 1e-12])
    np.testing.assert_allclose(
        jax.jit(lambda y: transform(transform.inv(y)))(weights), weights, 1e-4
    )
    x = np.float32([0.3, -1, 2])
    jacobian = jax.jit(jax.jacfwd(transform.__call__))(x)[:-1]
    found = transform.log_abs_det_jacobian(x, None)
    assert found == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.every_jax
def test_sparse_weights_that_are_not_conjugate_keep_their_distribution():
    alpha = np.array([2, 0.15, 0.15, 0.15])

    def model(corpus):
        shared_parts(corpus, 2, reference=False)
        shares = sample("shares", dist.Dirichlet(alpha))
        sample("vague", dist.Normal(shares[0], 100), obs=jnp.zeros(()))

    mcmc = MCMC(BlockedGibbs(model), num_warmup=500, num_samples=20_000, progress_bar=False)
    mcmc.run(jax.random.key(0), simulate(images_per_category=2)[0])
    logs = np.log(mcmc.get_samples()["shares"])
    errors = logs.reshape(20, -1, 4).mean(axis=1).std(axis=0, ddof=1) / np.sqrt(20)
    assert errors.max() < 0.2
    assert np.all(abs(logs.mean(axis=0) - digamma(alpha) + digamma(alpha.sum())) < 4 * errors)
