"""From a list of moves to an `MCMCKernel`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.adapter import for_each_chain, start_each_chain
from sharedparts.inference.conditionals import Belief
from sharedparts.inference.gibbs.estimates import first_draw
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import UnsupportedModelError, read_structure
from sharedparts.inference.start.first_assignments import check_given
from sharedparts.inference.sweep import Move, State, run_sweep
from sharedparts.model.call import Draw, Model, ModelCall, deterministic_values
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.precision import warn_if_too_coarse
from sharedparts.model.structure import Structure


class GibbsState(NamedTuple):
    """A sweep's `State` and `Info` side by side, since `extra_fields` names fields of one tuple.

    It holds no statistics. They are rebuilt from z at each sweep, so rounding errors cannot pile
    up, and a resumed run never sees stale priors.

    Attributes:
        acceptance: Each move's mean acceptance probability since the warm-up.
        iteration: How many sweeps have followed the warm-up. It is negative within that.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    belief: Belief | None
    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    rng_key: PRNGKeyArray
    tuning: dict[str, Any]
    acceptance: dict[str, Array]
    iteration: Int[Array, ""]
    structure: Structure


class GibbsKernel(MCMCKernel):
    """A sampler is a subclass that chooses its `moves`.

    `init_params`, if given, holds `"assignments"`, values of any sites, or both.
    """

    sample_field = "draw"
    default_fields = ("draw", "log_joint", "occupied_parts")
    approximate = False

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def moves(self, structure: Structure) -> list[Move]:
        """The moves of one sweep, in order."""

    def read(self, call: ModelCall) -> Structure:
        """The model's structure, if this sampler is right for it."""
        structure = read_structure(call)
        if not structure.conjugate:
            raise self.refusal(structure)
        return structure

    def refusal(self, structure: Structure) -> UnsupportedModelError:
        advice = 'Use BlockedGibbs, or inference="blocked".'
        if not structure.observes:
            advice = (
                "NUTS and SVI can run it. So can BlockedGibbs, once it is written with observe."
            )
        elif not structure.has_estimates:
            advice = "NUTS and SVI can run it."
        return UnsupportedModelError(
            f"{type(self).__name__} cannot sample this model: {structure.edit}. {advice}"
        )

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        """The first state. Its log joint is −∞ until the first sweep."""
        key, subkey = jax.random.split(key)
        draw, assignments = first_draw(subkey, problem, given)
        moves, zero = self.moves(problem.structure), jnp.zeros((), jnp.int32)
        tuning = {}
        if any(move.tuning for move in moves):
            tuning = _first_tuning(self, problem, draw, assignments)
        acceptance = {move.label: jnp.zeros(()) for move in moves}
        log_joint, occupied = jnp.full((), -jnp.inf, float), zero + problem.num_parts
        return GibbsState(
            draw,
            assignments,
            None,
            log_joint,
            occupied,
            key,
            tuning,
            acceptance,
            zero,
            problem.structure,
        )

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        """One sweep, as a pure function."""
        moves = self.moves(problem.structure)
        key, *keys = streams.split(state.rng_key, 1 + len(moves))
        # Unless the first move uses these statistics, they are never computed.
        statistics = problem.statistics(state.draw, state.assignments)
        before = State(
            state.draw,
            state.assignments,
            statistics,
            state.belief,
            state.tuning,
            state.iteration < 0,
        )
        after, info = run_sweep(moves, keys, problem, before)
        share = 1 / (jnp.maximum(state.iteration, 0) + 1.0)
        return state._replace(
            draw=after.draw,
            assignments=after.assignments,
            belief=after.belief,
            tuning=after.tuning,
            log_joint=info.log_joint,
            occupied_parts=info.occupied_parts,
            acceptance={
                label: (mean + share * (info.acceptance[label] - mean)).astype(mean.dtype)
                for label, mean in state.acceptance.items()
            },
            iteration=state.iteration + 1,
            rng_key=key,
        )

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Draw | None,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> GibbsState:
        call = ModelCall(self.model, model_args, model_kwargs).pinned()
        problem = read_problem(call, self.read(call))
        warn_if_too_coarse(call.corpus.positions, call.corpus.spread)

        def start(key: PRNGKeyArray, given: Draw) -> GibbsState:
            check_given(given, problem)
            return self.start(key, problem, given)._replace(iteration=jnp.int32(-num_warmup))

        given = {name: jnp.asarray(value) for name, value in (init_params or {}).items()}
        return start_each_chain(start, rng_key, given)

    def sample(
        self, state: GibbsState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> GibbsState:
        call = ModelCall(self.model, model_args, model_kwargs).pinned()
        step = partial(self.step, read_problem(call, state.structure))
        return for_each_chain(step, state, state.rng_key)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[Draw], Draw]:
        call = ModelCall(self.model, model_args, model_kwargs)
        return lambda draw: draw | deterministic_values(call, draw)

    def get_diagnostics_str(self, state: GibbsState) -> str:
        return f"log joint {state.log_joint:.1f}, {state.occupied_parts} parts occupied"

    # Kernels with equal settings share compiled code.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.model))


@jax.jit(static_argnums=0)
def _first_tuning(
    kernel: GibbsKernel, problem: Problem, draw: Draw, assignments: Array
) -> dict[str, Any]:
    state = State(draw, assignments, problem.statistics(draw, assignments), None, {}, True)
    moves = kernel.moves(problem.structure)
    return {move.label: move.tuning(problem, state) for move in moves if move.tuning}
