"""NumPyro's NUTS, set up so that it has a fair chance on this model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer.hmc import HMCState, hmc

from sharedparts.inference.adapter import for_each_chain, start_each_chain
from sharedparts.inference.gradient import coordinates
from sharedparts.inference.gradient.base import GradientKernel
from sharedparts.model.call import Draw, Model, ModelCall


class TunedNUTS(GradientKernel):
    """NUTS from `starting_point`, with a mass matrix from that run and the origin set apart.

    Call `numpyro.enable_x64()` first, unless the corpus is small: in float32 the rounding error
    of the energy grows with the corpus until no step is accepted. The estimator does so itself.
    """

    default_fields = ("z", "diverging", "potential_energy", "energy", "num_steps", "accept_prob")

    def __init__(
        self, model: Model, *, target_accept_prob: float = 0.85, max_tree_depth: int = 10
    ) -> None:
        super().__init__(model)
        self.target_accept_prob = target_accept_prob
        self.max_tree_depth = max_tree_depth
        # Set by a run with a time budget, since one trajectory can outlast the whole of it.
        self.out_of_time: Callable[[], bool] | None = None
        self._prepared: tuple[int, Callable[..., HMCState], Callable[..., HMCState]] | None = None

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Draw | None,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> HMCState:
        if init_params is not None:
            raise ValueError("TunedNUTS finds its own start. Use NumPyro's NUTS to choose one.")
        if self._prepared is None or self._prepared[0] != num_warmup:
            begin, step = hmc(potential_fn_gen=lambda call: partial(self._potential, call))
            self._prepared = num_warmup, jax.jit(partial(self._start, begin, num_warmup)), step
        call, begin = self.call(model_args, model_kwargs, starting=True), self._prepared[1]
        return start_each_chain(
            lambda key: begin(call, key, coordinates.start(call, self.structure, key)), rng_key
        )

    def sample(
        self, state: HMCState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> HMCState:
        assert self._prepared is not None, "Call init before sample."
        call = self.call(model_args, model_kwargs)
        return for_each_chain(partial(self._prepared[2], model_args=(call,)), state, state.rng_key)

    def get_diagnostics_str(self, state: HMCState) -> str:
        return f"{state.num_steps} steps of size {state.adapt_state.step_size:.2e}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None, "out_of_time": None}

    def _start(
        self,
        begin: Callable[..., HMCState],
        num_warmup: int,
        call: ModelCall,
        key: PRNGKeyArray,
        start: tuple[Draw, Draw],
    ) -> HMCState:
        position, variances = start
        return begin(
            position,
            num_warmup,
            step_size=0.1,
            inverse_mass_matrix=ravel_pytree(variances)[0],
            # The usual shrinkage towards 0.001 would swamp variances as small as these.
            regularize_mass_matrix=False,
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
            trajectory_length=None,
            model_args=(call,),
            rng_key=jax.random.fold_in(key, 1),
        )

    def _potential(self, call: ModelCall, position: Draw) -> Array:
        energy = coordinates.potential(call, self.structure, position)
        if (out_of_time := self.out_of_time) is None:
            return energy
        flag = jax.ShapeDtypeStruct((), bool)
        late = jax.pure_callback(lambda _: np.bool_(out_of_time()), flag, energy > 0)
        # An infinite energy ends the trajectory at once. The run then discards this iteration.
        return jnp.where(late, jnp.inf, energy)
