"""Folds of the training photos, for scoring each as if it were new."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import NDArray

from sharedparts.inference.gibbs.estimates import estimate
from sharedparts.inference.problem import read_problem
from sharedparts.inference.reading.summary import parameters_of
from sharedparts.model import Corpus
from sharedparts.model.numerics.plane import stacked, take
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.likelihood import every_category
from sharedparts.results import Results

_NUM_FOLDS, _FEWEST_IMAGES, _MOST_IMAGES = 5, 100, 250
_BUDGET = 3e8  # Of features × parts × categories: some seconds for each chain.


def photo_folds(corpus: Corpus, num_folds: int) -> NDArray[np.intp]:
    """A photo and its mirror image share a name, and so a fold. A lone photo has none: -1."""
    folds, names = np.full(len(corpus), -1), np.array(corpus.names)
    for category in range(corpus.num_categories):
        members = corpus.category_index == category
        distinct, photo = np.unique(names[members], return_inverse=True)
        if len(distinct) > 1:
            folds[members] = (photo + category) % num_folds
    return folds


def as_if_new(
    results: Results,
) -> tuple[Int[np.ndarray, " image"], Float[np.ndarray, "image chain category"]]:
    """Some training images, and their scores with their fold taken out of the counts behind Θ̂.

    That needs no second fit. Without conditionals nothing can be taken out, and there are none.
    """
    if "as if new" in results.cache:
        return results.cache["as if new"]
    corpus, scorer = results.task.corpus, results.scorer()
    folds, num_chains = photo_folds(corpus, _NUM_FOLDS), results.task.recipe["num_chains"]
    scores = np.full((len(corpus), num_chains, corpus.num_categories), np.nan)
    cost = corpus.lengths.mean() * results.structure.num_parts * corpus.num_categories
    count = int(np.clip(_BUDGET / max(cost, 1), _FEWEST_IMAGES, _MOST_IMAGES))
    with precision(results.float64):
        problem = read_problem(call := results.task.call(), results.task.structure())
        for fold in np.unique(folds[folds >= 0]) if problem.structure.has_estimates else ():
            left_out = folds == fold
            states = stacked(
                [
                    estimate(problem, assignments, take(results.estimates, chain), None, left_out)
                    for chain, assignments in enumerate(np.asarray(results.assignments))
                ]
            )
            parameters = parameters_of(call, problem.structure, states)
            if results.structure.scoring == "lda":  # An image must not be compared with its own θ.
                parameters.part_weights[:, left_out] = 1 / problem.num_parts
            images = np.flatnonzero(left_out)
            images = np.random.default_rng(fold).permutation(images)[: count // _NUM_FOLDS]
            without = dataclasses.replace(
                scorer, states=states, parameters=parameters, call=lambda: call
            )
            choices = every_category(corpus[images], corpus.num_categories)
            scores[images] = without.by_state(corpus[images], choices)
    scored = np.flatnonzero(~np.isnan(scores).any(axis=(1, 2)))
    results.cache["as if new"] = scored, scores[scored]
    return results.cache["as if new"]
