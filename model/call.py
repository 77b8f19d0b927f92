"""A model function together with its arguments."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from sharedparts.model.corpus import Corpus
from sharedparts.model.descriptor_model import descriptor_parts
from sharedparts.model.models import author_topic, lda, shared_parts, unshared_parts
from sharedparts.model.numerics.precision import float64_is_on, precision
from sharedparts.model.priors import check_static
from sharedparts.model.program import Draw, Program
from sharedparts.model.scene_model import scene_parts
from sharedparts.model.table_model import varying_weights

__all__ = ["NAMED_MODELS", "Draw", "Model", "ModelCall"]

Model = Callable[..., object]

# The models that the estimator, the command and run files can refer to by name.
_BUILT_IN = (
    shared_parts,
    varying_weights,
    unshared_parts,
    author_topic,
    lda,
    descriptor_parts,
    scene_parts,
)
NAMED_MODELS: dict[str, Model] = {model.__name__: model for model in _BUILT_IN}


@dataclass(frozen=True, eq=False)
class ModelCall:
    """A model function and the arguments with which the user called it.

    Compiled code never receives this object, only its `program`.

    Attributes:
        model: The model function.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        float64: Whether JAX had float64 turned on when the user made this call.
        cache: Results derived from this call. Each new call starts with an empty cache, so it picks
            up any global variable that has changed.
    """

    model: Model
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    float64: bool = field(default_factory=float64_is_on)
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    @property
    def corpus(self) -> Corpus:
        for argument in self.arguments:
            if isinstance(argument, Corpus):
                return argument
        raise TypeError("Pass the Corpus to the model as an argument: mcmc.run(key, corpus, ...).")

    @property
    def program(self) -> Program:
        """The model, traced once for the present floating-point precision."""
        if (key := ("program", float64_is_on())) not in self.cache:
            for argument in self.arguments:
                check_static(argument)
            self.cache[key] = Program.of(self.run_on, self.corpus)
        return self.cache[key]

    def reading(self) -> AbstractContextManager[None]:
        """Return a context that sets the precision for reading the model and for Gibbs sampling."""
        return precision(self.float64 or self.corpus.needs_float64())

    def run_on(self, corpus: Corpus) -> object:
        call = self.with_corpus(corpus)
        return self.model(*call.args, **call.kwargs)

    def with_corpus(self, corpus: Corpus) -> ModelCall:
        def swapped(argument: object) -> object:
            return corpus if isinstance(argument, Corpus) else argument

        kwargs = {name: swapped(argument) for name, argument in self.kwargs.items()}
        return ModelCall(self.model, tuple(map(swapped, self.args)), kwargs, self.float64)
