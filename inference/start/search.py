"""Independent searches for the best mode, one per chain, and the choice of the number of parts.

Each search begins at random and keeps the best optimum that its own rounds find. The searches
share nothing but their scores: one that is behind goes on, and begins again if it stays behind. It
never takes another's parts, so agreement between the chains remains evidence.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import gammaln

from sharedparts.inference.problem import Problem
from sharedparts.inference.start.empirical_bayes import (
    with_fitted_likeness,
    with_fitted_position_prior,
)
from sharedparts.inference.start.optima import Optima, probes_of
from sharedparts.inference.start.rounds import (
    POLISH,
    Optimum,
    Sizes,
    capacity_for,
    next_candidate,
    unsearched,
)
from sharedparts.inference.start.surrogate import Surrogate, axis_units, surrogates_of
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.precision import in_current_precision, precision

Announce = Callable[[str], object]

# The default budgets of one search, in rounds × features × parts. Other data than a table is
# searched only if its budget allows `_FEWEST_ROUNDS`.
_TABLE_BUDGET, _BUDGET = 8e7, 8e6
_FEWEST_ROUNDS, _MOST_ROUNDS = 8, 256
# Scores within this many nats count as equal.
_TIE = 1.5
# Searches that tie stop once their rounds without gain add up to this many times `_patience`.
_SHARED_PATIENCE = 2.5
# Rounds seldom stray to a distant rival of the best mode. Where it is cheap, new starts look too.
_FRESH_STARTS = 3
# When the number of parts is chosen, each must raise the log evidence by this many nats for every
# feature beyond the first few thousand.
_PRICE_OF_A_PART, _FREE_FEATURES = 0.0045, 3000
# A round's time grows with the room for parts, so a low limit is tried first.
_LIMITS_ON_PARTS, _ROUNDS_TO_CHOOSE = (26, 48), 36


def can_search(problem: Problem) -> bool:
    """Whether the model is a mixture over words, and this process holds all the features."""
    structure = problem.structure
    is_whole = problem.corpus.num_features == problem.shards.num_features
    return structure.has_mixture and structure.appearance == "word" and is_whole


def default_rounds(problem: Problem) -> int:
    """Return the most rounds that suit the size of the problem. 0 means no search."""
    corpus = problem.corpus
    work = corpus.num_features * capacity_for(problem.num_parts)
    if corpus.columns:
        return int(np.clip(_TABLE_BUDGET // work, _FEWEST_ROUNDS, _MOST_ROUNDS))
    rounds = int(min(_BUDGET // work, _MOST_ROUNDS))
    return rounds if rounds >= _FEWEST_ROUNDS and problem.structure.has_positions else 0


def fitted_surrogates(problem: Problem) -> list[Surrogate]:
    """Build the surrogates. For a small corpus, estimate how alike the images' weights are."""
    sizes = _prior_within(problem.num_parts)
    return [with_fitted_likeness(x, sizes) if _is_small(x) else x for x in surrogates_of(problem)]


def _is_small(data: Surrogate) -> bool:
    """Whether there are so few features that parts have no price, and extra rounds are cheap."""
    return bool(np.sum(data.used) <= _FREE_FEATURES)


def _patience(num_parts: int) -> int:
    """Return the rounds without gain that make a search stale. Most replace one part."""
    return 22 + num_parts


class Search:
    """The state of one chain's search for one set of parts."""

    def __init__(self, key: PRNGKeyArray, data: Surrogate, sizes: Sizes) -> None:
        self.key, self.data, self.sizes = key, data, sizes
        self.best = self.current = self.blank = unsearched(data, capacity_for(sizes.limit))
        self.score, self.num_parts, self.rounds, self.rounds_without_gain = -np.inf, 0, 0, 0
        self.probes, self.optima = probes_of(np.asarray(data.used)), Optima()

    @property
    def is_stale(self) -> bool:
        return self.rounds_without_gain >= _patience(self.num_parts)

    def advance(self, afresh: bool = False) -> None:
        """Run one round, from a new random start if asked to or if the search has gone stale."""
        start = self.blank if afresh or self.is_stale else self.current
        with precision(True):  # The setting is local to each thread.
            found = next_candidate(self.key, self.rounds, self.data, self.sizes, start)
            # EM may have paused on a ridge, which must not be taken for another mode.
            if self.optima.is_rival(float(found.score), self._probed(found)):
                found = next_candidate(self.key, POLISH, self.data, self.sizes, found)
            score, gain = float(found.score), float(found.score) - float(start.score)
            self.current = found if gain > 0 else start
            # A new start that only ties is recorded as a rival, and does not replace the best.
            if score > self.score + (_TIE if afresh else 0):
                self.best, self.score, self.num_parts = found, score, int(found.fit.active.sum())
        self.rounds += 1
        self.rounds_without_gain = 0 if gain > _TIE else self.rounds_without_gain + 1
        self.optima.add(score, self._probed(found))

    def _probed(self, optimum: Optimum) -> np.ndarray:
        return np.asarray(optimum.fit.responsibilities)[self.probes]


