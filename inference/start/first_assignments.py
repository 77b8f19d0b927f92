"""The initial assignments of features to parts, from which all algorithms start."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.inference.shards import Shard, Shards
from sharedparts.inference.start.clusters import clustered, initial_flips
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import run_rarely


def first_assignments(
    key: PRNGKeyArray, problem: Problem, given: Draw
) -> tuple[Int[Array, " feature"], Draw]:
    """Choose initial assignments that occupy every part, and guess the images' own sites.

    This is the start of a chain that has no search. Descriptors are clustered by k-means, and words
    are assigned at random.

    Args:
        key: A JAX random key.
        problem: The model and its data.
        given: The user's initial values. If they include "assignments", those are returned.

    Returns:
        The part of each feature, and guesses of any reference positions and flips, by site name.
    """
    structure, corpus = problem.structure, problem.corpus
    reference = structure.roles["reference"] if structure.samples("reference") else None
    guesses = {reference: _centroids(problem.shards, corpus.lengths)} if reference else {}
    if "assignments" in given:
        return given["assignments"].astype(jnp.int32), guesses
    # If the features are divided among processes, then no process can cluster them all.
    count = problem.shards.num_features
    if structure.appearance == "descriptor" and corpus.num_features == count:
        assignments = clustered(key, corpus, structure.num_parts, structure.clutter)
        if mirror := structure.mirror:
            guesses[mirror.flip] = initial_flips(
                corpus, assignments, structure.num_parts, structure.clutter[0]
            )
        return assignments, guesses
    return _in_rotation(key, count, structure.num_parts, structure.clutter[0]), guesses


def check_given(given: Draw, problem: Problem) -> None:
    """Raise a `ValueError` if `init_params` has a wrong name, shape or part number."""
    structure, count = problem.structure, problem.shards.num_features
    shapes = {name: site.value for name, site in problem.program.latent.items()}
    for name in given.keys() - {"assignments"}:
        if name not in shapes or given[name].shape != shapes[name].shape:
            known = ", ".join(f"{site!r} {like.shape}" for site, like in shapes.items())
            raise ValueError(
                f"init_params takes 'assignments' and the sites {known}, "
                f"not {name!r} {given[name].shape}."
            )
    if (parts := given.get("assignments")) is not None:
        last = structure.num_parts + sum(structure.clutter) - 1
        outside = (parts < 0).any() | (parts > last).any()
        if parts.shape != (count,) or (not isinstance(outside, jax.core.Tracer) and outside):
            raise ValueError(
                f"'assignments' must hold a part from 0 to {last} for each of the {count} features."
            )


@run_rarely
def _centroids(shards: Shards, lengths: Int[Array, " image"]) -> Float[Array, "image 2"]:
    """Return each image's mean position, relative to the mean position of the whole corpus."""

    def summed(origin: Array | float, shard: Shard) -> Array:
        corpus = shard.corpus
        return shard.total(
            jax.ops.segment_sum(corpus.positions - origin, corpus.image_index, len(lengths))
        )

    centre = shards.map(partial(summed, 0.0)).sum(axis=0) / lengths.sum()
    return shards.map(partial(summed, centre)) / jnp.maximum(lengths, 1)[:, None]


@partial(run_rarely, static=(1, 2, 3))
def _in_rotation(
    key: PRNGKeyArray, num_features: int, num_parts: int, first_part: int
) -> Int[Array, " feature"]:
    """Assign the features to the parts in rotation, starting each round at a random part.

    All parts then start broad and alike, and separate gradually. That finds better modes than
    starting from spatial clusters, whose wrong splits and merges tend to persist.
    """
    rounds, turns = jnp.divmod(jnp.arange(num_features, dtype=jnp.int32), num_parts)
    firsts = (streams.uniform(key, (num_features // num_parts + 1,)) * num_parts).astype(jnp.int32)
    return first_part + (firsts[rounds] + turns) % num_parts
