"""The number of parts of a fit whose user has not stated one."""

import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.reader import plain_structure
from sharedparts.inference.start.search import Announce, can_search, chosen_num_parts
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import ModelCall
from sharedparts.model.defaults import Defaults
from sharedparts.runs.settings import Settings, model_arguments, model_of, recipe

_MOST_PARTS, _FEATURES_PER_PART, _PARTS_OF_DESCRIPTORS = 256, 200, 16


def parts_for(settings: Settings, corpus: Corpus, priors: Priors, announce: Announce) -> int:
    """Return the stated number of parts, or one that suits the model and the data."""
    if settings.num_parts is not None:
        return int(settings.num_parts)
    if declared := Defaults.of(model := model_of(settings)).num_parts:
        return declared(getattr(model, "keywords", {}) | dict(settings.model_kwargs or {}))
    if corpus.num_entries:
        return _PARTS_OF_DESCRIPTORS
    if isinstance(priors.alpha, np.ndarray):  # It has one entry per part.
        return len(priors.alpha)
    total = min(corpus.num_features // _FEATURES_PER_PART, _MOST_PARTS)
    shared = max(total, 2 * corpus.num_categories)
    arguments = model_arguments(model, recipe(settings), shared, priors)
    with (call := ModelCall(model, (corpus,), arguments)).reading():
        if "num_parts" not in arguments or call.program.recording.mixture is None:
            return shared
        problem = Problem(call.program, plain_structure(call.program), stated_priors=priors)
        if corpus.columns and can_search(problem):
            return chosen_num_parts(problem, announce)
    return max(total // corpus.num_categories, 2) if problem.structure.unshared else shared
