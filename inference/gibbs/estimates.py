"""From assignments to the point estimate Θ̂, and from a draw of the sites to assignments.

Θ̂ means the same for every model, so that all are scored alike: the sites that a new image's density
depends on are at their mode given z, in unconstrained coordinates. Hyperparameters and the training
images' own sites stay as drawn. For a conjugate model that is the paper's Θ̂.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from sharedparts.inference.conditionals import Belief, point_estimate, sampled_references
from sharedparts.inference.density import is_likelihood
from sharedparts.inference.gibbs.given_assignments import move_for
from sharedparts.inference.problem import Problem
from sharedparts.inference.start.clusters import clustered, facing
from sharedparts.inference.start.first_assignments import first_assignments, nearest_built_in
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import State
from sharedparts.model.call import (
    Draw,
    Model,
    deterministic_values,
    latent_values,
    mixture_at,
)
from sharedparts.model.corpus import Corpus
from sharedparts.model.mixture import Mixture
from sharedparts.model.models import MODELS
from sharedparts.model.numerics.variates import pick_by_totals
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.new_images import call_for
from sharedparts.model.structure import Structure

_PASSES_FROM_A_DRAW, _PASSES_FROM_SCRATCH = 4, 20


def sample_assignments(
    rng_key: PRNGKeyArray,
    draw: Draw,
    corpus: Corpus,
    *,
    by_image: bool | None = None,
    model: Model | None = None,
    **model_kwargs: object,
) -> Int[Array, " feature"]:
    """Each feature's part, given one draw of the sites: how to recover z after NUTS or SVI.

    `by_image` says that part weights belong to images, as in LDA. It is only needed for a model
    without positions, on a corpus with as many images as categories. An edited model must be passed
    as `model`, with its arguments, as for `log_likelihood`.
    """
    if model is not None and model not in MODELS.values():
        call, _ = call_for(
            model, corpus, {name: np.asarray(x) for name, x in draw.items()}, model_kwargs
        )
        return draw_assignments(rng_key, mixture_at(call, draw), corpus)
    if model is None and model_kwargs:
        raise TypeError(f"The argument {next(iter(model_kwargs))!r} needs model= too.")
    parameters = Parameters.of_stock_sites(draw)
    if by_image is None and model is not None:
        by_image = model is MODELS["lda"]
    if by_image is None:
        by_image = len(parameters.part_weights) != corpus.num_categories
        labels = corpus.category_index
        ambiguous = parameters.part_mean is None and corpus.num_images == corpus.num_categories
        if (
            ambiguous
            and not isinstance(labels, jax.core.Tracer)
            and (labels != np.arange(len(corpus))).any()
        ):
            raise ValueError(
                "With as many images as categories, these draws could be LDA's or "
                "author-topic's. Pass by_image=True for LDA, or by_image=False."
            )
    mixture = jax.tree.map(jnp.asarray, parameters).mixture(corpus.category_index, by_image)
    return draw_assignments(rng_key, mixture, corpus)


@jax.jit
def draw_assignments(key: PRNGKeyArray, mixture: Mixture, corpus: Corpus) -> Int[Array, " feature"]:
    log_joints = mixture.log_joints()

    def assign(feature: tuple[Array, ...]) -> Array:
        return pick_by_totals(jax.nn.softmax(log_joints(*feature[:3])), feature[3])

    uniforms = jax.random.uniform(key, corpus.image_index.shape)
    return jax.lax.map(assign, (*mixture.features(corpus), uniforms), batch_size=1024)


def estimate(
    problem: Problem,
    assignments: Int[Array, " feature"],
    draw: Draw,
    belief: Belief | None = None,
    left_out: Bool[np.ndarray, " image"] | None = None,
) -> Draw:
    """Θ̂ given z, and given Gibbs/EM's belief about r or else the draw's r.

    The features of images that are `left_out` are not counted.
    """
    structure = problem.structure
    draw = {name: draw[name] for name in structure.latent}
    left_out = np.zeros(problem.corpus.num_images, bool) if left_out is None else left_out
    if structure.conjugate:
        belief = belief or sampled_references(problem, draw)  # Here, so as to compile only once.
        return _conjugate_estimate(problem, assignments, draw, belief, left_out)
    own = {*structure.image_sites}
    needed = _sites_behind(structure, own)
    free = {name: name in needed - own for name in draw}
    return _settled(problem, assignments, draw, free, left_out, _PASSES_FROM_A_DRAW)


def first_draw(
    key: PRNGKeyArray, problem: Problem, given: Draw
) -> tuple[Draw, Int[Array, " feature"]]:
    """The sites and assignments from which a chain starts: those `given`, and Θ̂ for the others."""
    structure = problem.structure
    if structure.conjugate:
        return _conjugate_start(key, problem, given)
    draw = _as_given(latent_values(problem.call), given)
    if "assignments" in given:
        assignments = given["assignments"].astype(jnp.int32)
    elif _sets_the_parts(problem, given):
        assignments = draw_assignments(key, mixture_at(problem.call, draw), problem.corpus)
    elif structure.appearance == "descriptor":
        assignments = clustered(key, problem.corpus, structure.num_parts, structure.clutter)
        if (mirror := structure.mirror) and mirror.flip not in given:
            parts = assignments - structure.clutter[0]
            draw[mirror.flip] = facing(problem.corpus, parts, structure.num_parts)
    else:
        assignments = _plain_assignments(key, problem) + structure.clutter[0]
    needed = _sites_behind(structure, set())
    free = {name: name in needed and name not in given for name in draw}
    nobody = np.zeros(problem.corpus.num_images, bool)
    found = _settled(problem, assignments, draw, free, nobody, _PASSES_FROM_SCRATCH)
    return {name: found[name] for name in draw}, assignments


def _sites_behind(structure: Structure, sites: set[str]) -> set[str]:
    """Those on which the likelihood depends, or the density of these sites."""
    return {
        name
        for step in structure.steps
        if step.kind not in ("walk", "carry", "sizes")
        if any(is_likelihood(term) or term in sites for term in step.terms)
        for name in step.sites
    }


def _sets_the_parts(problem: Problem, given: Draw) -> bool:
    """Whether the given values tell the parts apart, so that the assignments can follow them."""
    structure = problem.structure
    fixed = [name for name in (*given, *problem.held) if name != "assignments"]
    of_parts = [structure.roles.get(role) for role in ("word_probs", "part_mean")]
    dims = structure.dims
    return any(name in of_parts or (not structure.roles and "part" in dims[name]) for name in fixed)


def _as_given(draw: Draw, given: Draw) -> Draw:
    return {name: jnp.asarray(given.get(name, value), value.dtype) for name, value in draw.items()}


@jax.jit
def _plain_assignments(key: PRNGKeyArray, problem: Problem) -> Int[Array, " feature"]:
    return first_assignments(key, nearest_built_in(problem))[0]


@jax.jit
def _conjugate_start(key: PRNGKeyArray, problem: Problem, given: Draw) -> tuple[Draw, Array]:
    def estimated(draw: Draw, assignments: Array) -> Draw:
        statistics = problem.statistics(draw, assignments)
        return _as_given(
            point_estimate(problem, statistics, sampled_references(problem, draw), draw), given
        )

    follows = _sets_the_parts(problem, given) and "assignments" not in given
    may_search = not (
        follows or given.keys() & {"assignments", problem.structure.roles.get("reference")}
    )
    assignments, references = first_assignments(key, problem, may_search)
    draw = {
        name: x
        for name, x in latent_values(problem.call).items()
        if name in problem.structure.sites
    }
    centre = problem.corpus.positions.mean(axis=0) + jnp.zeros(
        (problem.num_banks, problem.num_parts, 1)
    )
    draw = _as_given(problem.updated(draw, reference=references, part_mean=centre), given)
    assignments = given.get("assignments", assignments).astype(jnp.int32)
    if follows:
        assignments = draw_assignments(
            key, problem.mixture(estimated(draw, assignments)), problem.corpus
        )
    return estimated(draw, assignments), assignments


def _counted(problem: Problem, assignments: Array, draw: Draw, left_out: Array) -> Statistics:
    mixture = problem.mixture(draw)
    seen, positions, images = mixture.features(problem.corpus)
    images = jnp.where(left_out[images], len(left_out), images)
    return Statistics.of(mixture, seen, positions, images, assignments)


@jax.jit
def _conjugate_estimate(
    problem: Problem, assignments: Array, draw: Draw, belief: Belief, left_out: Array
) -> Draw:
    statistics = _counted(problem, assignments, draw, left_out)
    draw = point_estimate(problem, statistics, belief, draw)
    return draw | deterministic_values(problem.call, problem.held | draw)


@jax.jit
def _settled(
    problem: Problem,
    assignments: Array,
    draw: Draw,
    free: dict[str, bool],
    left_out: Array,
    passes: int,
) -> Draw:
    """Take the `free` sites to their conditional modes in turn, several times over."""
    moves = [move_for(step) for step in problem.structure.steps if step.kind != "none"]
    # Spreads come last, since one that is set before its mean is far too wide.
    moves.sort(key=lambda move: not move.name.startswith("normal"))

    def one_pass(_: Array, draw: Draw) -> Draw:
        state = State(
            draw, assignments, _counted(problem, assignments, draw, left_out), None, {}, False
        )
        for move in moves:
            found = move.mode(problem, state) if move.mode else {}
            kept = {
                name: jnp.where(free[name] & jnp.isfinite(x), x, state.draw[name])
                for name, x in found.items()
            }
            state = state._replace(draw=state.draw | kept)
        return state.draw

    draw = jax.lax.fori_loop(0, passes, one_pass, draw)
    return draw | deterministic_values(problem.call, draw)
