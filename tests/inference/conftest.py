from functools import cache

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from sharedparts.model import Priors, simulate


@pytest.fixture(scope="session")
def priors():
    return Priors(
        alpha=1.0,
        beta=0.5,
        part_cov_dof=6.0,
        part_cov_scale=0.15,
        part_mean_strength=0.01,
        reference_cov_dof=6.0,
        reference_cov_scale=0.3,
        reference_mean_strength=0.01,
        origin=0,
    )


@pytest.fixture(scope="session")
def planted():
    """A corpus with four well-separated parts, and what made it."""
    return simulate(images_per_category=6, features_per_image=30)


@pytest.fixture(scope="session")
def unoptimised():
    """Options for `jit` that halve the time to compile, which is all that a tiny corpus costs."""
    return {"compiler_options": {"xla_backend_optimization_level": 0}}


@pytest.fixture(scope="session")
def sweeps(unoptimised):
    """Run a kernel from a state, and return every state. Equal kernels compile once."""

    @cache
    def compiled(kernel):
        return jax.jit(kernel.step, **unoptimised)

    def run(kernel, problem, state, count):
        states = []
        for _ in range(count):
            state = compiled(kernel)(problem, state)
            states.append(state)
        return states

    return run


@pytest.fixture(scope="session")
def share_recovered():
    """The share of features in their true part, under the best numbering of the parts."""

    def share(found, true):
        table = np.zeros((np.max(found) + 1, np.max(true) + 1))
        np.add.at(table, (np.asarray(found), true), 1)
        return table[linear_sum_assignment(table, maximize=True)].sum() / len(true)

    return share
