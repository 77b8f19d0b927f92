"""NumPyro's NUTS, with a starting point, mass matrix and coordinates that suit these models."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer.hmc import HMCState, hmc

from sharedparts.inference.gradient import coordinates
from sharedparts.inference.gradient.coordinates import GradientKernel
from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw, Model
from sharedparts.model.numerics.compilation import run_rarely

OutOfTime = Callable[[], bool] | None


class TunedNUTS(GradientKernel):
    """NumPyro's NUTS, set up for the shared-parts models, with the assignments summed out.

    The chain starts at `starting_point`, and its initial mass matrix comes from the same short
    Gibbs run. The origin of the positions, which the likelihood does not determine, gets a
    coordinate of its own so that a diagonal mass matrix suffices.

    Call `numpyro.enable_x64()` first, unless the corpus is small. In float32, the rounding error of
    the energy grows with the corpus until no step is accepted. The estimator switches to float64 by
    itself.

    Args:
        model: `shared_parts`, a related model, or your own. It must have no discrete latent site.
        target_accept_prob: The acceptance probability that the adaptation of the step size aims
            for.
        max_tree_depth: The base-2 logarithm of the limit on leapfrog steps per trajectory.

    Example:
        Sample a model with four parts::

            numpyro.enable_x64()
            mcmc = MCMC(TunedNUTS(shared_parts), num_warmup=200, num_samples=200)
            mcmc.run(jax.random.key(0), corpus, num_parts=4)
    """

    default_fields = ("z", "diverging", "potential_energy", "energy", "num_steps", "accept_prob")

    def __init__(
        self, model: Model, *, target_accept_prob: float = 0.85, max_tree_depth: int = 10
    ) -> None:
        super().__init__(model)
        self.target_accept_prob = target_accept_prob
        self.max_tree_depth = max_tree_depth
        # A run with a time budget sets this callback, since one trajectory can exceed the budget.
        self.out_of_time: OutOfTime = None
        self._num_warmup = 0  # NumPyro builds the length of the warm-up into its step.

    def first_state(
        self, key: PRNGKeyArray, problem: Problem, num_warmup: int, given: Draw
    ) -> HMCState:
        self._num_warmup = num_warmup
        return self._functions()[0](problem, key, *coordinates.start(problem, key, given))

    def step(self, problem: Problem, state: HMCState) -> HMCState:
        begin, step = self._functions()
        # NumPyro's step function takes its settings from the latest call of its init function.
        # Tracing that call restores them without computing anything.
        jax.eval_shape(lambda: begin.__wrapped__(problem, state.rng_key, state.z, state.z))
        return step(state, model_args=(problem,))

    def get_diagnostics_str(self, state: HMCState) -> str:
        """Describe a state for NumPyro's progress bar.

        Args:
            state: The chain's current state.

        Returns:
            A line with the number of leapfrog steps and the step size.
        """
        return f"{state.num_steps} steps of size {state.adapt_state.step_size:.2e}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"out_of_time": None}

    def _functions(self) -> tuple[Any, Callable[..., HMCState]]:
        settings = self.target_accept_prob, self.max_tree_depth, self.out_of_time
        return _numpyro_functions(self._num_warmup, *settings)


@lru_cache(maxsize=16)
def _numpyro_functions(
    num_warmup: int, target_accept_prob: float, max_tree_depth: int, out_of_time: OutOfTime
) -> tuple[Any, Callable[..., HMCState]]:
    """Return NumPyro's functions that start and advance a chain.

    They take the problem as an argument, so one cached pair serves every model.
    """
    begin, step = hmc(potential_fn_gen=lambda problem: partial(_potential, out_of_time, problem))

    def start(problem: Problem, key: PRNGKeyArray, position: Draw, variances: Draw) -> HMCState:
        return begin(
            position,
            num_warmup,
            step_size=0.1,
            inverse_mass_matrix=ravel_pytree(variances)[0],
            # The usual shrinkage towards 0.001 would swamp variances as small as these.
            regularize_mass_matrix=False,
            target_accept_prob=target_accept_prob,
            max_tree_depth=max_tree_depth,
            trajectory_length=None,
            model_args=(problem,),
            rng_key=jax.random.fold_in(key, 1),
        )

    return run_rarely(start), step


def _potential(out_of_time: OutOfTime, problem: Problem, position: Draw) -> Array:
    """Return the potential energy, or infinity once the time budget has run out."""
    energy = coordinates.potential(problem, position)
    if out_of_time is None:
        return energy
    flag = jax.ShapeDtypeStruct((), bool)
    late = jax.pure_callback(lambda _: np.bool_(out_of_time()), flag, energy > 0)
    # An infinite energy ends the trajectory at once. The run then discards this iteration.
    return jnp.where(late, jnp.inf, energy)
