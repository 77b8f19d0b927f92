"""Likelihoods of new images under a run's point estimates."""

import warnings

import numpy as np
from numpy.typing import NDArray

from sharedparts.model import Corpus
from sharedparts.model.corpus import UNLABELLED, nouns_of
from sharedparts.model.numerics.precision import precision
from sharedparts.model.numerics.trees import take
from sharedparts.model.scoring.contenders import contenders
from sharedparts.model.scoring.replicates import Replicates, pooled
from sharedparts.model.scoring.scorer import every_category
from sharedparts.model.scoring.stock import Method, score_states
from sharedparts.runs.results import Results

Scores = NDArray[np.float64]


def category_scores(results: Results, corpus: Corpus, method: Method = "integral") -> Scores:
    """Return log p(image | category) for each image and category, by eq. (13)."""
    return pooled(score_replicates(results, corpus, method))


def score_replicates(results: Results, corpus: Corpus, method: Method = "integral") -> Replicates:
    with precision(results.float64):
        return results.scorer().replicates(corpus, method)


def score_errors(
    results: Results, corpus: Corpus, replicates: Replicates, method: Method
) -> Scores:
    with precision(results.float64):
        return results.scorer().errors(corpus, replicates, method)


def label_scores(results: Results, corpus: Corpus, only_best: bool = False) -> Scores:
    """`category_scores`, with a warning about any label that should not be trusted.

    With `only_best`, the scores need only be good enough to show which is highest.
    """
    scorer, train = results.scorer(), results.task.corpus
    with precision(results.float64):
        replicates = contenders(scorer, corpus) if only_best else scorer.replicates(corpus)
    scores, nouns = pooled(replicates, for_labels=True), nouns_of(train)
    if (without := undecided(scores, corpus)).any():
        warnings.warn(
            f"No category is more likely than another for {without.sum()} of the {nouns.image}s, "
            f"such as {corpus.names[without.argmax()]}. It has no {nouns.feature}s, or has zero "
            "probability under every category.",
            stacklevel=3,
        )
    if unseen := np.setdiff1d(scores[~without].argmax(axis=1), train.category_index).tolist():
        warnings.warn(
            f"The category {train.categories[unseen[0]]!r} is predicted from its prior alone, "
            "since it had no training data. Give it some, or leave it out with "
            "Corpus.with_categories and fit again.",
            stacklevel=3,
        )
    return scores


def undecided(scores: Scores, corpus: Corpus) -> NDArray[np.bool_]:
    """Which images have no evidence for any label."""
    best = scores.max(axis=1)
    is_tied = np.isclose(scores, best[:, None], 0, 0.2).all(axis=1) & (scores.shape[1] > 1)
    return ~np.isfinite(best) | (is_tied & (corpus.lengths == 0))


def check_tells_categories_apart(results: Results) -> None:
    if results.task.corpus.categories == (UNLABELLED,):
        raise ValueError(
            "This run was fitted without labels, so it cannot predict any. Fit again with "
            "labels, or use explain to see the parts."
        )
    if not results.structure.uses_category:
        raise ValueError(
            "This model gives an image the same density whatever its category, so it cannot "
            "predict one. Let the weights or the positions depend on corpus.category_index."
        )


def best_references(results: Results, corpus: Corpus) -> NDArray[np.float64]:
    """The most probable r of each image, under the first chain and the likeliest category."""
    scorer = results.scorer()
    if not results.structure.images_move:
        raise ValueError("This run has no reference positions. Fit it with reference=True.")
    with precision(results.float64):
        if results.structure.scoring == "model":
            best = category_scores(results, corpus).argmax(axis=1).tolist()
            return np.array(
                [scorer.placed(corpus[m], category, 0)[1] for m, category in enumerate(best)]
            )
        categories = every_category(corpus, results.task.corpus.num_categories)
        scores, references = score_states(
            corpus, take(results.parameters, slice(1)), categories, sampled_up_to=-1
        )
    return references[np.arange(len(corpus)), 0, scores[:, 0, :, 0].argmax(axis=1)]
