"""Joining corpora end to end."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharedparts.model.corpus import Corpus, as_table, with_provenance
from sharedparts.model.matching import matched


def concatenated(corpora: Sequence[Corpus]) -> Corpus:
    """Join corpora end to end, keeping the first one's vocabulary and covariates."""
    first, folder = corpora[0], next((each.folder for each in corpora if each.folder), "")
    if any(each.vocabulary not in (None, first.vocabulary) for each in corpora[1:]):
        raise ValueError(
            "These corpora have different vocabularies, so they cannot be joined. Make them all "
            "with the same Vocabulary."
        )
    if missing := {name for x in corpora for name in first.covariates if name not in x.covariates}:
        raise ValueError(
            f"The new images lack the covariate {min(missing)!r}. Add it with "
            "Corpus.with_covariates."
        )
    corpora = [first, *(matched(each, first) for each in corpora[1:])]
    ends = np.concatenate([each.lengths for each in corpora]).cumsum()[:-1]

    def stacked(field: str) -> np.ndarray | None:
        arrays = [getattr(each, field) for each in corpora]
        return None if any(x is None for x in arrays) else np.concatenate(arrays)

    def by_image(field: str) -> Any:
        return None if (flat := stacked(field)) is None else np.split(flat, ends)

    labelled = all(each.categories for each in corpora)
    joined = Corpus.from_arrays(
        by_image("words"),
        by_image("positions"),
        [label for each in corpora for label in each.labels.tolist()] if labelled else None,
        first.num_words,
        names=[_name_in(folder, each, name) for each in corpora for name in each.names],
        image_sizes=stacked("image_sizes"),
        vocabulary=first.vocabulary,
        covariates={
            x: np.concatenate([c.covariates[x] for c in corpora]) for x in first.covariates
        },
        descriptors=by_image("descriptors"),
    )
    marks = {x: np.concatenate([c.mark_values[x] for c in corpora]) for x in first.mark_values}
    joined = dataclasses.replace(
        with_provenance(joined, folder=folder), mark_values=marks, levels=first.levels
    )
    return as_table(joined, first.word_names, first.columns)


def _name_in(folder: str, corpus: Corpus, name: str) -> str:
    """Express a photo's relative path from another folder, without making it absolute."""
    if corpus.folder in ("", folder) or os.path.isabs(name):
        return name
    return os.path.relpath(os.path.join(corpus.folder, name), folder)
