"""Point estimates given the assignments z, and draws of z given the sites.

New images are scored under a point estimate, which the paper calls Θ̂. It has one definition for
every model, so that all models are scored alike. The sites on which a new image's density depends
are set to their mode given z, in unconstrained coordinates. Hyperparameters, and sites that belong
to the training images, keep their sampled values. For a conjugate model this gives the paper's Θ̂.

The same search for a conditional mode gives the values from which a chain starts.
"""

from collections.abc import Collection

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
from sharedparts.model.models import shared_parts
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.variates import pick_by_totals
from sharedparts.model.program import mixture_at
from sharedparts.model.scoring.new_images import call_for
from sharedparts.model.structure import Structure

_PASSES_FROM_A_DRAW, _PASSES_FROM_SCRATCH = 4, 20


def sample_assignments(
    rng_key: PRNGKeyArray,
    draw: Draw,
    corpus: Corpus,
    *,
    model: Model = shared_parts,
    **model_kwargs: object,
) -> Int[Array, " feature"]:
    """Draw the part of every feature, given one draw of the sites.

    NUTS and SVI sum the assignments out of the likelihood. Use this function to recover them.

    Args:
        rng_key: A JAX random key.
        draw: One value per site, without axes for chains or draws.
        corpus: The corpus to which the model was fitted.
        model: The model that was fitted.
        **model_kwargs: The model's other arguments, as for `log_likelihood`.

    Returns:
        An integer array that holds the part of each feature.

    Example:
        Recover the assignments for the last draw of a run::

            draw = {name: values[-1] for name, values in mcmc.get_samples().items()}
            parts = sample_assignments(jax.random.key(1), draw, corpus)
    """
    # Only the shapes are needed to find the model's arguments, so the draw may be traced.
    blanks = {name: np.zeros(np.shape(x)) for name, x in draw.items()}
    call, _ = call_for(model, corpus, blanks, model_kwargs)
    if missing := call.program.latent.keys() - draw.keys():
        raise ValueError(f"The draw lacks the site {min(missing)!r}. Give a value of every site.")
    return draw_assignments(rng_key, mixture_at(call.program, draw), corpus)


@run_rarely
def draw_assignments(key: PRNGKeyArray, mixture: Mixture, corpus: Corpus) -> Int[Array, " feature"]:
    """Draw each feature's part independently, from its conditional under the mixture."""
    log_joints = mixture.log_joints()

    def assign(feature: tuple[Array, ...]) -> Array:
        return pick_by_totals(jax.nn.softmax(log_joints(*feature[:3])), feature[3])

    uniforms = jax.random.uniform(key, corpus.image_index.shape)
    return jax.lax.map(assign, (*mixture.features(corpus), uniforms), batch_size=1024)


def estimate(
    problem: Problem,
    assignments: Int[Array, " feature"],
    draw: Draw,
    reference_posterior: ReferencePosterior | None = None,
    left_out: Bool[np.ndarray, " image"] | None = None,
) -> Draw:
    """Compute the point estimate Θ̂ given the assignments.

    Args:
        problem: The model and its data.
        assignments: The part of each feature.
        draw: The current values of the sites. Sites that are not estimated keep these values.
        reference_posterior: Gibbs/EM's posterior of the reference positions. If it is None, the
            estimate is conditional on the reference positions in the draw.
        left_out: For each image, whether to ignore its features.

    Returns:
        The values of the latent and deterministic sites.
    """
    structure = problem.structure
    draw = {name: draw[name] for name in structure.latent}
    left_out = np.zeros(problem.corpus.num_images, bool) if left_out is None else left_out
    own = {*structure.image_sites}
    free = {name: name in _sites_behind(structure, own) for name in draw}
    # Sites of the training images keep their values, except that LDA's part weights per image are
    # estimated.
    free |= dict.fromkeys(own - {structure.roles.get("part_weights")}, False)
    passes = 1 if structure.conjugate else _PASSES_FROM_A_DRAW
    draw = _conditional_mode(problem, assignments, draw, free, left_out, passes)
    return (
        draw
        if reference_posterior is None
        else _given_reference_posterior(problem, assignments, draw, reference_posterior, left_out)
    )


