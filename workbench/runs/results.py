"""The inputs of a fit (`Task`) and everything that it has learned (`Results`)."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sharedparts.inference.history import History
from sharedparts.inference.posterior.diagnosis import Agreement
from sharedparts.inference.posterior.modes import best_chain
from sharedparts.inference.problem import Problem, read_problem
from sharedparts.inference.reading import read_structure
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import NAMED_MODELS, Draw, Model, ModelCall
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.scorer import Scorer
from sharedparts.model.structure import Structure
from sharedparts.runs.identity import Signature
from sharedparts.runs.settings import model_arguments


class Background(NamedTuple):
    """The background model's images, which show no object, and its point estimates."""

    corpus: Corpus
    estimates: Draw


@dataclass(eq=False)
class Task:
    """A model, together with the corpus and the settings with which it is fitted.

    Attributes:
        recipe: The settings that determine the draws, from `settings.recipe`.
        model: The model function. It is None if a user's own model was not passed to `load`.
        corpus: The training corpus.
        num_parts: The number of parts that is passed to the model.
        priors: The priors, with every default filled in.
        signature: The signature of a user's model that was fitted in another process. It is used to
            check that the model has not changed.
    """

    recipe: dict[str, Any]
    model: Model | None
    corpus: Corpus
    num_parts: int
    priors: Priors
    signature: Signature | None = None
    _call: ModelCall | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """Replace the traced model, which cannot be pickled, with its signature."""
        return vars(self) | {"_call": None, "signature": self.known_signature()}

    def call(self) -> ModelCall:
        """Return the model with its arguments, after checking that a user's model is unchanged."""
        if self.model is None:
            raise ValueError(
                f"This run was made with your own model ({self.recipe['model']}), whose code is "
                "not in the file. Pass it again, in Python: load(path, model=...)."
            )
        call = self._new_call(self.model)
        is_known = self.recipe["model"] in NAMED_MODELS or _traces_alike(call, self._call)
        if not is_known and (signature := self.known_signature()) and not signature.matches(call):
            raise ValueError(
                f"The model ({self.recipe['model']}) is not the one that was fitted: its density "
                "has changed. Restore the function and any global that it reads, or fit again."
            )
        if self._call is None:
            with call.reading():
                call.program  # noqa: B018 (This records the function as it is now.)
            self._call = call
        return self._call

    def fitted_call(self) -> ModelCall:
        """Return the cached call, for steps that run after the model has been checked."""
        return self._call or self.call()

    def known_signature(self) -> Signature | None:
        """Return the signature of the model as it was fitted, or None for a built-in model."""
        if self.signature or self._call is None or self.recipe["model"] in NAMED_MODELS:
            return self.signature
        return Signature.of(self._call)

    def signature_at(self, draw: Draw) -> Signature | None:
        """Return the signature to save. It includes this draw, unless the model has changed."""
        if (signature := self.known_signature()) and self.model:
            call = self._new_call(self.model)
            return Signature.of(call, draw) if _traces_alike(call, self._call) else signature
        return signature

    def structure(self) -> Structure:
        return read_structure(self.fitted_call())

    def problem(self) -> Problem:
        return read_problem(self.call(), self.structure())

    def on(self, corpus: Corpus) -> Task:
        """The same model, for other images."""
        return dataclasses.replace(self, corpus=corpus, signature=None)

    def with_settings(self, **changes: object) -> Task:
        """The same model and corpus, with other settings of the sampler."""
        task = dataclasses.replace(self, recipe=self.recipe | changes)
        self.call()  # Refuses a function that has changed since the fit.
        task._call = self._call
        return task

    def _new_call(self, model: Model) -> ModelCall:
        arguments = model_arguments(model, self.recipe, self.num_parts, self.priors)
        call = ModelCall(model, (self.corpus,), arguments)
        return dataclasses.replace(call, float64=(self._call or call).float64)


def _traces_alike(call: ModelCall, earlier: ModelCall | None) -> bool:
    """Check quickly that the model is unchanged, by comparing its two traced programs."""
    if earlier is None:
        return False
    with earlier.reading():
        return call.program.traced.equals(earlier.program.traced)


@dataclass(eq=False)
class Results:
    """Everything that a fit has learned.

    Attributes:
        task: The model, corpus and settings of the fit.
        structure: What was read from the model about its sites.
        posterior: The draws, as an ArviZ tree.
        estimates: The point estimates Θ̂ by site, with a leading axis of sampler states. It starts
            with each chain's last state, in the order of `assignments`.
        parameters: The estimates as the paper's parameters, which can be used without the model
            function.
        assignments: The part of each training feature in each chain's last state.
        float64: Whether the fit used double precision.
        history: What is needed to continue the chains. It is None once categories have been added.
        clutter: Images with no object.
        background: The background model, which is fitted to `clutter` on first use.
        background_parameters: The background model's estimates as the paper's parameters.
        temperature: The temperature that calibrates the probabilities, once it has been fitted.
        agreement: How much the predictions differ between chains, once that has been measured.
        familiarities: The sorted familiarities of training images, which set the threshold for
            abstaining.
        forgets: Whether cross-validation runs a few sweeps without the held-out images before it
            scores them. It is False for a run from a file of version 1 or 2, so that the run's
            probabilities do not change.
        warnings: The warnings that were given during the fit.
        variation: The rows of the check of the variation between groups, once it has been made.
        cache: Other values that are computed on first use.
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
    forgets: bool = True
    warnings: list[str] = field(default_factory=list)
    variation: list[dict[str, Any]] | None = None
    cache: dict[str, Any] = field(default_factory=dict)

    @property
    def best_chain(self) -> int:
        """The chain that fits the training data best, which is the one that is shown by default."""
        return best_chain(self.posterior)

    def part_counts(self, chain: int) -> np.ndarray:
        """Count each image's features in each part, in a chain's last state, without clutter."""
        corpus = self.task.corpus
        counts = np.zeros((len(corpus), self.structure.num_parts + 1))
        if self.assignments is not None:
            parts = self.structure.part_of(self.assignments[chain])
            np.add.at(counts, (corpus.image_index, parts), 1)
        return counts[:, :-1]

    def chain_or_best(self, chain: int | None) -> int:
        if chain is None:
            return self.best_chain
        return checked_number("chain", chain, self.task.recipe["num_chains"])

    def scorer(self) -> Scorer:
        task = self.task
        return Scorer(self.structure, task.corpus, self.estimates, self.parameters, task.call)


def checked_number(what: str, number: object, count: int) -> int:
    if not isinstance(number, int | np.integer) or not 0 <= number < count:
        raise ValueError(f"There is no {what} {number!r}. They are numbered 0 to {count - 1}.")
    return int(number)
