"""One round of the search, which adds a few parts, runs EM, and removes the least useful parts.

Gibbs sweeps and EM cannot separate two merged parts while a third is split in two, because the way
there leads through worse fits. With extra parts for a while, there is a way that does not. This is
an iterated local search, related to the split-and-merge EM of Ueda and others (2000).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.start import em
from sharedparts.inference.start.em import Fit, Responsibilities
from sharedparts.inference.start.growth import grown
from sharedparts.inference.start.surrogate import Surrogate
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.loops import tile_by_tile

_STEPS_AFTER_GROWING, _STEPS_BETWEEN_REMOVALS, _STEPS_TO_JUDGE, _STEPS_TO_SETTLE = 15, 3, 20, 200
# A fit that is further behind than this, in nats, after `_STEPS_TO_JUDGE` steps is abandoned.
_HOPELESS = 30.0
_NUM_DROPS, _NUM_MERGES = 2, 4
_JITTER = 5.0  # In nats.
POLISH, _STEPS_TO_POLISH = -1, 80


class Optimum(NamedTuple):
    """A fit, and its score: the bound on its log evidence, plus the log prior of its size."""

    fit: Fit
    score: Float[Array, ""]


class Sizes(NamedTuple):
    """The most parts allowed, and the terms of the score that depend only on the number in use."""

    limit: int
    log_prior: Float[np.ndarray, " size"]


def capacity_for(num_parts: int) -> int:
    """Return the room that the search needs for this many parts and the extra ones."""
    return num_parts + max(num_parts // 4, 6)


@partial(compiled, static=(1,))
def unsearched(data: Surrogate, capacity: int) -> Optimum:
    """Return the state from which a search begins."""
    return Optimum(em.first_fit(data, capacity), jnp.array(-jnp.inf, float))


@partial(compiled, small=0, is_rare=True)  # More optimising doubles the wait, and gains nothing.
def next_candidate(
    key: PRNGKeyArray, number: Array, data: Surrogate, sizes: Sizes, best: Optimum
) -> Optimum:
    """Perturb the best optimum so far, and return the one to which that leads.

    The round `POLISH` changes nothing, and only runs many more steps of EM.
    """
    key = jax.random.fold_in(key, number - POLISH)
    levels = streams.uniform(key, (3,), stream=2**20)
    fit, target = _perturbed(key, number, levels, data, sizes, best)
    # The best removal would often just undo the growth, so some rounds end with a random one.
    is_greedy = (best.score == -jnp.inf) | (levels[2] < 0.7)

    def stage(state: tuple[Array, Array, Optimum]) -> tuple[Array, Array, Optimum]:
        """Run EM, and then remove a part, or plan more steps, or plan none and so finish."""
        index, steps, (fit, _) = state
        fewest_steps = _STEPS_TO_POLISH * ((number == POLISH) & (index == 0))
        fit = em.climbed(jax.random.fold_in(key, index), data, fit, fewest_steps, steps)
        size, removals = fit.active.sum(), _removals(fit)
        bounds = jax.lax.map(lambda x: em.log_evidence_bound(data, _without(fit, x)), removals)
        score, is_possible = bounds[0] + sizes.log_prior[size], removals[1:, 0] >= 0
        smaller = jnp.where(is_possible, bounds[1:] + sizes.log_prior[size - 1], -jnp.inf)
        removes = (size > target) | ((size > 1) & (smaller.max() > score))
        noise = streams.uniform(key, smaller.shape, stream=2**20 + 1 + index) * is_possible
        # Near ties are broken at random, so that the search meets the modes that are about as good.
        jittered = smaller + noise * (_JITTER + 0.2 * jnp.abs(score - smaller.max()))
        ranks = jnp.where(is_greedy | (size != target + 1), jittered, noise)
        fit = _without(fit, removals[jnp.where(removes, 1 + ranks.argmax(), 0)])
        is_promising = (steps < _STEPS_TO_SETTLE) & (score > best.score - _HOPELESS)
        steps = jnp.select(
            [removes & (size - 1 > target), removes, is_promising],
            [_STEPS_BETWEEN_REMOVALS, _STEPS_TO_JUDGE, _STEPS_TO_SETTLE],
        )
        return index + 1, steps, Optimum(fit, score)

    first = jnp.array(0), jnp.array(_STEPS_AFTER_GROWING, int), Optimum(fit, jnp.zeros(()))
    return jax.lax.while_loop(lambda state: state[1] > 0, stage, first)[2]


def _perturbed(
    key: PRNGKeyArray, number: Array, levels: Array, data: Surrogate, sizes: Sizes, best: Optimum
) -> tuple[Fit, Array]:
    """Return the fit with which a round begins, and the most parts with which it may end.

    The first round grows the full number of parts from one. Of the others, one in three adds
    several parts, so that the least useful can be removed. That misses a part which looks useful
    only until its neighbours have adapted, so the other rounds replace each part in turn.
    """
    active, is_first = best.fit.active, best.score == -jnp.inf
    count, capacity = active.sum(), len(active)
    room = jnp.minimum(capacity - count, jnp.clip(count, 2, jnp.maximum(count // 4, 6)))
    extra = jnp.where(is_first, capacity - 1, 1 + (jnp.sqrt(levels[0]) * room).astype(int))
    # Below the limit, more rounds add parts, and some replace a part by none.
    is_full = count == sizes.limit
    replaces = (number > 0) & (count > 1) & (number % 3 > jnp.where(is_full, 0, 1))
    target = count + jnp.select([is_first, replaces, levels[1] < 0.8], [extra, 0, extra], 0)
    extra = jnp.where(replaces, is_full | (levels[1] < 0.6), extra) * (number != POLISH)
    gone = jnp.searchsorted(active.cumsum(), (number - number // 3) % count + 1)
    shares = _without(best.fit, jnp.full(2, jnp.where(replaces, gone, -1))).responsibilities
    fit = grown(key, data, best.fit, shares, extra, share_of_splits=jnp.where(replaces, 0.25, 0.6))
    return fit, jnp.clip(target, 1, sizes.limit)


def _removals(fit: Fit) -> Int[Array, "candidate 2"]:
    """List the likeliest ways to lose a part, as pairs of that part and the one that absorbs it.

    If the two are the same, all the other parts share the features. A pair of −1 removes nothing,
    and the list begins with one.
    """
    shares, active = fit.responsibilities, fit.active
    sizes, parts = shares.sum(axis=0), jnp.arange(len(active))
    losses = em.usefulness(shares)
    roots = jnp.sqrt(shares)
    overlaps = roots.T @ roots / jnp.sqrt(jnp.outer(sizes, sizes))
    costs = -jnp.log(jnp.clip(overlaps, 1e-9, 1)) / (1 / sizes[:, None] + 1 / sizes)
    is_pair = jnp.outer(active, active) & (parts[:, None] < parts)
    of_drops, drops = jax.lax.top_k(jnp.where(active, -losses, -jnp.inf), _NUM_DROPS)
    of_merges, merges = jax.lax.top_k(jnp.where(is_pair, -costs, -jnp.inf).ravel(), _NUM_MERGES)
    pairs = jnp.vstack([jnp.c_[drops, drops], jnp.c_[jnp.divmod(merges, len(parts))]])
    pairs = jnp.where(jnp.r_[of_drops, of_merges][:, None] > -jnp.inf, pairs, -1)
    return jnp.vstack([jnp.full(2, -1), pairs])


def _without(fit: Fit, removal: Int[Array, "2"]) -> Fit:
    (gone, heir), shares = removal, fit.responsibilities
    parts = jnp.arange(shares.shape[1])
    others = fit.active & (parts != gone)

    def of_tile(shares: Responsibilities) -> Responsibilities:
        claims = jnp.where(gone == heir, (shares + 1e-20) * others, parts == heir)
        freed = jnp.sum(shares * (parts == gone), axis=1, keepdims=True)
        return shares * others + claims * (freed / (claims.sum(axis=1, keepdims=True) + 1e-30))

    return fit._replace(responsibilities=tile_by_tile(of_tile, shares, len(parts)))
