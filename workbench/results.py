"""What is fitted to what, and everything that a fit has learned."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sharedparts.inference.gibbs.planning import with_steps
from sharedparts.inference.history import History
from sharedparts.inference.posterior.diagnosis import Agreement
from sharedparts.inference.posterior.scorer import Scorer
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.inference.reading.symmetry import same_signature, signature
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.parameters import Parameters
from sharedparts.model.structure import Structure
from sharedparts.settings import model_arguments


class Background(NamedTuple):
    """Images with no object, and point estimates for them as one category."""

    corpus: Corpus
    estimates: Draw


@dataclass(eq=False)
class Task:
    """What is fitted to what.

    Attributes:
        model: None if a user's own was not given again to `load`.
        signature: That of a user's model when it was first used. It must not change afterwards.
    """

    recipe: dict[str, Any]
    model: Model | None
    corpus: Corpus
    num_parts: int
    priors: Priors
    signature: dict[str, float] | None = None
    _structure: Structure | None = field(default=None, init=False)

    def call(self) -> ModelCall:
        if self.model is None:
            raise ValueError(
                f"This run was made with your own model ({self.recipe['model']}), which a file "
                "cannot hold. Pass it again: load(path, model=...)."
            )
        # Names and the vocabulary are static, so a change in them would force a compilation.
        names = tuple(map(str, range(len(self.corpus))))
        corpus = dataclasses.replace(self.corpus, names=names, vocabulary=None, image_sizes=None)
        corpus = dataclasses.replace(corpus, folder="")
        arguments = model_arguments(self.model, self.recipe, self.num_parts, self.priors)
        call = ModelCall(self.model, (corpus,), arguments).pinned()
        found = signature(call)
        if self.signature is not None and not same_signature(self.signature, found):
            raise ValueError(
                f"The model ({self.recipe['model']}) is not the one that was fitted: its density "
                "has changed. Restore the function and any global that it reads, or fit again."
            )
        self.signature = found
        return call

    def structure(self) -> Structure:
        """Read from the model's function, once."""
        if self._structure is None:
            call = self.call()
            self._structure = with_steps(call, read_structure(call))
        return self._structure

    def problem(self) -> Problem:
        return read_problem(self.call(), self.structure())

    def on(self, corpus: Corpus) -> Task:
        """The same model, for other images."""
        return dataclasses.replace(self, corpus=corpus, signature=None)


@dataclass(eq=False)
class Results:
    """The first states of `estimates` are the chains' last, and go with `assignments`.

    Attributes:
        parameters: The estimates as the paper's parameters. They need no model function.
        history: None once categories have been added.
        clutter: Images with no object. The `background` model is fitted to them when it is needed.
    """

    task: Task
    structure: Structure
    posterior: xr.DataTree
    estimates: Draw
    parameters: Parameters
    assignments: NDArray[np.int32] | None
    float64: bool
    history: History | None
    clutter: Corpus | None = None
    background: Background | None = None
    background_parameters: Parameters | None = None
    temperature: float | None = None
    agreement: Agreement | None = None
    familiarities: list[float] | None = None
    cache: dict[str, Any] = field(default_factory=dict)

    def scorer(self) -> Scorer:
        task = self.task
        return Scorer(self.structure, task.corpus, self.estimates, self.parameters, task.call)
