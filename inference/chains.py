"""The estimator's sampling loop, which runs any `MCMCKernel` with one thread per chain.

NumPyro's `MCMC` compiles again at every run and cannot pause. This loop gives the same draws, but
runs the chains in *chunks*: compiled runs of several iterations that take about half a second.
Between chunks, the caller can update a progress bar, save a checkpoint or stop at a time budget.
Large tables of word probabilities are rounded in the record of the draws, but not in the chain
itself.

Below, Θ̂ is the point estimate of the parameters given the assignments (see gibbs/estimates.py).
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.adapter import ProgramKernel, sites_at
from sharedparts.inference.finiteness import check_finite
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.history import History, Plan, coarsened
from sharedparts.inference.posterior.alignment import with_origin_fixed
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.registry import algorithms
from sharedparts.inference.snapshots import snapshot
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.numerics.trees import stacked
from sharedparts.model.structure import Structure

_SECONDS_PER_CHUNK = 0.5
_LONGEST_CHUNK, _CHUNK_BYTES = 200, 2**23
# If `work_of` exceeds this, one NUTS trajectory can overrun a time budget by many seconds.
_SLOW_GRADIENT = 200_000
_DENSITIES = {"log_joint", "potential_energy", "loss"}


class Chains:
    """A set of compiled chains, either newly started or resumed from a `History`.

    Attributes:
        plan: The length of the run, and what to keep of it.
        kernel: The sampler.
        history: Everything that has been kept of the run so far.
        float64: Whether the chains run in double precision.
        set_up_seconds: The time spent on finding a starting point and compiling.
        sampling_seconds: The time spent on sampling since the set-up.
    """

    def __init__(
        self,
        algorithm: str,
        call: ModelCall,
        structure: Structure,
        plan: Plan,
        seed: int,
        history: History | None = None,
        time_budget: float | None = None,
        announce: Callable[[str], object] = lambda message: None,
        given: Draw | None = None,
        search_rounds: int | None = None,
    ) -> None:
        """Start or resume the chains, and compile the sampler.

        Args:
            algorithm: The name of a registered algorithm.
            call: The model with its arguments.
            structure: The model's structure.
            plan: The length of the run, and what to keep of it.
            seed: The random seed.
            history: An earlier run to resume, or None for a new run.
            time_budget: The most seconds to spend on sampling, or None for no limit.
            announce: A function that receives a message at each stage of the set-up.
            given: Initial values by site name, which every chain uses. They are in the form that
                the kernel's `init_params` takes.
            search_rounds: The most rounds of each chain's search, or None for the kernel's own.
        """
        began = time.perf_counter()
        self.plan, self._time_budget, self._deadline = plan, time_budget, np.inf
        self.kernel = algorithms()[algorithm](call.model)
        if search_rounds and not isinstance(self.kernel, ProgramKernel):
            raise ValueError(f"{algorithm} chooses its own start, so leave search_rounds out.")
        corpus = call.corpus
        is_slow = work_of(corpus, structure) > _SLOW_GRADIENT
        if time_budget is not None and hasattr(self.kernel, "out_of_time") and is_slow:
            self.kernel.out_of_time = self._out_of_time
        self.float64 = history.float64 if history else float64_is_on()
        self.float64 |= getattr(self.kernel, "needs_float64", False)
        self.float64 |= corpus.needs_float64()
        with precision(self.float64):
            announce("Finding a starting point")
            self._problem = read_problem(call, structure)
            self._states, search = self._start(call, seed, history, given, search_rounds, announce)
            # A user's subclass or a third-party kernel may rely on its own `sample` method and on
            # its model, so it is called through NumPyro's interface.
            self._stepper = (
                self.kernel.without_model()
                if _is_ours(self.kernel)
                else _Foreign(self.kernel, call)
            )
            announce("Compiling the sampler")
            self._capacity = _capacity(self._stepper, self._states[0])
            # A chunk of no iterations compiles the loop, and shows the shapes of its results.
            _, draws, stats = self._advance(self._states[0], count=0)
        self.history = history or History.empty(plan, draws, stats, self.float64, search)
        self.set_up_seconds, self.sampling_seconds = time.perf_counter() - began, 0.0

    @property
    def finished(self) -> bool:
        """Whether all planned iterations have been run."""
        return self.history.iteration >= self.plan.num_iterations

    def rounds(self) -> Iterator[int]:
        """Advance all chains together, and yield the iteration reached after each chunk."""
        count = 1
        with ThreadPoolExecutor(min(self.plan.num_chains, joblib.cpu_count())) as pool:
            while not self.finished:
                history, began = self.history, time.perf_counter()
                if self._time_budget is not None:
                    self._deadline = began + self._time_budget - self.sampling_seconds
                count = min(count, self.plan.next_stop(history.iteration) - history.iteration)
                results = list(pool.map(partial(self._advance, count=count), self._states))
                seconds = time.perf_counter() - began
                self.sampling_seconds += seconds
                # A chunk that ends after the deadline is discarded. NUTS may have cut a trajectory
                # short, and in a comparison no sampler may profit from overrunning its budget.
                if self._out_of_time():
                    return
                states, draws, stats = zip(*results, strict=True)
                for state, found in zip(states, stats, strict=True):
                    self._check_finite(state, found)
                history = history.plus(self.plan, draws, stats)
                if self.plan.averages and history.iteration > self.plan.num_warmup:
                    # The origin drifts between iterations, so it is fixed before averaging.
                    # Estimates that are kept separately have theirs fixed later, together with the
                    # draws.
                    corpus = jax.device_get(self._problem.corpus)
                    history = history.plus_to_sums(
                        with_origin_fixed(
                            self._snapshot(states)[1], self._problem.structure, corpus
                        )
                    )
                elif self.plan.keeps_estimate(history.iteration):
                    history = history.plus_estimates(self._snapshot(states)[1])
                # Assign both at once and last, so that they agree after a keyboard interrupt.
                self._states, self.history = states, history
                yield history.iteration
                wanted = count * _SECONDS_PER_CHUNK / seconds
                count = int(np.clip(wanted, 1, min(2 * count, self._capacity)))

    def snapshot(self) -> tuple[np.ndarray | None, Draw]:
        """Return each chain's current assignments and point estimate Θ̂."""
        return self._snapshot(self._states)

    def current_draws(self) -> Draw:
        """Return each chain's latest draw."""
        with precision(self.float64):
            return stacked([sites_at(self._stepper, self._problem, x) for x in self._states])

    def last_states(self) -> Any:
        """Return the kernel's latest state, with a leading axis of chains."""
        return stacked(self._states)

    def resumable(self) -> History:
        """Return the history, including the states that are needed to resume the run."""
        return self.history._replace(state=_named(self.last_states()))

    def _out_of_time(self) -> bool:
        return time.perf_counter() > self._deadline

    def _check_finite(self, state: Any, stats: Draw) -> None:
        """If the sampler's own log density is not finite, find and report the site at fault."""
        if not all(np.isfinite(stats[name][-1]) for name in stats.keys() & _DENSITIES):
            with precision(self.float64):
                draw = sites_at(self._stepper, self._problem, state)
                check_finite(self._problem.program, draw)

    def _start(
        self,
        call: ModelCall,
        seed: int,
        history: History | None,
        given: Draw | None,
        search_rounds: int | None,
        announce: Callable[[str], object],
    ) -> tuple[Any, Draw]:
        """Return one state per chain, new or as saved in `history`, and the searches' record."""
        kernel, problem, chains = self.kernel, self._problem, range(self.plan.num_chains)

        def start(key: jax.Array, given: Draw | None) -> Any:
            if _is_ours(kernel):
                return jax.device_get(kernel.first_state(key, problem, self.plan.num_warmup, given))
            state = kernel.init(key, self.plan.num_warmup, given or None, call.args, call.kwargs)
            return jax.device_get(state)

        # Use the same keys as `MCMC` would, so that the draws are the same.
        key, given = jax.random.PRNGKey(seed), given or {}
        keys = list(jax.random.split(key, len(chains))) if len(chains) > 1 else [key]
        starts, search = [given] * len(keys), {}
        if isinstance(kernel, ProgramKernel):
            kernel.check(problem.structure)
            rounds = kernel.search_rounds if search_rounds is None else search_rounds
            starts = kernel.searches.starts(
                keys, problem, given, 0 if history else rounds, announce
            )
            search = kernel.searches.record(len(keys))
            kernel.search_rounds = 0  # A subclass starts through `init`, which would search again.
        if history is None:
            return list(map(start, keys, starts)), search
        # Begin with a new state, and overwrite each field that `history` has. A history that was
        # read from a file lacks fields such as `log_joint`, which the next sweep replaces. If an
        # earlier release wrote the file, it may also lack the tuning of a move that has changed
        # since. That move then keeps its initial tuning, which is valid but may be less efficient.
        like = start(key, given)
        saved = {name: np.stack([leaf] * len(chains)) for name, leaf in _named(like).items()}
        for name in saved.keys() & history.state.keys():
            is_outdated = (
                name.startswith("tuning") and history.state[name].shape != saved[name].shape
            )
            if not is_outdated:
                saved[name] = history.state[name]
        leaves = [[values[chain] for values in saved.values()] for chain in chains]
        return [jax.tree.unflatten(jax.tree.structure(like), each) for each in leaves], search

    def _advance(self, state: Any, count: int) -> tuple[Any, Draw, Draw]:
        """Run `count` iterations of one chain, and return its state, draws and statistics."""
        # JAX's precision setting is local to each thread.
        with precision(self.float64):
            state, made = advanced(self._stepper, self._problem, state, count)
        draws, stats = jax.tree.map(lambda values: np.asarray(values)[:count], made)
        if (words := self._problem.structure.roles.get("word_probs")) in draws:
            draws[words] = coarsened(draws[words])
        return state, draws, stats

    def _snapshot(self, states: Any) -> tuple[np.ndarray | None, Draw]:
        with precision(self.float64):
            found = [snapshot(self._problem, x, partial(sites_at, self._stepper)) for x in states]
        return stacked(jax.device_get(found))


