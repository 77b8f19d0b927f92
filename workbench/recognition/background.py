"""The background model, against which a category is detected (sec. 3.3)."""

import dataclasses

import numpy as np
from scipy.special import logsumexp

from sharedparts.fitting import sampling
from sharedparts.model import Corpus, log_likelihood
from sharedparts.model.call import Draw
from sharedparts.model.numerics.precision import precision
from sharedparts.recognition.scores import Scores, category_scores
from sharedparts.results import Background, Results


def fit_background(results: Results, corpus: Corpus) -> Background:
    """The same model, fitted to the background images as its only category."""
    task = results.task
    corpus = dataclasses.replace(
        corpus, category_index=np.zeros(len(corpus), np.int32), categories=("background",)
    )
    short = task.recipe | {"num_samples": 1, "num_chains": 1}
    alone = dataclasses.replace(task, recipe=short, corpus=corpus)
    return Background(corpus, sampling.sample(alone, progress=False).estimates)


def likelihood_ratios(results: Results, corpus: Corpus, scores: Scores | None = None) -> Scores:
    """log p(image | category) − log p(image | background). `scores` is the first term, if known."""
    scores = category_scores(results, corpus) if scores is None else scores
    estimates = results.background.estimates if results.background else _average_image(results)
    with precision(results.float64):
        columns = log_likelihood(corpus, estimates)  # One, or in LDA one a background image.
    return scores - logsumexp(columns, axis=1, keepdims=True, b=1 / columns.shape[1])


def _average_image(results: Results) -> Draw:
    """One part: the word frequencies of all training images, and the spread of their positions."""
    corpus = results.task.corpus
    counts = np.bincount(corpus.words, minlength=corpus.num_words) + 1
    part = {"part_weights": np.ones((1, 1)), "word_probs": counts[None] / counts.sum()}
    if "part_mean" in results.estimates:
        cov = np.cov(corpus.positions.T, bias=True) + 1e-6 * corpus.spread**2 * np.eye(2)
        part |= {"part_mean": corpus.positions.mean(axis=0)[None], "part_cov": cov[None]}
    return part