def searched(
    keys: Sequence[PRNGKeyArray],
    problem: Problem,
    surrogates: list[Surrogate],
    most_rounds: int,
    announce: Announce,
) -> tuple[list[Draw], list[list[Search]]]:
    """Search once per key. Return each chain's start, and the searches by set of parts and chain.

    A start holds the assignments, and any reference positions under their site's name.
    """
    sizes = _prior_within(problem.num_parts)
    with precision(True):
        banks = [[Search(key, data, sizes) for key in keys] for data in jax.device_put(surrogates)]
        for searches in banks:
            _compete(searches, most_rounds, announce, "Searching for the best mode")
            for search in (x for x in searches if _is_small(x.data)):
                for _ in range(min(_FRESH_STARTS, most_rounds - search.rounds)):
                    search.advance(afresh=True)
    optima = in_current_precision(jax.device_get([[x.best for x in each] for each in banks]))
    by_chain = zip(keys, zip(*optima, strict=True), strict=True)
    return [_start(key, problem, surrogates, each) for key, each in by_chain], banks


def searched_under_trace(
    key: PRNGKeyArray,
    problem: Problem,
    surrogates: list[Surrogate],
    most_rounds: int,
    report: Callable[..., None],
) -> Draw:
    """Like `searched` for one chain whose key is traced, as when chains run on several devices.

    The number of rounds is fixed. `report` receives each candidate at run time, with the key, the
    number of its set of parts, its score and its probes' responsibilities.
    """
    sizes = _prior_within(problem.num_parts)

    def one_round(bank: int, number: Array, best: Optimum) -> Optimum:
        found = next_candidate(key, number, surrogates[bank], sizes, best)
        probed = found.fit.responsibilities[probes_of(np.asarray(surrogates[bank].used))]
        jax.debug.callback(report, jax.random.key_data(key), bank, found.score, probed)
        return jax.tree.map(partial(jnp.where, found.score > best.score), found, best)

    rounds, capacity = min(most_rounds, 2 * _patience(sizes.limit)), capacity_for(sizes.limit)
    optima = [
        jax.lax.fori_loop(0, rounds, partial(one_round, bank), unsearched(data, capacity))
        for bank, data in enumerate(surrogates)
    ]
    return _start(key, problem, surrogates, optima)


def chosen_num_parts(problem: Problem, announce: Announce) -> int:
    """Choose the number of parts whose best optimum has the most evidence, less their price.

    The price keeps a large table from gaining ever more parts that add little, and on which chains
    would not agree. The searches have fixed keys, so the choice does not depend on the fit's seed.
    """
    counts = []
    with precision(True):
        for data in surrogates_of(problem):
            for limit in _LIMITS_ON_PARTS:
                sizes, fitted = _prior_of_any(data, limit), data
                if _is_small(data):
                    fitted = with_fitted_position_prior(with_fitted_likeness(data, sizes), sizes)
                on_device = jax.device_put(fitted)
                searches = [Search(jax.random.PRNGKey(n), on_device, sizes) for n in (0, 1)]
                rounds = _TABLE_BUDGET / 2 // (problem.corpus.num_features * capacity_for(limit))
                rounds = int(np.clip(rounds, _FEWEST_ROUNDS, _ROUNDS_TO_CHOOSE))
                _compete(searches, rounds, announce, "Choosing the number of parts", limit)
                count = max(searches, key=lambda x: x.score).num_parts
                if count < limit:
                    break
            counts.append(count)
    if max(counts) == _LIMITS_ON_PARTS[-1]:
        warnings.warn(
            f"The data may hold more than {max(counts)} parts, which is the most that are chosen "
            "automatically. To try more, state num_parts.",
            stacklevel=2,
        )
    return max(counts)