def advanced(kernel: Any, problem: Problem, state: Any, count: int) -> tuple[Any, Any]:
    """Run `count` iterations of a kernel that has been stripped of its model.

    Returns:
        The new state, and the buffers of draws and sampler statistics that `_chunk` filled.
    """
    # The decorator `compiled` takes `size`, and decides by it whether optimising the code is worth
    # its time. For a gradient method it always is, because one iteration does many times the work
    # of a Gibbs sweep.
    size = work_of(problem.corpus, problem.structure) if isinstance(kernel, GibbsKernel) else np.inf
    return _chunk(kernel, _capacity(kernel, state), problem, state, count, size=size)


def work_of(corpus: Corpus, structure: Structure) -> int:
    """Estimate the cost of a sweep as features × (parts + entries per descriptor).

    Integrating out each image's own weights makes it about three times as high.
    """
    return (
        corpus.num_features
        * (structure.num_parts + corpus.num_entries)
        * (3 if structure.urn else 1)
    )


def _capacity(kernel: Any, state: Any) -> int:
    """Return the most iterations that a chunk may have, given the memory that a draw takes."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(getattr(state, kernel.sample_field)))
    return int(np.clip(_CHUNK_BYTES // size, 1, _LONGEST_CHUNK))


def _is_ours(kernel: MCMCKernel) -> bool:
    """Return whether the kernel's class is defined in this package."""
    return isinstance(kernel, ProgramKernel) and type(kernel).__module__.startswith("sharedparts.")