def first_draw(
    key: PRNGKeyArray, problem: Problem, given: Draw
) -> tuple[Draw, Int[Array, " feature"]]:
    """Return the values of the sites and the assignments from which a chain starts.

    Values in `given` are used as they are. Other sites are set to Θ̂ given the first assignments.
    """
    structure, follows = problem.structure, sets_the_parts(problem, given)
    assignments, guesses = first_assignments(key, problem, given)
    given, needed = guesses | given, _sites_behind(structure, {*structure.image_sites})
    draw = _start_values(problem, {name: given[name] for name in given.keys() & structure.latent})
    may_reassign = "assignments" not in given and problem.corpus.num_features > 0
    if structure.marks and problem.corpus.num_features > 0:
        assignments = _permitted(key, problem, draw, assignments)
    free = {name: name in needed and name not in given for name in draw}
    # Do not optimise the priors of per-image sites, which would shrink to fit rough guesses.
    if not structure.conjugate:
        free |= dict.fromkeys(needed - _sites_behind(structure, set()), False)
    nobody = np.zeros(problem.corpus.num_images, bool)
    passes = 2 if structure.conjugate else _PASSES_FROM_SCRATCH
    found = _conditional_mode(problem, assignments, draw, free, nobody, passes)
    if follows and may_reassign:
        assignments = draw_assignments(key, _mixture(problem, found), problem.corpus)
        found = _conditional_mode(problem, assignments, draw, free, nobody, passes)
    return {name: found[name] for name in draw}, assignments


def at_prior_modes(problem: Problem, draw: Draw, sites: Collection[str]) -> Draw:
    """Return the draw with these sites at their modes given the other sites and no data."""
    free, everybody = {name: name in sites for name in draw}, np.ones(len(problem.corpus), bool)
    nowhere = np.zeros(problem.corpus.num_features, np.int32)
    found = _conditional_mode(problem, nowhere, draw, free, everybody, _PASSES_FROM_A_DRAW)
    return {name: found[name] for name in draw}


@run_rarely
def _permitted(key: PRNGKeyArray, problem: Problem, draw: Draw, assignments: Array) -> Array:
    """Reassign each feature whose marks are impossible under its part to a random allowed one."""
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
    """Return the sites that enter the likelihood or the density of one of `sites`.

    Only sites whose move can find a conditional mode are included, and α never is.
    """
    return {
        name
        for step in structure.steps
        if step.kind not in ("none", "discrete") and move_for(step).mode
        if any(is_likelihood(term) or term in sites for term in step.terms)
        for name in step.sites
    } - {structure.roles.get("alpha")}


def sets_the_parts(problem: Problem, given: Draw) -> bool:
    """Return whether given or held values distinguish the parts from each other.

    If they do, the first assignments should be drawn to match those values.
    """
    structure = problem.structure
    fixed = [name for name in (*given, *problem.held) if name != "assignments"]
    of_parts = [structure.roles.get(role) for role in ("word_probs", "part_mean")]
    if structure.roles:
        return any(name in of_parts for name in fixed)
    return any(name in problem.held or "part" in structure.dims[name] for name in fixed)


_mixture = run_rarely(Problem.mixture)


@run_rarely
def _start_values(problem: Problem, given: Draw) -> Draw:
    """Return the given values, with every other latent site at the centre of its support."""
    values = problem.program.values(given | problem.held)
    return {name: values[name] for name in problem.structure.latent}


@run_rarely
def _given_reference_posterior(
    problem: Problem,
    assignments: Array,
    draw: Draw,
    reference_posterior: ReferencePosterior,
    left_out: Array,
) -> Draw:
    """Set the Gaussians by an M-step, which allows for the uncertainty of r, and r to its mean."""
    image_parts = problem.statistics(draw, assignments, left_out).image_parts
    for owner, (mean, cov) in m_step(problem, image_parts, reference_posterior).items():
        draw = problem.updated(draw, **{f"{owner}_mean": mean.array(), f"{owner}_cov": cov.array()})
    return problem.program.with_deterministic(
        problem.updated(draw, reference=reference_posterior.mean.array())
    )


@run_rarely
def _conditional_mode(
    problem: Problem,
    assignments: Array,
    draw: Draw,
    free: dict[str, bool],
    left_out: Array,
    passes: int,
) -> Draw:
    """Maximise by coordinate ascent over the sites that are marked as `free`.

    Each of the `passes` moves every such site to, or towards, its mode given the other sites and z.
    """
    structure = problem.structure
    needed = _sites_behind(structure, {*structure.image_sites})
    steps = [step for step in dict.fromkeys(structure.steps) if needed.issuperset(step.sites)]
    # Update means before scales, since a scale about a poor mean would be far too large.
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
