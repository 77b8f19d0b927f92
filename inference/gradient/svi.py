"""Stochastic variational inference as an `MCMCKernel`, so that it can run like a sampler."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from numpyro.optim import Adam

from sharedparts.inference.gradient import coordinates
from sharedparts.inference.gradient.coordinates import GradientKernel
from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import run_rarely

_STEPS_PER_ITERATION = 10
# Parameters are measured in rough posterior standard deviations, so one schedule suits all.
_OPTIMISER = Adam(lambda step: 0.2 / jnp.sqrt(1 + step / 5))


class SVIState(NamedTuple):
    """The state of the optimisation, and the latest draw from the guide.

    Attributes:
        z: The latest draw, in the unconstrained coordinates of coordinates.py.
        loss: The latest estimate of the negative ELBO, up to a constant.
        iterations_left: The number of warm-up iterations left. The guide is fixed after them.
        origin: The starting point as one vector, from which the guide's mean is measured.
        unit: A rough posterior standard deviation per coordinate, which is the guide's unit.
        optimiser: The state of Adam, which includes the guide's means and log scales.
        rng_key: The random key for the next iteration.
    """

    z: Draw
    loss: Array
    iterations_left: Array
    origin: Array
    unit: Array
    optimiser: Any
    rng_key: PRNGKeyArray


class MeanFieldSVI(GradientKernel):
    """Fits a diagonal normal guide during the warm-up, and then draws from it.

    Each warm-up iteration takes ten Adam steps. The fit starts where `TunedNUTS` does, and works in
    the same coordinates.
    """

    default_fields = ("z", "loss")
    approximate = True

    def first_state(
        self, key: PRNGKeyArray, problem: Problem, num_warmup: int, given: Draw
    ) -> SVIState:
        if given and not coordinates.is_from_search(problem, given):
            raise ValueError("SVI chooses its own starting point, so leave out init_params.")
        return _init(*coordinates.start(problem, key, given), num_warmup, key)

    def step(self, problem: Problem, state: SVIState) -> SVIState:
        return _step(problem, state)


@run_rarely
def _init(position: Draw, variances: Draw, num_warmup: int, key: PRNGKeyArray) -> SVIState:
    origin, unit = ravel_pytree(position)[0], jnp.sqrt(ravel_pytree(variances)[0])
    optimiser = _OPTIMISER.init(jnp.zeros((2, len(origin))))
    left, key = jnp.int32(num_warmup), jax.random.fold_in(key, 1)
    return SVIState(position, jnp.zeros(()), left, origin, unit, optimiser, key)


def _step(problem: Problem, state: SVIState) -> SVIState:
    """Improve the guide if the warm-up is still running, and then draw from it once."""
    key, fit_key, draw_key = jax.random.split(state.rng_key, 3)
    _, unravel = ravel_pytree(state.z)

    def draw(guide: Array, key: PRNGKeyArray) -> Draw:
        mean, log_scale = guide
        noise = jax.random.normal(key, mean.shape)
        return unravel(state.origin + state.unit * (mean + jnp.exp(log_scale) * noise))

    def improve(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        def loss(guide: Array) -> tuple[Array, None]:
            position = draw(guide, jax.random.fold_in(fit_key, index))
            return coordinates.potential(problem, position) - guide[1].sum(), None

        (value, _), optimiser = _OPTIMISER.eval_and_stable_update(loss, carry[1])
        return value, optimiser

    steps = jnp.where(state.iterations_left > 0, _STEPS_PER_ITERATION, 0)
    loss, optimiser = jax.lax.fori_loop(0, steps, improve, (state.loss, state.optimiser))
    return state._replace(
        z=draw(_OPTIMISER.get_params(optimiser), draw_key),
        loss=loss,
        iterations_left=state.iterations_left - 1,
        optimiser=optimiser,
        rng_key=key,
    )
