"""From assignments to the point estimate Θ̂, and from a draw of the sites to assignments.

Θ̂ means the same for every model, so that all are scored alike: the sites that a new image's density
depends on are at their mode given z, in unconstrained coordinates. Hyperparameters and the training
images' own sites stay as drawn. For a conjugate model that is the paper's Θ̂.
"""

from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from sharedparts.inference.conditionals import ReferencePosterior, m_step
from sharedparts.inference.gibbs.given_assignments import move_for
from sharedparts.inference.problem import Problem
from sharedparts.inference.start.first_assignments import first_assignments
from sharedparts.inference.sweep import State
from sharedparts.model.call import Draw, Model
from sharedparts.model.corpus import Corpus
from sharedparts.model.fingerprints import is_likelihood
from sharedparts.model.mixture import Mixture
from sharedparts.model.models import MODELS
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.variates import pick_by_totals
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import mixture_at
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
        return draw_assignments(rng_key, mixture_at(call.program, draw), corpus)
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


@run_rarely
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
    belief: ReferencePosterior | None = None,
    left_out: Bool[np.ndarray, " image"] | None = None,
) -> Draw:
    """Θ̂ given z, and given Gibbs/EM's belief about r or else the draw's r.

    The features of images that are `left_out` are not counted.
    """
    structure = problem.structure
    draw = {name: draw[name] for name in structure.latent}
    left_out = np.zeros(problem.corpus.num_images, bool) if left_out is None else left_out
    own = {*structure.image_sites}
    free = {name: name in _sites_behind(structure, own) for name in draw}
    # The paper's θ of each image, in LDA, is part of its estimate.
    free |= dict.fromkeys(own - {structure.roles.get("part_weights")}, False)
    passes = 1 if structure.conjugate else _PASSES_FROM_A_DRAW
    draw = _conditional_mode(problem, assignments, draw, free, left_out, passes)
    return draw if belief is None else _given_belief(problem, assignments, draw, belief, left_out)


def first_draw(
    key: PRNGKeyArray, problem: Problem, given: Draw
) -> tuple[Draw, Int[Array, " feature"]]:
    """The sites and assignments from which a chain starts: those `given`, and Θ̂ for the others."""
    structure, follows = problem.structure, _sets_the_parts(problem, given)
    assignments, guesses = first_assignments(key, problem, given, may_search=not follows)
    given, needed = guesses | given, _sites_behind(structure, {*structure.image_sites})
    draw = _start_values(problem, {name: given[name] for name in given.keys() & structure.latent})
    may_reassign = "assignments" not in given and problem.corpus.num_features > 0
    if structure.marks and may_reassign:
        assignments = _permitted(key, problem, draw, assignments)
    free = {name: name in needed and name not in given for name in draw}
    if not structure.conjugate:  # Priors of the images' sites would shrink to fit a rough guess.
        free |= dict.fromkeys(needed - _sites_behind(structure, set()), False)
    nobody = np.zeros(problem.corpus.num_images, bool)
    passes = 2 if structure.conjugate else _PASSES_FROM_SCRATCH
    found = _conditional_mode(problem, assignments, draw, free, nobody, passes)
    if follows and may_reassign:
        assignments = draw_assignments(key, _mixture(problem, found), problem.corpus)
        found = _conditional_mode(problem, assignments, draw, free, nobody, passes)
    return {name: found[name] for name in draw}, assignments


def at_prior_modes(problem: Problem, draw: Draw, sites: Collection[str]) -> Draw:
    """The draw, with these sites at their modes given the others and no features."""
    free, everybody = {name: name in sites for name in draw}, np.ones(len(problem.corpus), bool)
    nowhere = np.zeros(problem.corpus.num_features, np.int32)
    found = _conditional_mode(problem, nowhere, draw, free, everybody, _PASSES_FROM_A_DRAW)
    return {name: found[name] for name in draw}


@run_rarely
def _permitted(key: PRNGKeyArray, problem: Problem, draw: Draw, assignments: Array) -> Array:
    """A feature whose marks rule its part out takes one that they allow, at random."""
    mixture = problem.mixture(draw)
    of_marks, (_, points, images) = mixture.mark_log_densities(), mixture.features(problem.corpus)

    def permitted(feature: tuple[Array, ...]) -> Array:
        point, image, part, uniform = feature
        allowed = jnp.stack(of_marks(point, image)).min(axis=0) != -jnp.inf
        return jnp.where(
            allowed[part] | ~allowed.any(), part, pick_by_totals(1.0 * allowed, uniform)
        )

    uniforms = streams.uniform(key, images.shape, stream=3)
    return jax.lax.map(permitted, (points, images, assignments, uniforms), batch_size=1024)


def _sites_behind(structure: Structure, sites: set[str]) -> set[str]:
    """Those on which the likelihood depends, or the density of these sites."""
    return {
        name
        for step in structure.steps
        if step.kind not in ("none", "discrete") and move_for(step).mode
        if any(is_likelihood(term) or term in sites for term in step.terms)
        for name in step.sites
    } - {structure.roles.get("alpha")}


def _sets_the_parts(problem: Problem, given: Draw) -> bool:
    """Whether the given values tell the parts apart, so that the assignments can follow them."""
    structure = problem.structure
    fixed = [name for name in (*given, *problem.held) if name != "assignments"]
    of_parts = [structure.roles.get(role) for role in ("word_probs", "part_mean")]
    dims = structure.dims
    return any(name in of_parts or (not structure.roles and "part" in dims[name]) for name in fixed)


_mixture = run_rarely(Problem.mixture)


@run_rarely
def _start_values(problem: Problem, given: Draw) -> Draw:
    """The given values, and the centre of the support for the other sites."""
    values = problem.program.values(given | problem.held)
    return {name: values[name] for name in problem.structure.latent}


@run_rarely
def _given_belief(
    problem: Problem, assignments: Array, draw: Draw, belief: ReferencePosterior, left_out: Array
) -> Draw:
    """Gibbs/EM's Gaussians are those of an M-step, which allows for the uncertainty of r."""
    image_parts = problem.statistics(draw, assignments, left_out).image_parts
    for owner, (mean, cov) in m_step(problem, image_parts, belief).items():
        draw = problem.updated(draw, **{f"{owner}_mean": mean.array(), f"{owner}_cov": cov.array()})
    return problem.program.with_deterministic(problem.updated(draw, reference=belief.mean.array()))


@partial(run_rarely, is_long=True)
def _conditional_mode(
    problem: Problem,
    assignments: Array,
    draw: Draw,
    free: dict[str, bool],
    left_out: Array,
    passes: int,
) -> Draw:
    """Take the `free` sites to their conditional modes in turn, several times over."""
    structure = problem.structure
    needed = _sites_behind(structure, {*structure.image_sites})
    steps = [step for step in dict.fromkeys(structure.steps) if needed.issuperset(step.sites)]
    # Spreads come last, since one that is set before its mean is far too wide.
    steps.sort(key=lambda step: not step.kind.startswith("normal"))
    modes = [mode for step in steps if (mode := move_for(step).mode)]

    def one_pass(_: Array, draw: Draw) -> Draw:
        statistics = problem.statistics(draw, assignments, left_out)
        for mode in modes:
            found = mode(problem, State(draw, assignments, statistics, None, {}, False))
            draw = draw | {
                n: jnp.where(free[n] & jnp.isfinite(x), x, draw[n]) for n, x in found.items()
            }
        return draw

    draw = jax.lax.fori_loop(0, passes, one_pass, draw)
    return draw | problem.program.values(draw | problem.held, {}, "deterministic")
