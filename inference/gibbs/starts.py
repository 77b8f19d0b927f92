"""The starts that the searches give the chains, with the parts numbered to suit the model."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.density import total
from sharedparts.inference.gibbs.estimates import first_draw, sets_the_parts
from sharedparts.inference.problem import Problem
from sharedparts.inference.start import search
from sharedparts.inference.start.optima import Optima, probes_of, record_of
from sharedparts.model.call import Draw
from sharedparts.model.numerics.compilation import run_rarely

# The most swaps × features to spend on one chain's numbering, and the most passes over all pairs.
_NUMBERING_BUDGET, _MOST_PASSES = 3e7, 4


class Searches:
    """Runs the searches of one run's chains, and remembers what they met."""

    def __init__(self) -> None:
        self._probes: list[np.ndarray] = []
        self._optima: dict[bytes, list[Optima]] = {}

    def starts(
        self,
        keys: Sequence[PRNGKeyArray],
        problem: Problem,
        given: Draw,
        most_rounds: int | None,
        announce: search.Announce = lambda message: None,
    ) -> list[Draw]:
        """Return the initial values of each chain, which are just `given` if there is no search."""
        rounds = _rounds(problem, given, most_rounds)
        if not rounds:
            self._optima.clear()
            return [given] * len(keys)
        with jax.core.eval_context():
            surrogates = search.fitted_surrogates(problem)
        self._probes = [np.asarray(x.features)[probes_of(np.asarray(x.used))] for x in surrogates]
        if isinstance(keys[0], jax.core.Tracer):
            self._optima.clear()
            found = [
                search.searched_under_trace(key, problem, surrogates, rounds, self._add)
                for key in keys
            ]
        else:
            found, banks = search.searched(keys, problem, surrogates, rounds, announce)
            # Priors at the edge of their range can overflow the score, but not the samplers.
            if not all(each.optima.kept for searches in banks for each in searches):
                return self.starts(keys, problem, given, 0)
            for key, *own in zip(keys, *banks, strict=True):
                # `record` reads the last entries, so a key that is used again must move to the end.
                name = _name(jax.random.key_data(key))
                self._optima.pop(name, None)
                self._optima[name] = [each.optima for each in own]
        if problem.structure.has_estimates and not problem.structure.relabels:
            announce("Numbering the parts")
            found = [
                _renumbered(key, problem, x | given) for key, x in zip(keys, found, strict=True)
            ]
        return [each | given for each in found]

    def record(self, num_chains: int) -> Draw:
        """Summarise the latest searches with `record_of`. Without any, the result is empty."""
        chains = list(self._optima.values())[-num_chains:]
        if not chains:
            return {}
        return record_of([*zip(self._probes, zip(*chains, strict=True), strict=True)])

    def _add(self, key: Any, bank: Any, score: Any, probed: Any) -> None:
        own = self._optima.setdefault(_name(key), [Optima() for _ in self._probes])
        own[int(bank)].add(float(score), np.asarray(probed))


def _name(key_data: Any) -> bytes:
    return np.asarray(key_data).tobytes()


def _rounds(problem: Problem, given: Draw, stated: int | None) -> int:
    """Return the most rounds of a search, or 0 if it has nothing to decide or cannot run."""
    structure = problem.structure
    can_run = search.can_search(problem)
    if stated and not can_run:
        raise ValueError(
            "The search needs a model that observes words with observe, and the whole corpus in "
            "one process. Leave search_rounds out."
        )
    if not can_run or not 1 < structure.num_parts < problem.corpus.num_features:
        return 0
    if given.keys() & {"assignments", structure.roles.get("reference")}:
        return 0
    if sets_the_parts(problem, given):
        return 0
    return search.default_rounds(problem) if stated is None else stated


def _renumbered(key: PRNGKeyArray, problem: Problem, start: Draw) -> Draw:
    """Swap pairs of parts while that raises the model's own density, at its mode given z.

    The search treats the parts as exchangeable. A prior that seeds or orders them does not, and no
    sampler could swap two whole parts later.
    """
    span, corpus = problem.structure.part_span, problem.corpus
    pairs = np.array([*itertools.combinations(range(span.start, span.stop), 2)], np.int32)

    def swapped(state: Any, pair: Any) -> tuple[tuple[Array, Array], None]:
        trial = _swap(state[0], pair)
        draw, trial = first_draw(key, problem, start | {"assignments": trial})
        return _better(problem, draw, trial, *state), None

    state, _ = swapped((start["assignments"], np.float32(-np.inf)), np.zeros(2, np.int32))
    if isinstance(key, jax.core.Tracer):
        return start | {"assignments": jax.lax.scan(swapped, state, np.tile(pairs, (2, 1)))[0][0]}
    affordable, failures = int(_NUMBERING_BUDGET // corpus.num_features), 0
    for pair in np.tile(pairs, (_MOST_PASSES, 1))[:affordable]:
        before, (state, _) = state[1], swapped(state, pair)
        failures = 0 if state[1] > before else failures + 1
        if failures == len(pairs):
            break
    return start | {"assignments": state[0]}


@run_rarely
def _swap(assignments: Array, pair: Array) -> Array:
    return jnp.select([assignments == pair[0], assignments == pair[1]], [*pair[::-1]], assignments)


@run_rarely
def _better(
    problem: Problem, draw: Draw, trial: Array, best: Array, best_score: Array
) -> tuple[Array, Array]:
    """Return the assignments with the higher density in unconstrained coordinates, and that."""
    program, free = problem.program, problem.program.coordinates(draw)
    score = total(problem.log_terms(draw, trial, problem.statistics(draw, trial)))
    score += sum(x.sum() for x in program.log_jacobians(problem.at(draw), free).values())
    # A gain below 0.1 nats may be rounding, and would keep alike parts swapping.
    is_better = score > best_score + 0.1
    return jnp.where(is_better, trial, best), jnp.where(is_better, score, best_score)
