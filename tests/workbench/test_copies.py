"""A copy of a built-in model is treated exactly as the original is."""

import inspect
import sys

import numpy as np
import pytest

from sharedparts import SharedParts
from sharedparts.fitting.sampling import task_for
from sharedparts.model import Corpus, Priors, log_likelihood
from sharedparts.model.call import NAMED_MODELS


def copy_of(model):
    namespace = dict(vars(sys.modules[model.__module__]))
    exec(inspect.getsource(model), namespace)
    return namespace[model.__name__]


def corpus_for(name):
    rng = np.random.default_rng(0)
    positions, marks = rng.normal(size=(6, 300, 2)), {"object": rng.choice(["a", "b"], (6, 300))}
    if name == "descriptor_parts":
        descriptors = rng.normal(size=(6, 300, 4))
        return Corpus.from_arrays(None, positions, [0, 1, 2] * 2, descriptors=descriptors)
    return Corpus.from_arrays(rng.integers(5, size=(6, 300)), positions, [0, 1, 2] * 2, marks=marks)


@pytest.mark.parametrize(
    ("name", "num_parts"), [*zip(NAMED_MODELS, [9, 9, 3, 9, 9, 16, 4], strict=True)]
)
def test_a_copy_gets_the_same_defaults_and_the_same_program(name, num_parts):
    corpus, models = corpus_for(name), (name, copy_of(NAMED_MODELS[name]))
    original, copy = (task_for(SharedParts(model=x, progress=False), corpus) for x in models)
    assert original.num_parts == copy.num_parts == num_parts
    assert original.recipe | {"model": ""} == copy.recipe | {"model": ""}
    assert original.structure() == copy.structure()
    assert original.call().program.traced.equals(copy.call().program.traced)


def test_a_copy_gives_the_same_draws_and_scores(fitted, quick, planted):
    model = copy_of(NAMED_MODELS["shared_parts"])
    run = quick(model=model, priors=Priors()).fit(planted[0])
    assert run.posterior_["posterior"].equals(fitted.posterior_["posterior"])
    scores = log_likelihood(planted[1], run.estimates_, model=model)
    np.testing.assert_allclose(scores, fitted.log_likelihood(planted[1]), atol=1e-3)
