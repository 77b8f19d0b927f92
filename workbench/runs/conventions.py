"""Compatibility with scikit-learn beyond `fit` and `predict`: tags and nested parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags

from sharedparts.features.descriptors.kinds import feature_type
from sharedparts.model import Priors
from sharedparts.runs.settings import Settings, features_for, needs_descriptors, priors_of

_NESTED = "priors", "features", "model_kwargs", "columns"


class Conventions(Settings, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Adds scikit-learn's tags, and nested parameters such as `priors__alpha`, to the settings."""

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
