"""Copies of a fitted run with other names or estimates, so that plot tests need no new fit."""

import copy
import dataclasses

from sharedparts.estimator import results_of
from sharedparts.model.corpus import with_provenance
from sharedparts.model.parameters import Parameters

ODD_NAMES = ("$5 to $\\bad{", "_hidden", "<script>alert(1)</script>", "кот & γάτα", "猫", "a\x07b")


def altered(run, *, sites=None, without=(), names=None, **corpus_fields):
    results = results_of(run)
    corpus = dataclasses.replace(run.corpus_, **corpus_fields)
    corpus = with_provenance(corpus, names=names or corpus.names)
    estimates = {name: site for name, site in run.estimates_.items() if name not in without}
    estimates |= sites or {}
    unshared = estimates["word_probs"].ndim == 4
    changed = {"unshared": unshared, "has_positions": "part_mean" in estimates}
    twin = copy.copy(run)
    twin._fitted = dataclasses.replace(
        results,
        task=dataclasses.replace(results.task, corpus=corpus),
        structure=dataclasses.replace(
            results.structure, images_move="reference" in estimates, **changed
        ),
        estimates=estimates,
        parameters=Parameters.of(estimates, unshared),
        cache=dict(results.cache),
    )
    return twin


def with_photos_gone(run, folder):
    return altered(run, names=tuple(str(folder / f"{n}.png") for n in range(len(run.corpus_))))
