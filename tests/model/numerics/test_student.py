import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sharedparts.model.numerics.families import StudentT
from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.numerics.precision import log1p
from sharedparts.model.position_families import Elliptical
from sharedparts.model.rows import Rows


@pytest.mark.parametrize("dof", [3, 100, 3000, 1e6])
def test_the_density_falls_as_scipys_does_in_float32(dof):
    """Out to eight standard deviations, on both sides of the switch to a series."""
    x = np.linspace(0, 8, 200)
    student = StudentT(Vector(0.0, 0.0), Symmetric(1 / dof, 0.0, 1 / dof), 0.0, dof + 2)
    found = student.log_density(Vector(jnp.asarray(x), 0.0))
    expected = stats.multivariate_t([0, 0], df=dof).logpdf(np.stack([x, 0 * x], axis=1))
    np.testing.assert_allclose(found, expected - expected[0], atol=2e-4)


def test_the_quick_logarithm_is_as_precise_as_float32():
    sizes = np.geomspace(1e-30, 1e30, 2001)
    x = np.r_[sizes, -sizes[sizes < 1], np.linspace(-0.99, 3, 2001)].astype(np.float32)
    np.testing.assert_allclose(log1p(jnp.asarray(x)), np.log1p(x.astype(float)), rtol=4e-7)
    beyond = log1p(jnp.array([-2, -1, np.inf, np.nan]))
    np.testing.assert_array_equal(beyond, [np.nan, -np.inf, np.inf, np.nan])


def test_a_distant_and_nearly_singular_part_never_has_a_high_density():
    along = np.random.default_rng(0).normal(0, 1e4, (1, 500, 2)).astype(np.float32)
    cov = along[..., None] * along[..., None, :] + np.eye(2, dtype=np.float32)
    family = Elliptical(Rows(jnp.asarray(3000 * along), "all"), Rows(jnp.asarray(cov), "all"))
    assert family.density()(jnp.array([50.0, 50.0]), 0, 0, None).max() < 0
