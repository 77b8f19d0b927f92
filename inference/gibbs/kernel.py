"""The base class of the Gibbs samplers, which turns a list of moves into an `MCMCKernel`."""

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
    """The state of a Gibbs chain between sweeps.

    It combines the fields of a sweep's `State` and `Info` in one tuple, so that `extra_fields` can
    name any of them. It holds no sufficient statistics. Those are recomputed from the assignments
    in each sweep, so that rounding errors cannot accumulate and a resumed run never uses stale
    priors.

    Attributes:
        draw: The value of each latent site.
        assignments: The part of each feature.
        reference_posterior: Gibbs/EM's posterior of the reference positions, or None for the exact
            samplers.
        log_joint: The log joint density after the latest sweep, as `Info` defines it.
        occupied_parts: The number of parts that have at least one feature.
        rng_key: The random key for the next sweep.
        tuning: The adapted parameters of the moves, keyed by each move's label.
        acceptance: Each move's mean acceptance probability since the warm-up.
        iteration: The number of sweeps since the warm-up ended. It is negative during the warm-up.
        structure: The structure of the model that the chain samples.
        shards: The features, if they are divided among devices. They are kept here because `MCMC`
            copies the model's arguments to every device, but leaves a state where it is.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    reference_posterior: ReferencePosterior | None
    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    rng_key: PRNGKeyArray
    tuning: dict[str, Any]
    acceptance: dict[str, Array]
    iteration: Int[Array, ""]
    structure: Structure
    shards: Shards | None = None


class GibbsKernel(ProgramKernel):
    """The base class of the Gibbs samplers. A subclass only has to define `moves`.

    The `init_params` of `MCMC.run` may hold `"assignments"`, values of any sites, or both.
    """

    sample_field = "draw"
    default_fields = ("draw", "log_joint", "occupied_parts")

    @abstractmethod
    def moves(self, structure: Structure) -> list[Move]:
        """List the moves of one sweep.

        Args:
            structure: The model's structure.

        Returns:
            The moves, in the order in which they are made.
        """

    def check(self, structure: Structure) -> None:
        if not structure.conjugate:
            raise self.refusal(structure)

    def refusal(self, structure: Structure) -> UnsupportedModelError:
        """Build the error for a model that this sampler does not support.

        Args:
            structure: The model's structure.

        Returns:
            An error that gives the reason, and names the samplers that can be used instead.
        """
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
        # A draw from an earlier run includes deterministic sites. Drop them, since they are
        # recomputed from the others.
        given = {x: given[x] for x in given.keys() - problem.program.of_kind("deterministic")}
        check_given(given, problem)
        state = self.start(key, problem, given)
        # Subtracting keeps the counter on the same devices as the rest of the state.
        return state._replace(
            iteration=state.iteration - np.int32(num_warmup), shards=problem.on_mesh
        )

    def start(self, key: PRNGKeyArray, problem: Problem, given: Draw) -> GibbsState:
        """Find a starting point and build a state from it.

        Args:
            key: A JAX random key.
            problem: The model and its data.
            given: Initial values of any sites, and perhaps of `"assignments"`.

        Returns:
            The initial state. Its `log_joint` is −∞ until the first sweep.
        """
        key, subkey = _two_keys(key)
        return _state_at(self.without_model(), problem, key, *first_draw(subkey, problem, given))

    def sites(self, problem: Problem, sample: Draw) -> Draw:
        return problem.program.with_deterministic(sample)

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        """Run one sweep, as a pure function.

        Args:
            problem: The model and its data.
            state: The chain's current state.

        Returns:
            The state after the sweep.
        """
        problem = dataclasses.replace(problem, on_mesh=state.shards)
        moves = self.moves(problem.structure)
        key, *keys = streams.split(state.rng_key, 1 + len(moves))
        # XLA removes this computation if the moves replace the statistics before reading them.
        statistics = problem.statistics(state.draw, state.assignments)
        before = State(
            state.draw,
            state.assignments,
            statistics,
            state.reference_posterior,
            state.tuning,
            adapting=state.iteration < 0,
            iteration=state.iteration,
        )
        after, info = run_sweep(moves, keys, problem, before)
        share = 1 / (jnp.maximum(state.iteration, 0) + 1.0)
        return state._replace(
            draw=after.draw,
            assignments=after.assignments,
            reference_posterior=after.reference_posterior,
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
        """Describe a state for NumPyro's progress bar.

        Args:
            state: The chain's current state.

        Returns:
            A line with the log joint density and the number of occupied parts.
        """
        return f"log joint {state.log_joint:.1f}, {state.occupied_parts} parts occupied"


_two_keys = run_rarely(lambda key: tuple(streams.split(key)))


@partial(run_rarely, static=(0,))
def _state_at(
    kernel: GibbsKernel, problem: Problem, key: PRNGKeyArray, draw: Draw, assignments: Array
) -> GibbsState:
    """Build a state at the given values, with each move's initial tuning."""
    state = State(draw, assignments, problem.statistics(draw, assignments), None, {}, True)
    moves, zero = kernel.moves(problem.structure), jnp.zeros((), jnp.int32)
    return GibbsState(
        draw,
        assignments,
        reference_posterior=None,
        log_joint=jnp.full((), -jnp.inf, float),
        occupied_parts=zero + problem.num_parts,
        rng_key=key,
        tuning={move.label: move.tuning(problem, state) for move in moves if move.tuning},
        acceptance={move.label: jnp.ones(()) for move in moves},
        iteration=zero,
        structure=problem.structure,
    )
