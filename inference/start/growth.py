"""Adding parts to a fit, by splitting old ones or by starting new ones where they would help."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.start import em
from sharedparts.inference.start.em import Fit, Responsibilities
from sharedparts.inference.start.surrogate import Surrogate
from sharedparts.model.numerics import streams


def grown(
    key: PRNGKeyArray,
    data: Surrogate,
    fit: Fit,
    shares: Responsibilities,
    count: Array,
    share_of_splits: Array,
) -> Fit:
    """Add `count` parts to these responsibilities, which are the fit's or have one part fewer."""
    points, columns = jnp.hstack(em.points_of(data, fit)), jnp.arange(shares.shape[1])
    newcomers = em.tried_alone(data, fit, _near_random_features(key, data, points, len(columns)))
    # The most useful newcomers go first, but not always in one order, since many are alike.
    luck = 1 + streams.uniform(key, columns.shape, stream=1)
    ranked = jnp.argsort(-jnp.nan_to_num(em.usefulness(newcomers)) * luck)

    def add_one(index: Array, state: tuple[Responsibilities, Array]) -> tuple[Array, Array]:
        (shares, num_born), size = state, max(len(data.alpha), _most_levels(data))
        levels = streams.uniform(key, (5 + points.shape[1] + size,), stream=2**10 + index)
        is_split = levels[0] < share_of_splits
        claims = jax.lax.cond(
            is_split,
            lambda: _split(data, points, shares, levels[1:]),
            lambda: jnp.broadcast_to(0.9 * newcomers[:, ranked[num_born], None], shares.shape),
        )
        taken, vacant = shares * claims, shares.max(axis=0).argmin()
        shares = jnp.where(columns == vacant, taken.sum(1)[:, None], shares - taken)
        return shares, num_born + ~is_split

    return fit._replace(responsibilities=jax.lax.fori_loop(0, count, add_one, (shares, 0))[0])


def _most_levels(data: Surrogate) -> int:
    return 1 + max(len(each.concentration) for each in data.categorical)


def _near_random_features(
    key: PRNGKeyArray, data: Surrogate, points: Array, count: int
) -> Responsibilities:
    """Gather the features around each of `count` random ones, and mostly those of its word."""
    of_seeds, of_widths, of_others = jnp.float32(streams.uniform(key, (3, count), stream=2))
    words, points = data.categorical[0].codes, jnp.float32(points)
    # All words are equally likely, since a rare one that deserves a part would seldom get one.
    odds = jnp.cumsum(data.used / jnp.bincount(words, data.used, length=_most_levels(data))[words])
    seeds = jnp.searchsorted(odds, of_seeds * odds[-1])
    squares = sum((axis[:, None] - axis[seeds]) ** 2 for axis in points.T) / points.shape[1]
    near = jnp.exp(-jnp.minimum(squares / (0.01 * 200**of_widths), 30))
    alike = jnp.where(words[:, None] == words[seeds], 0.5, 0.1 * of_others**4)
    return near * alike * jnp.float32(data.used[:, None])


def _split(data: Surrogate, points: Array, shares: Responsibilities, levels: Array) -> Array:
    """Choose a part, and return the fraction of each of its features that a new part takes."""
    of_part, of_kind, of_form, of_axis = levels[:4]
    direction, sides = jnp.split(streams.normal_quantile(levels[4:]), [points.shape[1]])
    sizes = shares.sum(axis=0)
    part = jnp.searchsorted(totals := jnp.sqrt(sizes).cumsum(), of_part * totals[-1])

    def standardised(values: Array) -> Array:
        weights = shares[:, part] / sizes[part]
        gaps = values - weights @ values
        return gaps / jnp.sqrt(weights @ gaps**2 + 1e-12)

    # A split by position follows a random direction or one axis. It parts the two sides, or else
    # the middle from both tails.
    direction = jnp.where(of_axis < 0.5, direction, direction == direction.max())
    by_position = standardised(standardised(points) @ direction)
    by_position = jnp.where(of_form < 0.3, 1 - 2 * jnp.abs(by_position), by_position)
    # Most splits by level go by the words, and the others by a categorical mark or by the row.
    codes = jnp.stack([*(each.codes for each in data.categorical), data.rows])
    by_level = sides[codes[jnp.maximum((2 * of_form - 1) * len(codes), 0).astype(int)]]
    is_spatial = (of_kind < 0.7) | (jnp.ptp(by_level) == 0)
    side = jax.nn.sigmoid(3 * jnp.where(is_spatial, by_position, by_level))
    return jnp.float32(side[:, None] * (jnp.arange(len(sizes)) == part))
