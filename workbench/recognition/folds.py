"""Approximate cross-validation, which scores training images as if they were new.

The scores are used to calibrate probabilities, to set the threshold for abstaining, and to measure
the agreement between chains.
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import NDArray

from sharedparts.inference import algorithms
from sharedparts.inference.chains import advanced
from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.gibbs.kernel import GibbsKernel
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.call import Draw
from sharedparts.model.corpus import with_observations_at
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import stacked, take
from sharedparts.model.scoring.scorer import every_category
from sharedparts.runs.results import Results

_NUM_FOLDS, _FEWEST_IMAGES, _MOST_IMAGES = 5, 100, 250
_SWEEPS_WITHOUT_THE_FOLD = 6
_BUDGET = 3e8  # A limit on features × parts × categories, which takes a few seconds per chain.


def photo_folds(corpus: Corpus, num_folds: int) -> NDArray[np.intp]:
    """Assign each image to a fold, stratified by category.

    A photo and its reflection share a name, and therefore a fold. A category's only photo cannot be
    held out, and gets −1.
    """
    folds, names = np.full(len(corpus), -1), np.array(corpus.names)
    for category in range(corpus.num_categories):
        members = corpus.category_index == category
        distinct, photo = np.unique(names[members], return_inverse=True)
        if len(distinct) > 1:
            folds[members] = (photo + category) % num_folds
    return folds


def cross_validated_scores(
    results: Results,
) -> tuple[Int[np.ndarray, " image"], Float[np.ndarray, "image chain category"]]:
    """Return the indices of some training images, and their cross-validated scores.

    Each fold is removed from each chain's last state, so no second fit is needed. That requires the
    model's conditional distributions. For a model without them, no images are returned.
    """
    if "cross-validated scores" in results.cache:
        return results.cache["cross-validated scores"]
    corpus, scorer = results.task.corpus, results.scorer()
    folds, num_chains = photo_folds(corpus, _NUM_FOLDS), results.task.recipe["num_chains"]
    scores = np.full((len(corpus), num_chains, corpus.num_categories), np.nan)
    cost = corpus.lengths.mean() * results.structure.num_parts * corpus.num_categories
    count = int(np.clip(_BUDGET / max(cost, 1), _FEWEST_IMAGES, _MOST_IMAGES))
    with precision(results.float64):
        problem = read_problem(call := results.task.call(), results.task.structure())
        used = np.unique(folds[folds >= 0])[: max(round(_NUM_FOLDS * count / len(corpus)), 1)]
        for fold in used if problem.structure.has_estimates else ():
            left_out = folds == fold
            states = stacked(
                [_estimate_without(results, problem, left_out, x) for x in range(num_chains)]
            )
            parameters = parameters_of(call, problem.structure, states)
            # An image must not be scored with the θ that was fitted to it.
            if results.structure.scoring == "lda":
                parameters.part_weights[:, left_out] = 1 / problem.num_parts
            images = np.flatnonzero(left_out)
            images = np.random.default_rng(fold).permutation(images)[: count // len(used)]
            without = dataclasses.replace(
                scorer, states=states, parameters=parameters, call=lambda: call
            )
            choices = every_category(corpus[images], corpus.num_categories)
            scores[images] = without.by_state(corpus[images], choices)
    scored = np.flatnonzero(~np.isnan(scores).any(axis=(1, 2)))
    results.cache["cross-validated scores"] = scored, scores[scored]
    return results.cache["cross-validated scores"]


def _estimate_without(
    results: Results, problem: Problem, left_out: NDArray[np.bool_], chain: int
) -> Draw:
    """Return a chain's point estimate Θ̂ with some images left out.

    Subtracting their features from the counts is not enough, because the other features'
    assignments were sampled given them. A Gibbs sampler therefore first runs a few sweeps without
    those images.
    """
    assignments, draw = np.asarray(results.assignments)[chain], take(results.estimates, chain)
    make = algorithms().get(results.task.recipe["inference"])
    kernel = make and make(results.task.fitted_call().model)
    if not (results.forgets and isinstance(kernel, GibbsKernel)):
        return estimate(problem, assignments, draw, None, left_out)
    # Turn the held-out features into padding at the end, so that the arrays keep their shapes and
    # the fit's compiled code can be reused.
    corpus = jax.device_get(problem.corpus)
    is_padding = left_out[corpus.image_index]
    order = np.argsort(is_padding, kind="stable")
    # Set the held-out lengths to zero only for conjugate models. Only the collapsed samplers use
    # the lengths, and an edited model may divide by them.
    lengths = corpus.lengths * ~(left_out & problem.structure.conjugate)
    corpus = dataclasses.replace(
        with_observations_at(corpus, order),
        image_index=np.where(is_padding, len(corpus), corpus.image_index)[order].astype(np.int32),
        offsets=np.cumsum([0, *lengths], dtype=np.int32),
    )
    problem = problem.on(jax.device_put(corpus))
    given = {name: draw[name] for name in problem.structure.latent}
    key = jax.device_put(np.array([1, chain], np.uint32))
    state = kernel.first_state(
        key, problem, _SWEEPS_WITHOUT_THE_FOLD, given | {"assignments": assignments[order]}
    )
    state, _ = advanced(
        kernel.without_model(), problem, jax.device_get(state), _SWEEPS_WITHOUT_THE_FOLD
    )
    return estimate(problem, state.assignments, state.draw, state.reference_posterior)
