"""Driving any `MCMCKernel` in jitted chunks, with one thread a chain.

`MCMC` compiles anew at every run and cannot pause. This loop gives the same draws, and serves
progress bars, checkpoints and time budgets.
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
from sharedparts.model.numerics.plane import stacked
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.structure import Structure

_SECONDS_PER_CHUNK = 0.5
_LONGEST_CHUNK, _CHUNK_BYTES = 200, 2**23
# Past this many features × parts, one NUTS trajectory can overrun a time budget by many seconds.
_SLOW_GRADIENT = 200_000
_DENSITIES = {"log_joint", "potential_energy", "loss"}


class Chains:
    """Chains that have been started, or resumed from a `History`, and compiled."""

    def __init__(
        self,
        algorithm: str,
        call: ModelCall,
        structure: Structure,
        plan: Plan,
        seed: int,
        history: History | None = None,
        time_budget: float | None = None,
        announce: Callable[[str], object] = str,
        given: Draw | None = None,
    ) -> None:
        """`announce` is told of each stage of the wait. Every chain starts at what is `given`."""
        began = time.perf_counter()
        self.plan, self._time_budget, self._deadline = plan, time_budget, np.inf
        self.kernel = algorithms()[algorithm](call.model)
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
            self._states = self._start(call, seed, history, given)
            # A subclass or a foreign kernel may rely on its own `sample`, and on its model.
            self._stepper = (
                self.kernel.without_model()
                if _is_ours(self.kernel)
                else _Foreign(self.kernel, call)
            )
            announce("Compiling the sampler")
            self._capacity = _capacity(self._stepper, self._states[0])
            _, draws, stats = self._advance(self._states[0], 0)
        self.history = history or History.empty(plan, draws, stats, self.float64)
        self.set_up_seconds, self.sampling_seconds = time.perf_counter() - began, 0.0

    @property
    def finished(self) -> bool:
        return self.history.iteration >= self.plan.num_iterations

    def rounds(self) -> Iterator[int]:
        """Advance all chains in step, and yield the iteration reached after each chunk."""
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
                if self._out_of_time():  # The kernel may have broken off, so the chunk is void.
                    return
                states, draws, stats = zip(*results, strict=True)
                for state, found in zip(states, stats, strict=True):
                    self._check_finite(state, found)
                history = history.plus(self.plan, draws, stats)
                if self.plan.averages and history.iteration > self.plan.num_warmup:
                    corpus = jax.device_get(self._problem.corpus)
                    history = history.plus_to_sums(
                        with_origin_fixed(
                            self._snapshot(states)[1], self._problem.structure, corpus
                        )
                    )
                elif self.plan.keeps_estimate(history.iteration):
                    history = history.plus_estimates(self._snapshot(states)[1])
                # Set together and last, so that an interrupt finds them in agreement.
                self._states, self.history = states, history
                yield history.iteration
                wanted = count * _SECONDS_PER_CHUNK / seconds
                count = int(np.clip(wanted, 1, min(2 * count, self._capacity)))

    def snapshot(self) -> tuple[np.ndarray | None, Draw]:
        """Each chain's present assignments and Θ̂."""
        return self._snapshot(self._states)

    def present_draws(self) -> Draw:
        """Each chain's latest draw."""
        with precision(self.float64):
            return stacked([sites_at(self._stepper, self._problem, x) for x in self._states])

    def last_states(self) -> Any:
        """The kernel's state, with a leading axis of chains."""
        return stacked(self._states)

    def resumable(self) -> History:
        """The history, with the states from which to go on."""
        return self.history._replace(state=_named(self.last_states()))

    def _out_of_time(self) -> bool:
        return time.perf_counter() > self._deadline

    def _check_finite(self, state: Any, stats: Draw) -> None:
        """The sampler's own figure says when to look for a term that is not finite."""
        if not all(np.isfinite(stats[name][-1]) for name in stats.keys() & _DENSITIES):
            with precision(self.float64):
                draw = sites_at(self._stepper, self._problem, state)
                check_finite(self._problem.program, draw)

    def _start(
        self, call: ModelCall, seed: int, history: History | None, given: Draw | None
    ) -> Any:
        def start(key: jax.Array) -> Any:
            kernel, num_warmup = self.kernel, self.plan.num_warmup
            if not _is_ours(kernel):
                return jax.device_get(kernel.init(key, num_warmup, given, call.args, call.kwargs))
            kernel.check(self._problem.structure)
            return jax.device_get(kernel.first_state(key, self._problem, num_warmup, given or {}))

        key, chains = jax.random.PRNGKey(seed), range(self.plan.num_chains)
        if history is None:  # The keys are those that MCMC would use.
            return list(map(start, jax.random.split(key, len(chains)) if chains[1:] else [key]))
        like = start(key)
        # What a sweep only reports is not saved, and neither is the tuning of a move that the
        # run's release did not have. Those begin as they would in a new run.
        saved = {name: np.stack([leaf] * len(chains)) for name, leaf in _named(like).items()}
        for name in saved.keys() & history.state.keys():
            if not name.startswith("tuning") or history.state[name].shape == saved[name].shape:
                saved[name] = history.state[name]
        leaves = [[values[chain] for values in saved.values()] for chain in chains]
        return [jax.tree.unflatten(jax.tree.structure(like), each) for each in leaves]

    def _advance(self, state: Any, count: int) -> tuple[Any, Draw, Draw]:
        with precision(self.float64):  # The setting belongs to the thread.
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
    """The state after some steps of a kernel without its model, and what `_chunk` recorded."""
    # A gradient method does many times a sweep's work, and is always worth optimising.
    size = work_of(problem.corpus, problem.structure) if isinstance(kernel, GibbsKernel) else np.inf
    return _chunk(kernel, _capacity(kernel, state), problem, state, count, size=size)


def work_of(corpus: Corpus, structure: Structure) -> int:
    """Roughly what a sweep costs."""
    return corpus.num_features * (structure.num_parts + corpus.num_entries)


def _capacity(kernel: Any, state: Any) -> int:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(getattr(state, kernel.sample_field)))
    return int(np.clip(_CHUNK_BYTES // size, 1, _LONGEST_CHUNK))


def _is_ours(kernel: MCMCKernel) -> bool:
    return isinstance(kernel, ProgramKernel) and type(kernel).__module__.startswith("sharedparts.")


class _Foreign:
    """Gives any `MCMCKernel` the two methods of ours that are compiled."""

    def __init__(self, kernel: MCMCKernel, call: ModelCall) -> None:
        self.kernel, self.call = kernel, call
        self.sample_field, self.default_fields = kernel.sample_field, kernel.default_fields

    def step(self, problem: Problem, state: Any) -> Any:
        call = self.call.with_corpus(problem.corpus)
        return self.kernel.sample(state, call.args, call.kwargs)

    def sites(self, problem: Problem, sample: Draw) -> Draw:
        call = self.call.with_corpus(problem.corpus)
        return self.kernel.postprocess_fn(call.args, call.kwargs)(sample)


@partial(compiled, static=(0, 1), is_long=True)
def _chunk(
    kernel: ProgramKernel | _Foreign, capacity: int, problem: Problem, state: Any, count: int
) -> Any:
    """`count` steps, whose draws and statistics fill the first rows of buffers of one size."""
    fields = [name for name in kernel.default_fields if name != kernel.sample_field]
    fields += ["adapt_state.step_size"] * hasattr(getattr(state, "adapt_state", 0), "step_size")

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
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
