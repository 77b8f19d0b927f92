"""What our kernels share, in order to run under NumPyro's `MCMC` and under `Chains` alike."""

from __future__ import annotations

import copy
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.finiteness import check_finite
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.plane import take
from sharedparts.model.numerics.precision import float64_is_on
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure


class ProgramKernel(MCMCKernel):
    """A kernel whose steps see only a `Problem`, so that models can share compiled code."""

    approximate = False
    _of_last_run: tuple[str, ...] = ("_structure",)  # These attributes are not settings.

    def __init__(self, model: Model) -> None:
        self.model = model
        self._structure: Any = None  # That of the last run to have been started.

    @abstractmethod
    def check(self, structure: Structure) -> None:
        """Raise an `UnsupportedModelError` unless this sampler is right for the model."""

    @abstractmethod
    def first_state(self, key: PRNGKeyArray, problem: Problem, num_warmup: int, given: Draw) -> Any:
        """The state of one chain, whose sites start at any values that are `given`."""

    @abstractmethod
    def step(self, problem: Problem, state: Any) -> Any:
        """One iteration of one chain, as a pure function."""

    @abstractmethod
    def sites(self, problem: Problem, sample: Draw) -> Draw:
        """The model's latent and deterministic sites, from a state's `sample_field`."""

    def read(self, call: ModelCall) -> Structure:
        """The model's structure, if this sampler is right for it."""
        self.check(structure := read_structure(call))
        return structure

    def first_problem(self, call: ModelCall, structure: Structure) -> Problem:
        """The problem for which `init` starts the chains."""
        return read_problem(call, structure)

    def program_of(self, call: ModelCall) -> Program:
        """The model and corpus that `MCMC` builds into its compiled loop."""
        return call.program

    def without_model(self) -> Self:
        """A copy that equals any other with these settings, and so can key compiled code."""
        bare = copy.copy(self)
        bare.__dict__.update(vars(self), model=None)
        return bare

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Draw | None,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> Any:
        call = ModelCall(self.model, model_args, model_kwargs)
        self._structure = self.read(call)
        if not float64_is_on() and call.corpus.needs_float64():
            warnings.warn(
                "float32 is too coarse for these positions or covariates. Centre and rescale them, "
                "or call numpyro.enable_x64() first.",
                stacklevel=2,
            )
        with jax.core.eval_context():
            problem = self.first_problem(call, self._structure)
        given = {name: jnp.asarray(value) for name, value in (init_params or {}).items()}

        def start(key: PRNGKeyArray, given: Draw) -> Any:
            state = self.first_state(key, problem, num_warmup, given)
            # `MCMC` cannot be stopped once it runs. The paper's model is always finite.
            if not (problem.structure.conjugate or isinstance(key, jax.core.Tracer)):
                draw = sites_at(self.without_model(), problem, state)
                check_finite(call.program, jax.device_get(draw))
            return state

        if not _is_batch(rng_key):
            return start(rng_key, given)
        states = [start(*take((rng_key, given), chain)) for chain in range(len(rng_key))]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)

    def sample(self, state: Any, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Any:
        call = ModelCall(self.model, model_args, model_kwargs)
        structure = getattr(state, "structure", self._structure)
        # A run can go on with other arguments, under which a site may no longer be conjugate.
        is_concrete = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(call.program))
        if is_concrete and self.read(call).steps != structure.steps:
            raise ValueError("The model's form has changed since this run began. Start a new run.")
        step = partial(self.step, self._embedded(call, structure))
        return jax.lax.map(step, state) if _is_batch(state.rng_key) else step(state)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[Draw], Draw]:
        call = ModelCall(self.model, model_args, model_kwargs)
        return lambda sample: self.sites(Problem(self.program_of(call), self._structure), sample)

    def _embedded(self, call: ModelCall, structure: Structure) -> Problem:
        """`MCMC` embeds the corpus as a constant, which XLA would spend seconds folding."""
        return jax.lax.optimization_barrier(read_problem(call, structure, self.program_of(call)))

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._of_last_run}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._settings() == self._settings()

    def __hash__(self) -> int:
        return hash((type(self), self.model))


@partial(run_rarely, static=(0,))
def sites_at(kernel: Any, problem: Problem, state: Any) -> Draw:
    """The model's sites in a state of the kernel."""
    return kernel.sites(problem, getattr(state, kernel.sample_field))


def _is_batch(key: PRNGKeyArray) -> bool:
    """`chain_method="vectorized"` brings a key for each of many chains."""
    return jax.random.key_data(key).ndim > 1
