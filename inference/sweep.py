"""A sweep is a list of moves. Each changes the state, and leaves the posterior as it is."""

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
    """What passes from move to move.

    Attributes:
        draw: The value of each latent site of the model.
        assignments: The part z of each feature.
        statistics: Those of the assignments. A move that changes z must replace them.
        belief: Gibbs/EM's Gaussian over each reference position. None for the exact samplers.
        tuning: What moves have adapted, by their labels.
        adapting: Whether this is the warm-up, the only time at which `tuning` may change.
    """

    draw: Draw
    assignments: Int[Array, " feature"]
    statistics: Statistics
    belief: ReferencePosterior | None
    tuning: dict[str, Any]
    adapting: ArrayLike

    def metropolis(
        self, key: PRNGKeyArray, problem: Problem, proposal: Draw, correction: ArrayLike = 0.0
    ) -> tuple[State, Array]:
        """Accept or reject new values of some sites, under the model's density given z.

        `correction` is the log of the Hastings ratio, with any Jacobian.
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
        """The state with new values of some sites."""
        return self._replace(draw=self.draw | values)


def acceptance(log_odds: Array) -> Array:
    return jnp.where(jnp.isnan(log_odds), 0, jnp.exp(jnp.minimum(log_odds, 0)))


class Info(NamedTuple):
    """What a sweep reports. No move reads it.

    Attributes:
        log_joint: log p(w, x, z, r), with the conjugate parameters integrated out. For an edited
            model it is the density of z and all sites.
        occupied_parts: How many parts have a feature.
        acceptance: The acceptance probability of each move, by its label.
    """

    log_joint: Float[Array, ""]
    occupied_parts: Int[Array, ""]
    acceptance: dict[str, Array]


@dataclass(frozen=True)
class Move:
    """One step of a Gibbs sweep. docs/architecture.md shows how to write one.

    Attributes:
        name: What it does, for the table of moves.
        sites: The sites that it changes.
        update: A pure JAX function of a key, the problem and the state. It returns the new state
            and its acceptance probability, which is 1 for a draw from a conditional.
        replaces: Whether, passed to `BlockedGibbs`, it ousts the usual moves of these sites alone.
        tuning: Gives its first entry in `state.tuning`, if it adapts.
        mode: Gives the draw with its sites at their conditional mode, for the start and for Θ̂.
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
        return label_of(self.name, self.sites)


def label_of(name: str, sites: Sequence[str]) -> str:
    """A move's key in `state.tuning` and in the acceptance rates."""
    return f"{name}: {', '.join(sites)}"


def run_sweep(
    moves: Sequence[Move], keys: Sequence[PRNGKeyArray], problem: Problem, state: State
) -> tuple[State, Info]:
    """Make each move in turn, with a key of its own."""
    rates = {}
    for move, key in zip(moves, keys, strict=True):
        state, accepted = move.update(key, problem, state)
        rates[move.label] = jnp.mean(jnp.asarray(accepted, float))
    if problem.structure.conjugate:
        log_joint = collapsed_log_joint(problem, state.statistics, state.draw)
    else:
        log_joint = total(problem.log_terms(state.draw, state.assignments, state.statistics))
        log_joint += 0 * problem.mixture(state.draw).shares().values.sum()  # NaN, if they are.
    used = state.statistics.counts[:, problem.structure.part_span]
    occupied = sum_by(used, problem.image_bank, problem.num_banks) > 0
    return state, Info(log_joint, occupied.sum(dtype=jnp.int32), rates)