class _Foreign:
    """Wraps any `MCMCKernel` in the `step` and `sites` methods that `_chunk` calls."""

    def __init__(self, kernel: MCMCKernel, call: ModelCall) -> None:
        self.kernel, self.call = kernel, call
        self.sample_field, self.default_fields = kernel.sample_field, kernel.default_fields

    def step(self, problem: Problem, state: Any) -> Any:
        call = self.call.with_corpus(problem.corpus)
        return self.kernel.sample(state, call.args, call.kwargs)

    def sites(self, problem: Problem, sample: Draw) -> Draw:
        call = self.call.with_corpus(problem.corpus)
        return self.kernel.postprocess_fn(call.args, call.kwargs)(sample)


@partial(compiled, static=(0, 1))
def _chunk(
    kernel: ProgramKernel | _Foreign, capacity: int, problem: Problem, state: Any, count: int
) -> Any:
    """Run `count` iterations, and record the draw and the scalar statistics of each.

    The records fill the first `count` rows of buffers that always have `capacity` rows, so chunks
    of different lengths share their compiled code.
    """
    fields = [name for name in kernel.default_fields if name != kernel.sample_field]
    if hasattr(getattr(state, "adapt_state", None), "step_size"):  # NUTS has a step size.
        fields.append("adapt_state.step_size")

    def observe(state: Any) -> tuple[Draw, Draw]:
        draw = kernel.sites(problem, getattr(state, kernel.sample_field))
        stats = {name: attrgetter(name)(state) for name in fields}
        return draw, {name: x for name, x in stats.items() if getattr(x, "shape", None) == ()}

    def step(row: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        state = kernel.step(problem, carry[0])
        return state, jax.tree.map(lambda rows, x: rows.at[row].set(x), carry[1], observe(state))

    buffers = jax.tree.map(
        lambda like: jnp.zeros((capacity, *like.shape), like.dtype), jax.eval_shape(observe, state)
    )
    return jax.lax.fori_loop(0, count, step, (state, buffers))


def _named(state: Any) -> Draw:
    """Flatten a state into a dictionary of arrays, keyed by their dotted paths."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
