"""Finding each image's best category, without scoring the hopeless ones in full.

A first pass uses a few states, or for large images one state and a sample of the features. The
categories that it leaves in contention are scored under all states, and then thoroughly if errors
could still matter.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from sharedparts.model.corpus import Corpus, sorted_features, with_features
from sharedparts.model.numerics.trees import take
from sharedparts.model.scoring.replicates import log_mean_exp, standard_error
from sharedparts.model.scoring.scorer import Scorer, averaged, every_category
from sharedparts.model.scoring.stock import score_states

_FIRST_STATES, _FIRST_FEATURES = 4, 128
# After the first pass, a category is hopeless if it trails by this many nats, plus two standard
# deviations of that gap between the states.
_SAFE_MARGIN = 3.0
# A sample of features needs a further margin. Their evidence varies by one or two nats each.
_SAFE_MARGIN_OF_SAMPLE = 5 * _FIRST_FEATURES**0.5
# Laplace's approximation states no error of its own, but is seldom off by this many nats.
_SAFE_ERROR = 1.0


def contenders(scorer: Scorer, corpus: Corpus) -> Float[np.ndarray, "image category replicate"]:
    """Return replicates of scores that rank the categories, with −∞ for the hopeless ones."""
    categories = every_category(corpus, scorer.train.num_categories)
    is_large = corpus.lengths > 2 * _FIRST_FEATURES
    samples = scorer.structure.scoring == "stock" and not corpus.columns and is_large.mean() > 0.5
    count = 1 if samples else _FIRST_STATES
    states, parameters = take((scorer.states, scorer.parameters), np.s_[:count])
    if samples:
        by_state = score_states(_sample(corpus), parameters, categories, "integral", -1, 1)[0]
    else:
        few = dataclasses.replace(scorer, states=states, parameters=parameters)
        by_state = few.with_own_sites(corpus, categories, thorough=False)[0]
    found, scores = averaged(by_state), log_mean_exp(by_state)

    def narrowed(found: np.ndarray, reach: np.ndarray, thorough: bool) -> np.ndarray:
        scores = log_mean_exp(found)
        is_open = ~(scores < scores.max(axis=1, keepdims=True) - reach)
        if (images := np.flatnonzero(is_open.sum(axis=1) > 1)).size:
            choices = np.where(is_open, categories, -1)[images]
            better = averaged(scorer.with_own_sites(corpus[images], choices, thorough=thorough)[0])
            found = np.repeat(found, better.shape[-1] // found.shape[-1], axis=-1)
            found[images] = better
        return np.where(is_open[..., None], found, -np.inf)

    has_more_states = len(scorer.parameters.part_weights) > count
    if has_more_states or samples:
        best = np.take_along_axis(scores, averaged(scores).argmax(axis=1)[:, None, None], axis=2)
        with np.errstate(invalid="ignore"):  # A score may be −∞.
            reach = _SAFE_MARGIN + 2 * has_more_states * np.std(best - scores, axis=1)
        found = narrowed(found, reach + _SAFE_MARGIN_OF_SAMPLE * samples, False)
    return narrowed(found, _SAFE_ERROR + 4 * standard_error(found), True)


def _sample(corpus: Corpus) -> Corpus:
    """Keep evenly spaced features of each image, whatever the order of its features."""
    ranks = np.argsort(sorted_features(corpus)) - corpus.offsets[corpus.image_index]
    lengths = corpus.lengths[corpus.image_index]
    return with_features(corpus, ranks * _FIRST_FEATURES % lengths < _FIRST_FEATURES)
