"""The base class that lets this package's kernels run under NumPyro's `MCMC` and under `Chains`.

`MCMC` passes the model's arguments to a kernel at every step, whereas the kernels here work on a
`Problem`, which holds the traced model and its data. `ProgramKernel` converts the one into the
other. `Chains`, in chains.py, is the estimator's own sampling loop. It builds the `Problem` itself
and calls `first_state` and `step` directly.
"""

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
from sharedparts.inference.gibbs.starts import Searches
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.reading.reader import refuse_params
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.precision import float64_is_on
from sharedparts.model.numerics.trees import take
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure
from sharedparts.model.validation import check_settings


class ProgramKernel(MCMCKernel):
    """An `MCMCKernel` whose steps depend on the model only through a `Problem`.

    The steps never call the model function, so different models can share compiled code. A subclass
    implements `check`, `first_state`, `step` and `sites`.

    Attributes:
        model: The NumPyro model.
        approximate: Whether the kernel only approximates the posterior.
        search_rounds: The most rounds of each chain's search for the best mode. None suits the size
            of the problem, and 0 turns the search off.
        searches: What the searches of the latest run met.
    """

    approximate = False
    # A step does not depend on these attributes, so equality ignores them.
    _not_compared: tuple[str, ...] = "_structure", "search_rounds", "searches"

    def __init__(self, model: Model, *, search_rounds: int | None = None) -> None:
        if search_rounds is not None:
            check_settings(0, whole=True, search_rounds=search_rounds)
        self.model, self.search_rounds, self.searches = model, search_rounds, Searches()
        # The structure of the model in the run that was started most recently.
        self._structure: Any = None

    @abstractmethod
    def check(self, structure: Structure) -> None:
        """Check that this sampler supports the model.

        Args:
            structure: What was read from the model about its sites and their conjugacy.

        Raises:
            UnsupportedModelError: If the sampler does not support the model.
        """

    @abstractmethod
    def first_state(self, key: PRNGKeyArray, problem: Problem, num_warmup: int, given: Draw) -> Any:
        """Build the initial state of one chain.

        Args:
            key: A JAX random key.
            problem: The model and its data.
            num_warmup: The number of warm-up iterations that will follow.
            given: Initial values by site name. It may be empty.

        Returns:
            The kernel's state before the first iteration.
        """

    @abstractmethod
    def step(self, problem: Problem, state: Any) -> Any:
        """Run one iteration of one chain, as a pure function.

        Args:
            problem: The model and its data.
            state: The chain's current state.

        Returns:
            The chain's next state.
        """

    @abstractmethod
    def sites(self, problem: Problem, sample: Draw) -> Draw:
        """Convert a sample to values of the model's sites.

        Args:
            problem: The model and its data.
            sample: The field of a state that `sample_field` names.

        Returns:
            The values of the latent and deterministic sites, by name.
        """

    def read(self, call: ModelCall) -> Structure:
        """Read the model's structure, and check that this sampler supports it.

        Args:
            call: The model with its arguments.

        Returns:
            The model's structure.
        """
        self.check(structure := read_structure(call))
        refuse_params(call)
        return structure

    def first_problem(self, call: ModelCall, structure: Structure) -> Problem:
        """Build the problem from which `init` starts the chains.

        Args:
            call: The model with its arguments.
            structure: The model's structure.

        Returns:
            The model and its data, as a `Problem`.
        """
        return read_problem(call, structure)

    def program_of(self, call: ModelCall) -> Program:
        """Choose the traced model and corpus that `MCMC` builds into its compiled loop.

        Args:
            call: The model with its arguments.

        Returns:
            The traced model, which holds the corpus.
        """
        return call.program

    def without_model(self) -> Self:
        """Copy the kernel without its model, for use as a cache key of compiled code.

        Returns:
            A copy that equals any other such copy with the same class and settings.
        """
        bare = copy.copy(self)
        bare.__dict__.update(vars(self), model=None, searches=None)
        return bare

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Draw | None,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> Any:
        """Start one chain or a batch of chains. `MCMC` calls this method.

        Args:
            rng_key: A JAX random key, or one key per chain.
            num_warmup: The number of warm-up iterations.
            init_params: Initial values by site name, or None.
            model_args: The model's positional arguments.
            model_kwargs: The model's keyword arguments.

        Returns:
            The initial state. With several keys, it has a leading axis of chains.
        """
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
            # `MCMC` cannot be stopped once it runs, so check the log density now. The paper's
            # conjugate model needs no check, because its log density is always finite.
            if not (problem.structure.conjugate or isinstance(key, jax.core.Tracer)):
                draw = sites_at(self.without_model(), problem, state)
                check_finite(call.program, jax.device_get(draw))
            return state

        keys = list(rng_key) if _is_batch(rng_key) else [rng_key]
        givens = [take(given, n) for n in range(len(keys))] if _is_batch(rng_key) else [given]
        # Whether there is a search depends only on the names of the given values.
        found = self.searches.starts(keys, problem, givens[0], self.search_rounds)
        states = [start(key, x | own) for key, x, own in zip(keys, found, givens, strict=True)]
        return jax.tree.map(lambda *x: jnp.stack(x), *states) if _is_batch(rng_key) else states[0]

    def sample(self, state: Any, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Any:
        """Advance one chain or a batch of chains by one iteration. `MCMC` calls this method.

        Args:
            state: The current state.
            model_args: The model's positional arguments.
            model_kwargs: The model's keyword arguments.

        Returns:
            The next state.
        """
        call = ModelCall(self.model, model_args, model_kwargs)
        structure = getattr(state, "structure", self._structure)
        # A run can be continued with other arguments, which may make a site non-conjugate.
        is_concrete = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(call.program))
        if is_concrete and self.read(call).steps != structure.steps:
            raise ValueError("The model's form has changed since this run began. Start a new run.")
        step = partial(self.step, self._embedded(call, structure))
        return jax.lax.map(step, state) if _is_batch(state.rng_key) else step(state)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[Draw], Draw]:
        """Make the function with which `MCMC` converts samples to values of sites.

        Args:
            model_args: The model's positional arguments.
            model_kwargs: The model's keyword arguments.

        Returns:
            A function from one sample to the values of the latent and deterministic sites.
        """
        call = ModelCall(self.model, model_args, model_kwargs)
        return lambda sample: self.sites(Problem(self.program_of(call), self._structure), sample)

    def _embedded(self, call: ModelCall, structure: Structure) -> Problem:
        """Build the problem behind an optimisation barrier.

        `MCMC` embeds the corpus as a constant. Without the barrier, XLA would spend seconds on
        constant folding.
        """
        return jax.lax.optimization_barrier(read_problem(call, structure, self.program_of(call)))

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._not_compared}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._settings() == self._settings()

    def __hash__(self) -> int:
        return hash((type(self), self.model))


@partial(run_rarely, static=(0,))
def sites_at(kernel: Any, problem: Problem, state: Any) -> Draw:
    """Return the values of the model's sites at a state of the kernel."""
    return kernel.sites(problem, getattr(state, kernel.sample_field))


def _is_batch(key: PRNGKeyArray) -> bool:
    """Return whether there is one key per chain, as under `chain_method="vectorized"`."""
    return jax.random.key_data(key).ndim > 1
