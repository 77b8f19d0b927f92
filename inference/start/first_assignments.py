"""The assignments from which all algorithms start."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.start.mode_search import num_rounds, search
from sharedparts.model import Priors, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import Draw, ModelCall, latent_values
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.moments import sum_by


def first_assignments(
    key: PRNGKeyArray, problem: Problem, may_search: bool = True
) -> tuple[Int[Array, " feature"], Float[Array, "image 2"]]:
    """For a conjugate model: assignments that occupy every part, and an r for each image.

    A small problem is searched for its best mode. A large one starts from random assignments and
    the images' centroids.
    """
    references = _centroids(problem) * (problem.priors.references is not None)
    if not (may_search and num_rounds(problem)):
        return _dealt(key, problem.corpus.num_features, problem.num_parts), references
    assignments, references = search(key, problem, references)
    return _occupying_all(assignments, problem.num_parts), references


def nearest_built_in(problem: Problem) -> Problem:
    """The built-in model most like an edited one, under its `Priors` or the default ones."""
    call, structure, corpus = problem.call, problem.structure, problem.corpus
    stated = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Priors)]
    model = unshared_parts if structure.unshared else shared_parts
    if not structure.has_positions:
        model = lda if structure.weights_by_image else author_topic
    if corpus.num_axes != 2:  # The search works in the plane of greatest spread.
        centred = jnp.pad(corpus.positions - corpus.positions.mean(axis=0), [(0, 0), (0, 1)])
        plane = jnp.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]
        corpus, stated = dataclasses.replace(corpus, positions=centred @ plane, num_axes=2), []
    priors = stated[0] if stated else Priors(origin=corpus.positions.mean(axis=0))
    plain = ModelCall(model, (corpus, structure.num_parts, priors, structure.images_move), {})
    return read_problem(plain, read_structure(plain))


def check_given(given: Draw, problem: Problem) -> None:
    """Refuse `init_params` that do not fit the model."""
    structure, count = problem.structure, problem.corpus.num_features
    shapes = latent_values.eval_shape(problem.call) if given.keys() - {"assignments"} else {}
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


def _occupying_all(assignments: Int[Array, " feature"], num_parts: int) -> Int[Array, " feature"]:
    """Give each empty part a feature, since it would rarely revive by itself."""
    stride, parts = len(assignments) // num_parts, jnp.arange(num_parts, dtype=jnp.int32)
    empty = jnp.bincount(assignments, length=num_parts) == 0
    return assignments.at[parts * stride].set(jnp.where(empty, parts, assignments[parts * stride]))


def _centroids(problem: Problem) -> Float[Array, "image 2"]:
    corpus = problem.corpus
    centre = corpus.positions.mean(axis=0)
    offsets = sum_by(corpus.positions - centre, corpus.image_index, corpus.num_images)
    return offsets / jnp.maximum(corpus.lengths, 1)[:, None]


def _dealt(key: PRNGKeyArray, num_features: int, num_parts: int) -> Int[Array, " feature"]:
    """Deal the parts out like cards, each round from a random part.

    All parts start broad and alike, and draw apart gradually. That finds better modes than
    starting from spatial clusters, which tend to stay split or merged.
    """
    rounds, places = jnp.divmod(jnp.arange(num_features, dtype=jnp.int32), num_parts)
    firsts = (streams.uniform(key, (num_features // num_parts + 1,)) * num_parts).astype(jnp.int32)
    return (firsts[rounds] + places) % num_parts
