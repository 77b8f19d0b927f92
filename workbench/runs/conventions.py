"""Compatibility with scikit-learn beyond `fit` and `predict`: tags, nested parameters and `X`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Self, TypeVar

from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from sharedparts.features.descriptors.kinds import feature_type
from sharedparts.model import Priors
from sharedparts.runs.settings import Settings, features_for, needs_descriptors, priors_of

Estimator = TypeVar("Estimator", bound=type)

_TAKE_DATA = "fit", "predict", "predict_proba", "score", "score_samples", "transform"
_NESTED = "priors", "features", "model_kwargs", "columns"
_NOT_METADATA = {"data": UNUSED}


class Conventions(Settings, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Adds scikit-learn's tags, and nested parameters such as `priors__alpha`, to the settings."""

    # scikit-learn treats every argument except X and y as metadata, so exempt `data`.
    __metadata_request__fit = __metadata_request__score = _NOT_METADATA
    __metadata_request__predict = __metadata_request__predict_proba = _NOT_METADATA
    __metadata_request__transform = _NOT_METADATA

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's settings.

        Args:
            deep: Whether to include nested settings too, such as `priors__alpha`.

        Returns:
            The settings by name.
        """
        found = super().get_params(deep)
        for name in _NESTED if deep else ():
            value = found[name]
            inner = vars(value) if dataclasses.is_dataclass(value) else value
            if isinstance(inner, Mapping):
                found |= {f"{name}__{key}": each for key, each in inner.items()}
        return found

    def set_params(self, **params: Any) -> Self:
        """Change settings, including nested ones, as in `set_params(priors__alpha=0.5)`.

        Args:
            **params: The new values by name.

        Returns:
            This estimator.
        """
        nested = [key for key in params if key.partition("__")[0] in _NESTED and "__" in key]
        super().set_params(**{key: value for key, value in params.items() if key not in nested})
        for name in {key.partition("__")[0] for key in nested}:
            prefix = f"{name}__"
            changes = {x.removeprefix(prefix): params[x] for x in nested if x.startswith(prefix)}
            setattr(self, name, self._changed(name, changes))
        return self

    def _changed(self, name: str, changes: dict[str, Any]) -> Any:
        """A new value of a setting. The old one may be shared with a clone, so it is left alone."""
        value = getattr(self, name)
        if name == "features" and (value is None or isinstance(value, str)):
            if needs_descriptors(self):
                raise ValueError(
                    "This model observes descriptors, so a nested features__ setting cannot be "
                    "applied while features is a name or None. First set features to an object, "
                    "such as Dinov2()."
                )
            value = feature_type(features_for(self) or "dense-sift")
        if name != "features" and not isinstance(value, Priors):
            # Priors that are left unstated stay a dict, whose defaults follow the kind of data.
            merged = dict(value or {}) | changes
            priors_of(Settings(priors=merged if name == "priors" else None))
            return merged
        fields = vars(value) if dataclasses.is_dataclass(value) else {}
        if unknown := changes.keys() - fields.keys():
            raise ValueError(
                f"{name} has no setting {min(unknown)!r}. Its settings are {[*fields]}."
            )
        return dataclasses.replace(value, **changes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # The data is paths, pictures or a corpus, and never a table with one row of numbers each.
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.target_tags.required, tags.transformer_tags.preserves_dtype = False, []
        tags.non_deterministic = self.random_state is None
        return tags


def with_x_for_data(estimator: Estimator) -> Estimator:
    """Let the methods' first argument be called `X`, as scikit-learn has it, or `data`."""

    def either(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            named = [kwargs.pop(name) for name in ("X", "data") if name in kwargs]
            if len(named) + bool(args) > 1:
                raise TypeError(
                    f"{method.__name__} was given its data twice. Pass it once: by position, as "
                    "X= or as data=."
                )
            return method(self, *named, *args, **kwargs)

        return call

    for name in (*_TAKE_DATA, "fit_transform"):
        setattr(estimator, name, either(getattr(estimator, name)))
    return estimator
