"""The initial assignments of features to parts, from which all algorithms start."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution

from sharedparts.inference.problem import ConjugatePriors, Problem
from sharedparts.inference.shards import Shard, Shards
from sharedparts.inference.start.clusters import clustered, initial_flips
from sharedparts.inference.start.mode_search import num_rounds, search
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import Draw
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import compiled, run_rarely
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.numerics.precision import in_current_precision


def first_assignments(
    key: PRNGKeyArray, problem: Problem, given: Draw, may_search: bool
) -> tuple[Int[Array, " feature"], Draw]:
    """Choose initial assignments that occupy every part, and guess the images' own sites.

    Descriptors are clustered by k-means. With words, a small problem is searched for the best mode
    of the paper's model, and a large one starts from random assignments.

    Args:
        key: A JAX random key.
        problem: The model and its data.
        given: The user's initial values. If they include "assignments", those are returned.
        may_search: Whether the search for the best mode is allowed.

    Returns:
        The part of each feature, and guesses of any reference positions and flips, by site name.
    """
    structure, corpus = problem.structure, problem.corpus
    reference = structure.roles["reference"] if structure.samples("reference") else None
    guesses = {reference: _centroids(problem.shards, corpus.lengths)} if reference else {}
    if "assignments" in given:
        return given["assignments"].astype(jnp.int32), guesses
    # The features are divided among processes, so no process can cluster or search them all.
    if corpus.num_features < (count := problem.shards.num_features):
        return _in_rotation(key, count, structure.num_parts, structure.clutter[0]), guesses
    if structure.appearance == "descriptor":
        assignments = clustered(key, corpus, structure.num_parts, structure.clutter)
        if mirror := structure.mirror:
            guesses[mirror.flip] = initial_flips(
                corpus, assignments, structure.num_parts, structure.clutter[0]
            )
        return assignments, guesses
    sizes, first_part = (structure.num_parts, structure.unshared), structure.clutter[0]
    # The search assumes that the parts are exchangeable, which is false if their covariances are
    # fixed.
    may_search &= structure.has_positions and structure.roles.get("part_cov") not in problem.held
    if not (may_search and reference not in given and num_rounds(corpus, *sizes)):
        return _in_rotation(key, corpus.num_features, structure.num_parts, first_part), guesses
    assignments, references = _searched(key, *_paper_model_near(problem), *sizes, first_part)
    return assignments, {reference: references} if reference else {}


def _paper_model_near(problem: Problem) -> tuple[Corpus, ConjugatePriors]:
    """Approximate the problem by the paper's model, which is what the search can fit.

    A model that is not conjugate gets the `Priors` among its arguments, or else the default priors.
    Positions that are not two-dimensional are projected onto their first two principal axes.

    Returns:
        The corpus, and the priors of a single part and a single category.
    """
    corpus, stated, known = jax.device_get(
        (problem.corpus, problem.stated_priors, problem.conjugate_priors)
    )
    if known is not None:
        of_one = jax.tree.map(lambda x: x.flat[0], (known.parts, known.references))
        return corpus, ConjugatePriors(known.alpha.mean(), known.beta[0, :, :1], *of_one)
    if corpus.num_axes != 2:
        centred = np.pad(corpus.positions - corpus.positions.mean(axis=0), [(0, 0), (0, 1)])
        plane = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]
        corpus, stated = (
            dataclasses.replace(corpus, positions=centred @ plane, axis_spreads=None),
            None,
        )
    p = (stated or Priors(origin=corpus.positions.mean(axis=0))).for_corpus(corpus)
    alpha, beta = (1.0 if isinstance(x, Distribution) else x for x in (p.alpha, p.beta))

    def normal_inverse_wishart(owner: str, centre: Any) -> NormalInverseWishart:
        strength, dof, scale = (
            getattr(p, f"{owner}_{x}") for x in ("mean_strength", "cov_dof", "cov_scale")
        )
        return NormalInverseWishart(Vector.of(centre), strength, dof, Symmetric.of(scale))

    references = (
        normal_inverse_wishart("reference", np.zeros(2)) if problem.structure.images_move else None
    )
    of_words = np.reshape(beta, (-1, 1)) * np.ones((corpus.num_words, 1))
    priors = ConjugatePriors(
        jnp.asarray(np.mean(alpha)), of_words, normal_inverse_wishart("part", p.origin), references
    )
    return corpus, in_current_precision(priors)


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


@partial(compiled, static=(3, 4))
def _searched(
    key: PRNGKeyArray,
    corpus: Corpus,
    priors: ConjugatePriors,
    num_parts: int,
    unshared: bool,
    first_part: int,
) -> tuple[Array, Array]:
    """Run the search for the best mode, and then give one feature to each empty part.

    A part that started empty would rarely gain features by itself.
    """
    references = _centroids(Shards(corpus), corpus.lengths) * (priors.references is not None)
    assignments, references = search(key, corpus, priors, references, num_parts, unshared)
    parts = jnp.arange(num_parts, dtype=jnp.int32)
    empty = jnp.bincount(assignments, length=num_parts) == 0
    chosen = parts * (len(assignments) // num_parts)
    assignments = assignments.at[chosen].set(jnp.where(empty, parts, assignments[chosen]))
    return assignments + jnp.int32(first_part), references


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
