"""Likelihood ratios of a category against the background (section 3.3 of the paper)."""

import numpy as np
import scipy

from sharedparts.fitting.sampling import background_of
from sharedparts.model import Corpus
from sharedparts.model.numerics.precision import precision
from sharedparts.model.scoring.replicates import pooled
from sharedparts.model.scoring.scorer import Scorer
from sharedparts.recognition.scores import Scores, category_scores
from sharedparts.runs.results import Results


def likelihood_ratios(results: Results, corpus: Corpus, scores: Scores | None = None) -> Scores:
    """Return log p(image | category) − log p(image | background).

    `scores` is the first term, if it is already known. Without a background model, the second term
    comes from `under_the_average_image`.
    """
    scores = category_scores(results, corpus) if scores is None else scores
    if (background := background_of(results)) is None or results.background_parameters is None:
        return scores - per_image(corpus, under_the_average_image(results, corpus))[:, None]
    train, estimates = background
    call = results.task.on(train).call
    with precision(results.float64):
        scorer = Scorer(results.structure, train, estimates, results.background_parameters, call)
        return scores - pooled(scorer.replicates(corpus))


def under_the_average_image(results: Results, corpus: Corpus) -> Scores:
    """Return each feature's log density under a one-part model of all the training features."""
    train = results.task.corpus
    if results.structure.appearance == "word":
        counts = np.bincount(train.words, minlength=train.num_words) + 1
        terms = np.log(counts / counts.sum())[corpus.words]
    else:
        mean, sd = train.descriptors.mean(axis=0), train.descriptors.std(axis=0)
        sd = np.maximum(sd, 1e-3 * train.descriptor_scale)
        terms = scipy.stats.norm.logpdf(corpus.descriptors, mean, sd).sum(axis=1)
    if results.structure.has_positions:
        cov = np.cov(train.positions.T, bias=True) + 1e-6 * train.spread**2 * np.eye(train.num_axes)
        terms += scipy.stats.multivariate_normal(train.positions.mean(axis=0), cov).logpdf(
            corpus.positions
        )
    for name in results.structure.marks:
        known, values = (x.mark_values[name] for x in (train, corpus))
        known, present = known[~np.isnan(known)], ~np.isnan(values)
        if name in train.mark_levels:
            counts = np.bincount(known.astype(int), minlength=len(train.mark_levels[name])) + 1
            terms[present] += np.log(counts / counts.sum())[values[present].astype(int)]
        elif len(known):
            terms[present] += scipy.stats.norm(known.mean(), known.std() or 1).logpdf(
                values[present]
            )
    return terms


def per_image(corpus: Corpus, terms: Scores) -> Scores:
    return np.bincount(corpus.image_index, terms, len(corpus)).astype(float)
