"""Likelihoods of new images under a run's point estimates."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.special import logsumexp

from sharedparts.model import Corpus, log_likelihood
from sharedparts.model.call import Draw
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.likelihood import Method, score_states
from sharedparts.results import Results

Scores = NDArray[np.float64]


def category_scores(
    results: Results, corpus: Corpus, method: Method = "integral", estimates: Draw | None = None
) -> Scores:
    """Eq. (13) for each image and category, by the run's estimates or by others like them."""
    check_scorable(results)
    estimates, train = estimates or results.estimates, results.task.corpus
    if weights_by_image(results):
        return _by_nearest_images(corpus, estimates, train)
    with precision(results.float64):
        return log_likelihood(corpus, estimates, method=method)


def own_category_scores(results: Results, corpus: Corpus) -> Scores:
    """Eq. (13) for each image under its own category alone, which is much quicker."""
    if weights_by_image(results):
        return category_scores(results, corpus)[np.arange(len(corpus)), corpus.category_index]
    with precision(results.float64):
        scores, _ = score_states(corpus, results.estimates, corpus.category_index[:, None])
    return logsumexp(scores[..., 0], axis=1) - np.log(scores.shape[1])


def best_references(results: Results, corpus: Corpus) -> NDArray[np.float64]:
    """The most probable r of each image, under the first chain and the likeliest category."""
    check_scorable(results)
    if "reference_mean" not in results.estimates:
        raise ValueError("This run has no reference positions. Fit it with reference=True.")
    first = {name: values[:1] for name, values in results.estimates.items()}
    categories = np.tile(np.arange(results.task.corpus.num_categories), (len(corpus), 1))
    with precision(results.float64):
        scores, references = score_states(corpus, first, categories)
    return references[np.arange(len(corpus)), 0, scores[:, 0].argmax(axis=1)]


def check_scorable(results: Results) -> None:
    if results.changed_site:
        raise ValueError(
            f"The model's site {results.changed_site!r} has been edited, so eq. (14) is not its "
            "likelihood and new images cannot be scored. The posterior is still available."
        )


def weights_by_image(results: Results) -> bool:
    """Whether θ belongs to the image, as in LDA."""
    if "posterior" in results.posterior.children:
        return "image" in results.posterior["posterior"]["part_weights"].dims
    return "image" in results.task.call().plates()["part_weights"].values()


def _by_nearest_images(corpus: Corpus, estimates: Draw, train: Corpus) -> Scores:
    """LDA knows no categories, so a new image takes the θ of one of a category's own images."""
    shape = len(corpus), corpus.num_words
    counts = coo_array((np.ones(corpus.num_features), (corpus.image_index, corpus.words)), shape)
    tables = np.log(estimates["part_weights"].astype(float) @ estimates["word_probs"])
    scores = logsumexp([counts @ table.T for table in tables], axis=0) - np.log(len(tables))
    members = train.category_index == np.arange(train.num_categories)[:, None]
    shares = members / np.maximum(members.sum(axis=1, keepdims=True), 1)
    return np.column_stack([logsumexp(scores, axis=1, b=share) for share in shares])
