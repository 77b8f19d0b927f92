"""The adapter that makes a pure `step` into an `MCMCKernel`."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.conjugate.problem import Problem, read_problem
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.inference.reading.released import check_model
from sharedparts.inference.start import first_assignments as start
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.plane import take
from sharedparts.model.numerics.precision import warn_if_too_coarse


class GibbsKernel(MCMCKernel):
    """What the three Gibbs kernels have in common.

    `init_params`, if given, is `{"assignments": z}`, optionally with `"reference": r`.
    """

    sample_field = "draw"
    default_fields = ("draw", "log_joint", "occupied_parts")
    approximate = False

    def __init__(self, model: Model) -> None:
        self.model = model

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        """The first state, as a pure function."""
        return start.init(key, problem, given)

    @abstractmethod
    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        """One sweep, as a pure function."""

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Draw | None,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> GibbsState:
        call = ModelCall(self.model, model_args, model_kwargs)
        check_model(call)
        warn_if_too_coarse(call.corpus)
        problem, given = read_problem(call), jax.tree.map(jnp.asarray, dict(init_params or {}))
        _check_given(given, problem)
        return start_each_chain(lambda key, mine: self.start(key, problem, mine), rng_key, given)

    def sample(
        self, state: GibbsState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> GibbsState:
        step = partial(self.step, read_problem(ModelCall(self.model, model_args, model_kwargs)))
        return for_each_chain(step, state, state.rng_key)

    def get_diagnostics_str(self, state: GibbsState) -> str:
        return f"log joint {state.log_joint:.1f}, {state.occupied_parts} parts occupied"

    # Kernels with equal settings share compiled code.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.model))


def _check_given(given: Draw, problem: Problem) -> None:
    if unknown := given.keys() - {"assignments", "reference"}:
        raise ValueError(f"init_params takes 'assignments' and 'reference', not {unknown}.")
    if (parts := given.get("assignments")) is None:
        return
    num_features, last = problem.corpus.num_features, problem.num_parts - 1
    outside = (parts < 0).any() | (parts > last).any()
    known_outside = not isinstance(outside, jax.core.Tracer) and outside
    if parts.shape[-1:] != (num_features,) or known_outside:
        raise ValueError(
            f"'assignments' must hold a part from 0 to {last} for each of the "
            f"{num_features} features."
        )


def for_each_chain(function: Callable[[Any], Any], argument: Any, key: PRNGKeyArray) -> Any:
    """Apply a function of one chain. `chain_method="vectorized"` brings a key for each of many."""
    batched = jax.random.key_data(key).ndim > 1
    return jax.lax.map(function, argument) if batched else function(argument)


def start_each_chain(function: Callable[..., Any], key: PRNGKeyArray, *arguments: Any) -> Any:
    """Likewise, but outside `jit`, so that all algorithms share one compilation of the start."""
    if jax.random.key_data(key).ndim == 1:
        return function(key, *arguments)
    states = [function(*take((key, *arguments), chain)) for chain in range(len(key))]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
