"""Correcting Laplace's approximation by importance sampling, which also gives its error.

The proposal is a mixture of the normal approximations at the modes. A small image may have modes
that Newton's method missed, so half of its samples are *votes* instead. A vote is a reference
position r that puts one of the features within a part that suits its word.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.model.numerics import streams
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.trees import take
from sharedparts.model.numerics.variates import pick_by_totals
from sharedparts.model.scoring.laplace import FEW_FEATURES, Mode
from sharedparts.model.scoring.placement import CategoryDensity, Tiles

NUM_REPLICATES = 8
# Each round adds an antithetic pair of samples to each replicate. A small image gets more rounds.
_FEATURES_IN_ALL_ROUNDS, _MOST_ROUNDS = 256, 16


def sampled_integral(
    density: CategoryDensity, prior: Gaussian, tiles: Tiles, modes: Mode, key: PRNGKeyArray
) -> Float[Array, " replicate"]:
    """Return independent estimates of the log likelihood, with r integrated out."""
    has_votes, length = tiles.size < FEW_FEATURES, jnp.maximum(tiles.length, 1)
    shares, covs = jax.nn.softmax(modes.log_mass), modes.precision.inverse()
    words, axes, _ = tiles.tile(0)
    num_voters, voters = jnp.minimum(length, tiles.size), Vector(*axes)
    of_words = density.log_weights + density.log_words[words]

    def log_weights(point: Vector) -> Float[Array, " 2"]:
        """Return the importance weights of the integrand, and of its normal approximation."""
        near = jax.nn.logsumexp(Gaussian.of(modes.point, covs).log_density(point), b=shares)
        log_proposal = near
        if has_votes:
            logs = (
                density.log_joints(words, voters - point) - jax.nn.logsumexp(of_words, 1)[:, None]
            )
            chances = (jnp.arange(tiles.size) < num_voters)[:, None] / num_voters
            log_proposal = jnp.logaddexp(near, jax.nn.logsumexp(logs, b=chances))
        log_joint = density.log_likelihood(tiles, point) + prior.log_density(point)
        return jnp.stack([log_joint, near]) - log_proposal

    def samples(uniforms: Float[Array, " 7"]) -> Float[Array, "sample 2"]:
        near, far = map(Vector.of, streams.normal_quantile(uniforms[:4].reshape(2, 2)))
        centre, cov = take((modes.point, covs), pick_by_totals(shares, 1 - uniforms[4]))
        pairs = [(centre, cov.root_times(near))]
        if has_votes:
            voter = (uniforms[5] * num_voters).astype(int)
            part = pick_by_totals(jax.nn.softmax(of_words[voter]), 1 - uniforms[6])
            mean, cov = take((density.mean, density.cov), part)
            pairs += [(take(voters, voter) - mean, cov.root_times(far))]
        return jnp.stack([x.array() for at, step in pairs for x in (at + step, at - step)])

    def add_round(number: Array, totals: Array) -> Array:
        points = jax.vmap(samples)(streams.uniform(key, (NUM_REPLICATES, 7), stream=number))
        logs = jax.lax.map(
            log_weights,
            Vector.of(points.reshape(-1, 2)),
            batch_size=NUM_REPLICATES * has_votes or None,
        )
        logs = jnp.where(jnp.isnan(logs), -jnp.inf, logs).reshape(NUM_REPLICATES, -1, 2)
        return jnp.logaddexp(totals, jax.nn.logsumexp(logs, axis=1))

    rounds = jnp.clip(_FEATURES_IN_ALL_ROUNDS // length, 1, _MOST_ROUNDS)
    totals = jax.lax.fori_loop(0, rounds, add_round, jnp.full((NUM_REPLICATES, 2), -jnp.inf))
    # The approximation integrates to 1, and dividing by its estimate cancels the votes' noise.
    return totals[:, 0] - totals[:, 1]
