"""From a list of moves to an `MCMCKernel`."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.adapter import ProgramKernel
from sharedparts.inference.conditionals import ReferencePosterior
from sharedparts.inference.gibbs.estimates import first_draw
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.inference.shards import Shards
from sharedparts.inference.start.first_assignments import check_given
from sharedparts.inference.sweep import Move, State, run_sweep
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.structure import Structure


class GibbsState(NamedTuple):
    """A sweep's `State` and `Info` side by side, since `extra_fields` names fields of one tuple.

    It holds no statistics. They are rebuilt from z at each sweep, so rounding errors cannot pile
    up, and a resumed run never sees stale priors.

    Attributes:
        acceptance: Each move's mean acceptance probability since the warm-up.
        iteration: How many sweeps have followed the warm-up. It is negative within that.
        shards: On a mesh, the features. `MCMC` would copy its arguments to every device, but it
            leaves a state where it is.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    belief: ReferencePosterior | None
    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    rng_key: PRNGKeyArray
    tuning: dict[str, Any]
    acceptance: dict[str, Array]
    iteration: Int[Array, ""]
    structure: Structure
    shards: Shards | None = None


class GibbsKernel(ProgramKernel):
    """A sampler is a subclass that chooses its `moves`.

    `init_params`, if given, holds `"assignments"`, values of any sites, or both.
    """

    sample_field = "draw"
    default_fields = ("draw", "log_joint", "occupied_parts")

    @abstractmethod
    def moves(self, structure: Structure) -> list[Move]:
        """The moves of one sweep, in order."""

    def check(self, structure: Structure) -> None:
        if not structure.conjugate:
            raise self.refusal(structure)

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

    def first_state(
        self, key: PRNGKeyArray, problem: Problem, num_warmup: int, given: Draw
    ) -> GibbsState:
        # A draw of an earlier run also holds the deterministic sites, which follow from the others.
        given = {x: given[x] for x in given.keys() - problem.program.of_kind("deterministic")}
        check_given(given, problem)
        return self.start(key, problem, given)._replace(
            iteration=jnp.asarray(np.int32(-num_warmup)), shards=problem.on_mesh
        )

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        """The first state. Its log joint is −∞ until the first sweep."""
        key, subkey = _two_keys(key)
        return _state_at(self.without_model(), problem, key, *first_draw(subkey, problem, given))

    def sites(self, problem: Problem, sample: Draw) -> Draw:
        return problem.program.with_deterministic(sample)

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        """One sweep, as a pure function."""
        problem = dataclasses.replace(problem, on_mesh=state.shards)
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

    def get_diagnostics_str(self, state: GibbsState) -> str:
        return f"log joint {state.log_joint:.1f}, {state.occupied_parts} parts occupied"


_two_keys = run_rarely(lambda key: tuple(streams.split(key)))


@partial(run_rarely, static=(0,))
def _state_at(
    kernel: GibbsKernel, problem: Problem, key: PRNGKeyArray, draw: Draw, assignments: Array
) -> GibbsState:
    state = State(draw, assignments, problem.statistics(draw, assignments), None, {}, True)
    moves, zero = kernel.moves(problem.structure), jnp.zeros((), jnp.int32)
    return GibbsState(
        draw,
        assignments,
        belief=None,
        log_joint=jnp.full((), -jnp.inf, float),
        occupied_parts=zero + problem.num_parts,
        rng_key=key,
        tuning={move.label: move.tuning(problem, state) for move in moves if move.tuning},
        acceptance={move.label: jnp.ones(()) for move in moves},
        iteration=zero,
        structure=problem.structure,
    )
