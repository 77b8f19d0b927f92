"""The building blocks of a Gibbs sampler: moves, their state, and the sweep that runs them.

A *move* updates some sites, or the assignments z of features to parts, in a way that leaves the
posterior invariant. A *sweep* makes each of a sampler's moves once, and is one MCMC iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from sharedparts.inference.conditionals import ReferencePosterior, collapsed_log_joint
from sharedparts.inference.density import difference, total
from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.moments import sum_by


class State(NamedTuple):
    """The state of a chain, which each move receives and returns.

    Attributes:
        draw: The value of each latent site of the model.
        assignments: The part z of each feature.
        statistics: The sufficient statistics of the assignments. A move that changes z must replace
            them.
        reference_posterior: The Gaussian posterior of each reference position, which Gibbs/EM
            maintains. It is None for the exact samplers.
        tuning: The adapted parameters of the moves, such as step sizes, keyed by each move's label.
        adapting: Whether the chain is in its warm-up. `tuning` must not change at any other time.
        iteration: The number of sweeps since the warm-up ended. It is negative during the warm-up.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    statistics: Statistics
    reference_posterior: ReferencePosterior | None
    tuning: dict[str, Any]
    adapting: ArrayLike
    iteration: ArrayLike = 0

    def metropolis(
        self, key: PRNGKeyArray, problem: Problem, proposal: Draw, correction: ArrayLike = 0.0
    ) -> tuple[State, Array]:
        """Make a Metropolis-Hastings test of a proposal, under the model's density given z.

        Args:
            key: A JAX random key.
            problem: The model and its data.
            proposal: The proposed values of some sites, by name.
            correction: The log of the Hastings ratio, including any Jacobian. It is zero for a
                symmetric proposal.

        Returns:
            The state after the test, and the probability with which the proposal was accepted.
        """
        new, old = (
            problem.log_terms(draw, self.assignments, self.statistics)
            for draw in (self.draw | proposal, self.draw)
        )
        probability = acceptance(total(difference(new, old)) + correction)
        accept = streams.uniform(key, ()) < probability
        chosen = {name: jnp.where(accept, x, self.draw[name]) for name, x in proposal.items()}
        return self.with_values(chosen), probability

    def with_values(self, values: Draw) -> State:
        """Return the state with new values for some sites."""
        return self._replace(draw=self.draw | values)


def acceptance(log_odds: Array) -> Array:
    """Convert a log Metropolis ratio to an acceptance probability. A NaN ratio gives 0."""
    return jnp.where(jnp.isnan(log_odds), 0, jnp.exp(jnp.minimum(log_odds, 0)))


class Info(NamedTuple):
    """Diagnostics of one sweep. They do not affect the chain.

    Attributes:
        log_joint: The log density of the words, positions, assignments and reference positions,
            with the conjugate parameters integrated out. For a model that is not conjugate, it is
            the joint log density of the data, the assignments and all sites.
        occupied_parts: The number of parts that have at least one feature.
        acceptance: The acceptance probability of each move, keyed by its label.
    """

    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    acceptance: dict[str, Array]


@dataclass(frozen=True)
class Move:
    """One update within a Gibbs sweep, which must leave the posterior invariant.

    Pass your own moves to `BlockedGibbs`. The manual's page on architecture has an example.

    Attributes:
        name: A short description, which `describe_moves` shows.
        sites: The names of the sites that the move changes.
        update: A pure JAX function `update(key, problem, state)`. It returns the new state and the
            acceptance probability, which is 1 for a draw from a full conditional.
        replaces: Whether the move replaces the built-in moves of its sites. `BlockedGibbs` drops a
            built-in move only if all of that move's sites are replaced.
        tuning: For a move that adapts, a function `tuning(problem, state)` that returns the initial
            value of `state.tuning[move.label]`. The move may change that value only while
            `state.adapting` is true.
        mode: For a built-in move, a function `mode(problem, state)` that returns the conditional
            mode of its sites, for the starting point and the point estimate.

    Example:
        Add a random-walk Metropolis update of the part means::

            def jitter(key, problem, state):
                noise_key, test_key = jax.random.split(key)
                means = state.draw["part_mean"]
                proposal = means + 0.01 * jax.random.normal(noise_key, means.shape)
                return state.metropolis(test_key, problem, {"part_mean": proposal})


            kernel = BlockedGibbs(shared_parts, moves=[Move("jitter", ["part_mean"], jitter)])
    """

    name: str
    sites: tuple[str, ...]
    update: Callable[[PRNGKeyArray, Problem, State], tuple[State, ArrayLike]]
    _: KW_ONLY
    replaces: bool = False
    tuning: Callable[[Problem, State], Any] | None = None
    mode: Callable[[Problem, State], Draw] | None = None

    def __post_init__(self) -> None:
        sites = (self.sites,) if isinstance(self.sites, str) else tuple(self.sites)
        object.__setattr__(self, "sites", sites)

    @property
    def label(self) -> str:
        """The move's name and sites as one string, which is its key in `state.tuning`."""
        return label_of(self.name, self.sites)


def label_of(name: str, sites: Sequence[str]) -> str:
    """Return the key of a move in `state.tuning` and in the acceptance rates."""
    return f"{name}: {', '.join(sites)}"


def run_sweep(
    moves: Sequence[Move], keys: Sequence[PRNGKeyArray], problem: Problem, state: State
) -> tuple[State, Info]:
    """Make each move in turn with its own key, and return the new state and its diagnostics."""
    rates = {}
    for move, key in zip(moves, keys, strict=True):
        state, accepted = move.update(key, problem, state)
        rates[move.label] = jnp.mean(jnp.asarray(accepted, float))
    if problem.structure.conjugate:
        log_joint = collapsed_log_joint(problem, state.statistics, state.draw)
    else:
        log_joint = total(problem.log_terms(state.draw, state.assignments, state.statistics))
        # Adding zero times the mixture weights makes the log joint NaN if any weight is NaN.
        log_joint += 0 * problem.mixture(state.draw).shares().values.sum()
    used = state.statistics.counts[:, problem.structure.part_span]
    occupied = sum_by(used, problem.image_bank, problem.num_banks) > 0
    return state, Info(log_joint, occupied.sum(dtype=jnp.int32), rates)
