"""Draw a finite discrete site of each image, such as a flip, with the assignments summed out.

Given z it would never change. The features must be assigned anew before z is used again.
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

        # Options that go together share whatever does not depend on them, such as the looks.
        shares = jax.nn.softmax(jax.lax.map(log_densities, options, batch_size=4).T)
        chosen = options[jax.vmap(pick)(shares, streams.uniform(key, (corpus.num_images,)))]
        return state.with_values({name: chosen.reshape(value.shape).astype(value.dtype)}), 1.0

    return Move("draw with z summed out", step.sites, update)


def _log_likelihoods(mixture: Mixture, shard: Shard) -> Float[Array, " image"]:
    terms = mixture.log_likelihoods(*mixture.features(shard.corpus))
    return shard.total(
        jax.ops.segment_sum(terms, shard.corpus.image_index, len(mixture.categories))
    )
