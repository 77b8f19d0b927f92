"""From a draw of the sites to assignments, and from assignments to Θ̂."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from sharedparts.inference.conjugate.conditionals import point_estimate
from sharedparts.inference.conjugate.families import Moments
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import (
    Belief,
    Statistics,
    expected_places,
    feature_sums,
    sampled_references,
)
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.mixture import feature_log_joints, image_groups
from sharedparts.model.numerics.variates import pick


def sample_assignments(
    rng_key: PRNGKeyArray, draw: Draw, corpus: Corpus, *, by_image: bool | None = None
) -> Int[Array, " feature"]:
    """Each feature's part, given one draw of the sites: how to recover z after NUTS or SVI.

    `by_image` says that part weights belong to images, as in LDA. It is only needed for a model
    without positions, on a corpus with as many images as categories.
    """
    return _sample_assignments(rng_key, draw, corpus, image_groups(draw, corpus, by_image))


@jax.jit
def _sample_assignments(rng_key: PRNGKeyArray, draw: Draw, corpus: Corpus, groups: Array) -> Array:
    log_joints = feature_log_joints(draw, corpus, groups)

    def assign(feature: tuple[Any, ...]) -> Array:
        _, log_weights = log_joints(*feature[:3])
        return pick(jax.nn.softmax(log_weights), feature[3])

    uniforms = jax.random.uniform(rng_key, corpus.words.shape)
    features = corpus.words, corpus.positions, corpus.image_index, uniforms
    return jax.lax.map(assign, features, batch_size=1024)


@jax.jit
def estimate(
    problem: Problem,
    assignments: Int[Array, " feature"],
    draw: Draw,
    belief: Belief | None = None,
    left_out: Bool[Array, " image"] | None = None,
) -> Draw:
    """Θ̂ given z, and given Gibbs/EM's belief about r or else the draw's r.

    The features of images that are `left_out` are not counted.
    """
    corpus, anchors = problem.corpus, expected_places(problem, draw)
    words, images = corpus.words, corpus.image_index
    if left_out is not None:
        words = jnp.where(left_out[images], corpus.num_words, words)
        images = jnp.where(left_out[images], corpus.num_images, images)
    word_counts, sums = feature_sums(problem, anchors, words, corpus.positions, images, assignments)
    statistics = Statistics(word_counts, Moments.of_sums(sums, anchors))
    return point_estimate(problem, statistics, belief or sampled_references(problem, draw), draw)
