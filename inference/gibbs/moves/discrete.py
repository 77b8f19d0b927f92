"""The update of a discrete site that has one value per image, such as a left-right flip.

Given the assignments z, such a site would never change, because they fit only its current value.
The move therefore sums z out, evaluates every possible value, and draws one per image. The features
must then be reassigned before any other move uses z.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.inference.density import by_row
from sharedparts.inference.problem import Problem
from sharedparts.inference.shards import Shard
from sharedparts.inference.sweep import Move, State
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.variates import pick
from sharedparts.model.structure import Step


def discrete_draw(step: Step) -> Move:
    """Make the move that draws a discrete site, with the assignments summed out."""
    (name,) = step.sites

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        corpus, value = problem.corpus, state.draw[name]
        options = problem.at(state.draw)(problem.program.sites[name].options)

        def log_densities(option: Array) -> Float[Array, " image"]:
            mixture = problem.mixture(draw := state.draw | {name: jnp.full_like(value, option)})
            priors = by_row(
                problem.prior_terms(draw, step.terms), "image", problem.structure, corpus
            )
            return priors + problem.shards.map(partial(_log_likelihoods, mixture))

        # Values that are evaluated in one batch share any work that does not depend on them, such
        # as the appearance densities.
        shares = jax.nn.softmax(jax.lax.map(log_densities, options, batch_size=4).T)
        chosen = options[jax.vmap(pick)(shares, streams.uniform(key, (corpus.num_images,)))]
        return state.with_values({name: chosen.reshape(value.shape).astype(value.dtype)}), 1.0

    return Move("draw with z summed out", step.sites, update)


def _log_likelihoods(mixture: Mixture, shard: Shard) -> Float[Array, " image"]:
    """Return each image's log likelihood, with the assignments summed out."""
    terms = mixture.log_likelihoods(*mixture.features(shard.corpus))
    return shard.total(
        jax.ops.segment_sum(terms, shard.corpus.image_index, len(mixture.categories))
    )
