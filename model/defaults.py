"""The defaults that a model declares for the estimator, where its structure does not tell them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Defaults:
    """A decorator that states a model's defaults beside it, so that a copy has them too.

    Attributes:
        num_parts: A function from the model's stated keyword arguments to the number of parts.
        segments: Whether the model learns objects from masks. It then needs features everywhere
            in a photo, and reads a numeric mark "object" as the objects' names.
    """

    num_parts: Callable[[Mapping[str, Any]], int] | None = None
    segments: bool = False

    def __call__(self, model: Function) -> Function:
        vars(model)["defaults"] = self
        return model

    @classmethod
    def of(cls, model: object) -> "Defaults":
        """Return a model's defaults, looking inside `functools.partial` and NumPyro's handlers."""
        if isinstance(found := getattr(model, "defaults", None), cls):
            return found
        inner = getattr(model, "func", None) or getattr(model, "fn", None)
        return cls.of(inner) if inner else cls()