def _compete(
    searches: list[Search], most_rounds: int, announce: Announce, title: str, enough: float = np.inf
) -> None:
    """Run rounds until every search has gone stale at the best score, or has used all its rounds.

    They also stop once the leader has `enough` parts.
    """
    with ThreadPoolExecutor(min(len(searches), joblib.cpu_count())) as pool:
        while True:
            leader = max(searches, key=lambda x: x.score)
            level = [x for x in searches if x.score >= leader.score - _TIE]
            # Searches that are at the same optimum share the work of trying to improve on it.
            tries = sum(x.rounds_without_gain for x in level) / _patience(leader.num_parts)
            done = [x for x in level if x.is_stale or tries >= _SHARED_PATIENCE]
            going = [x for x in searches if x not in done and x.rounds < most_rounds]
            # If no two searches agree by now, there are too many good modes for all to find one.
            is_late = max(x.rounds for x in searches) >= 2 * _patience(leader.num_parts)
            gaps = np.diff(np.sort([x.score for x in searches])) if is_late else np.zeros(0)
            if not going or leader.num_parts >= enough or (len(gaps) > 1 and gaps.min() > _TIE):
                return
            announce(f"{title}, round {max(x.rounds for x in going) + 1} of at most {most_rounds}")
            # The first round compiles, which two threads would do twice.
            list((pool.map if leader.rounds else map)(Search.advance, going))


def _prior_within(num_parts: int) -> Sizes:
    """Count the ways to number the parts in use, if the model has room for `num_parts`."""
    unused = np.maximum(num_parts - np.arange(capacity_for(num_parts) + 1), 0)
    return Sizes(num_parts, gammaln(num_parts + 1) - gammaln(unused + 1))


def _prior_of_any(data: Surrogate, limit: int) -> Sizes:
    """Count the numberings, the price and the weights' normalisers, if the number is free."""
    counts = np.arange(capacity_for(limit) + 1).clip(1)
    found = (
        gammaln(counts + 1) - _PRICE_OF_A_PART * max(np.sum(data.used) - _FREE_FEATURES, 0) * counts
    )
    if data.likeness is None:
        totals, lengths = data.alpha * counts, np.bincount(data.rows, data.used, len(data.alpha))
        found += np.sum(gammaln(totals) - gammaln(totals + lengths[:, None]), axis=0)
    return Sizes(limit, found)


def _start(
    key: PRNGKeyArray, problem: Problem, surrogates: list[Surrogate], optima: Sequence[Optimum]
) -> Draw:
    """Draw the assignments from one chain's optima, and put the shifts in the corpus's units."""
    structure, corpus = problem.structure, problem.corpus
    assignments: Any = jnp.zeros(corpus.num_features, jnp.int32)
    shifts: Any = 0
    for data, (fit, _) in zip(surrogates, optima, strict=True):
        count = int(np.sum(data.used))
        parts = _drawn_parts(key, fit.responsibilities, structure.num_parts, count)
        assignments = assignments.at[data.features[:count]].set(parts + structure.clutter[0])
        shifts += fit.shifts * np.sum(data.members, axis=1, keepdims=True)
    if not structure.samples("reference"):
        return {"assignments": assignments}
    shifts = in_current_precision(shifts * axis_units(corpus))
    return {"assignments": assignments, structure.roles["reference"]: shifts}


@partial(run_rarely, static=(2, 3))
def _drawn_parts(key: PRNGKeyArray, shares: Array, num_parts: int, count: int) -> Array:
    """Draw each feature's part, with the parts in use numbered first.

    Each other part gets one feature, since an empty part would never gain any under Gibbs/EM.
    """
    shares = shares[:count, jnp.argsort(shares.max(axis=0) == 0)[:num_parts]]
    totals, levels = shares.cumsum(axis=1), streams.uniform(key, (count, 1), stream=5)
    parts = jnp.sum(totals < levels * totals[:, -1:], axis=1, dtype=jnp.int32)
    numbers = jnp.arange(num_parts, dtype=jnp.int32)
    is_empty, chosen = jnp.bincount(parts, length=num_parts) == 0, numbers * (count // num_parts)
    return parts.at[chosen].set(jnp.where(is_empty, numbers, parts[chosen]))
