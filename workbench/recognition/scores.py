"""Likelihoods of new images under a run's point estimates."""

import numpy as np
from numpy.typing import NDArray

from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED
from sharedparts.model.numerics.plane import take
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.likelihood import Method, every_category, score_states
from sharedparts.results import Results

Scores = NDArray[np.float64]


def category_scores(results: Results, corpus: Corpus, method: Method = "integral") -> Scores:
    """Eq. (13) for each image and category."""
    with precision(results.float64):
        return results.scorer().by_category(corpus, method)


def check_tells_categories_apart(results: Results) -> None:
    if results.task.corpus.categories == (UNLABELLED,):
        raise ValueError(
            "This run was fitted without labels, so it has none to give. It can still show a "
            "photo's parts: see explain."
        )
    if not results.structure.uses_category:
        raise ValueError(
            "This model gives an image the same density whatever its category, so it cannot "
            "predict one. Let the weights or the places depend on corpus.category_index."
        )


def best_references(results: Results, corpus: Corpus) -> NDArray[np.float64]:
    """The most probable r of each image, under the first chain and the likeliest category."""
    scorer = results.scorer()
    if not results.structure.images_move:
        raise ValueError("This run has no reference positions. Fit it with reference=True.")
    with precision(results.float64):
        if results.structure.scoring == "model":
            best = scorer.by_category(corpus).argmax(axis=1).tolist()
            return np.array(
                [scorer.placed(corpus[m], category, 0)[1] for m, category in enumerate(best)]
            )
        categories = every_category(corpus, results.task.corpus.num_categories)
        scores, references = score_states(corpus, take(results.parameters, slice(1)), categories)
    return references[np.arange(len(corpus)), 0, scores[:, 0].argmax(axis=1)]
