"""The assignments from which all algorithms start."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.start.clusters import clustered, initial_flips
from sharedparts.inference.start.mode_search import MOST_PARTS, num_rounds, search
from sharedparts.model import Corpus, Priors, author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import compiled, run_rarely
from sharedparts.model.numerics.moments import sum_by


def first_assignments(
    key: PRNGKeyArray, problem: Problem, given: Draw, may_search: bool
) -> tuple[Int[Array, " feature"], Draw]:
    """Assignments that occupy every part, unless they are given, and guesses at the images' sites.

    Descriptors are clustered. With words, a small problem is searched for its best mode, under the
    nearest built-in model if need be, and a large one starts from random assignments.
    """
    structure, corpus = problem.structure, problem.corpus
    reference = structure.roles["reference"] if structure.samples("reference") else None
    guesses = {reference: _centroids(corpus)} if reference else {}
    if "assignments" in given:
        return given["assignments"].astype(jnp.int32), guesses
    if structure.appearance == "descriptor":
        assignments = clustered(key, corpus, structure.num_parts, structure.clutter)
        if mirror := structure.mirror:
            guesses[mirror.flip] = initial_flips(
                corpus, assignments, structure.num_parts, structure.clutter[0]
            )
        return assignments, guesses
    may_search &= (
        reference not in given and structure.has_positions and structure.num_parts <= MOST_PARTS
    )
    plain = nearest_built_in(problem) if may_search and not structure.conjugate else problem
    if not (may_search and num_rounds(plain)):
        return _dealt(key, corpus.num_features, structure.num_parts, structure.clutter[0]), guesses
    assignments, references = _searched(key, plain, structure.clutter[0])
    return assignments, {reference: references} if reference else {}


def nearest_built_in(problem: Problem) -> Problem:
    """The built-in model most like an edited one, under its `Priors` or the default ones."""
    structure, (corpus, stated) = (
        problem.structure,
        jax.device_get((problem.corpus, problem.stated_priors)),
    )
    model = unshared_parts if structure.unshared else shared_parts
    if not structure.has_positions:
        model = lda if structure.weights_by_image else author_topic
    if corpus.num_axes != 2:  # The search works in the plane of greatest spread.
        centred = np.pad(corpus.positions - corpus.positions.mean(axis=0), [(0, 0), (0, 1)])
        plane = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]
        corpus, stated = dataclasses.replace(corpus, positions=centred @ plane), None
    priors = stated or Priors(origin=corpus.positions.mean(axis=0))
    plain = ModelCall(model, (corpus, structure.num_parts, priors, structure.images_move), {})
    with jax.core.eval_context():
        return read_problem(plain, read_structure(plain))


def check_given(given: Draw, problem: Problem) -> None:
    """Refuse `init_params` that do not fit the model."""
    structure, count = problem.structure, problem.corpus.num_features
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


@compiled
def _searched(key: PRNGKeyArray, problem: Problem, first_part: int) -> tuple[Array, Array]:
    """An empty part would rarely revive by itself, so each is given a feature."""
    references = _centroids(problem.corpus) * (problem.priors.references is not None)
    assignments, references = search(key, problem, references)
    parts = jnp.arange(problem.num_parts, dtype=jnp.int32)
    empty, chosen = (
        jnp.bincount(assignments, length=len(parts)) == 0,
        parts * (len(assignments) // len(parts)),
    )
    assignments = assignments.at[chosen].set(jnp.where(empty, parts, assignments[chosen]))
    return assignments + jnp.int32(first_part), references


@run_rarely
def _centroids(corpus: Corpus) -> Float[Array, "image 2"]:
    centre = corpus.positions.mean(axis=0)
    offsets = sum_by(corpus.positions - centre, corpus.image_index, corpus.num_images)
    return offsets / jnp.maximum(corpus.lengths, 1)[:, None]


@partial(run_rarely, static=(1, 2, 3))
def _dealt(
    key: PRNGKeyArray, num_features: int, num_parts: int, first_part: int
) -> Int[Array, " feature"]:
    """Deal the parts out like cards, each round from a random part.

    All parts start broad and alike, and draw apart gradually. That finds better modes than
    starting from spatial clusters, which tend to stay split or merged.
    """
    rounds, places = jnp.divmod(jnp.arange(num_features, dtype=jnp.int32), num_parts)
    firsts = (streams.uniform(key, (num_features // num_parts + 1,)) * num_parts).astype(jnp.int32)
    return first_part + (firsts[rounds] + places) % num_parts
