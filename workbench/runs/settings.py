"""The estimator's settings: their checks, and their form as plain data in a run file."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from sharedparts.features import DenseSift, Dinov2, FeatureType
from sharedparts.inference import algorithms
from sharedparts.model import Corpus, Priors, scene_parts, unshared_parts
from sharedparts.model.call import NAMED_MODELS, Model, ModelCall
from sharedparts.model.corpus import NoDescriptorsError
from sharedparts.model.models import MODELS
from sharedparts.model.tracing import prior_values
from sharedparts.model.validation import check_settings

_MOST_DEFAULT_PARTS, _FEATURES_PER_DEFAULT_PART = 256, 200
_DEFAULT_PARTS_OF_DESCRIPTORS = 16
_DEFAULT_PARTS_PER_OBJECT, _DEFAULT_SHARED_SCENE_PARTS = 4, 16
# These are weak enough to let a table have tight parts, far from its centre. The degrees of freedom
# are added to the number of axes.
_TABLE_PRIORS = {"alpha": 0.5, "beta": 0.1, "part_cov_dof": 0.5, "part_mean_strength": 0.001}
# Sweeps over a table are cheap, and its narrow parts give many modes, so it pays to pool more
# chains.
_TABLE_CHAINS = 4


class Default(int):
    """A default number, which may be replaced by one that suits the data."""


_DEFAULT_CHAINS = Default(2)


@dataclass(eq=False)
class Settings:
    """The arguments of `SharedParts`, which documents them."""

    num_parts: int | None = None
    num_words: int = 600
    features: str | FeatureType | None = None
    model: str | Model = "shared_parts"
    priors: Priors | Mapping[str, Any] | None = None
    reference: bool = True
    inference: str = "auto"
    num_chains: int = _DEFAULT_CHAINS
    num_warmup: int = 100
    num_samples: int = 100
    random_state: int | None = 0
    _: KW_ONLY
    mirror: bool = False
    average_estimates: bool = False
    max_draws_mb: float = 64
    strict: bool = False
    progress: bool = True
    model_kwargs: Mapping[str, Any] | None = None
    columns: Mapping[str, Any] | None = None


def check(settings: Settings) -> None:
    """Refuse a bad setting before any work is done."""
    counts = {name: getattr(settings, name) for name in ("num_words", "num_chains", "num_samples")}
    check_settings(1, whole=True, **counts)
    check_settings(0, whole=True, num_warmup=settings.num_warmup)
    check_settings(0, max_draws_mb=settings.max_draws_mb)
    if settings.num_parts is not None:
        check_settings(1, whole=True, num_parts=settings.num_parts)
    if settings.random_state is not None:
        check_settings(0, whole=True, random_state=settings.random_state)
        if settings.random_state >= 2**32:
            raise ValueError(f"random_state must be below 2**32, not {settings.random_state}.")
    if not isinstance(settings.inference, str) or settings.inference not in (*algorithms(), "auto"):
        raise ValueError(
            f"Unknown inference {settings.inference!r}. Choose from {', '.join(algorithms())}, "
            "auto, or name your own with sharedparts.inference.register."
        )
    if settings.columns is not None and not isinstance(settings.columns, Mapping):
        raise ValueError("columns must be a dict, such as {'image': 'group', 'word': 'type'}.")
    model_arguments(model_of(settings), recipe(settings), 1, priors_of(settings))


def model_of(settings: Settings) -> Model:
    if callable(settings.model):
        return settings.model
    if (name := str(settings.model).replace("-", "_")) not in NAMED_MODELS:
        raise ValueError(
            f"Unknown model {settings.model!r}. Choose from {', '.join(NAMED_MODELS)}."
        )
    return NAMED_MODELS[name]


def priors_of(settings: Settings) -> Priors:
    stated = {} if settings.priors is None else settings.priors
    if isinstance(stated, Priors):
        return stated
    names = [field.name for field in dataclasses.fields(Priors)]
    if not isinstance(stated, Mapping):
        raise ValueError(f"priors must be a Priors, not {stated!r}.")
    if unknown := [name for name in stated if name not in names]:
        raise ValueError(f"Unknown prior {unknown[0]!r}. Choose from {', '.join(names)}.")
    return Priors(**stated)


def needs_descriptors(settings: Settings) -> bool:
    """Return whether the model needs continuous descriptors, by tracing it on a corpus of words."""
    if (model := model_of(settings)) in MODELS.values():
        return False
    if model is scene_parts:
        return settings.features == "dinov2" or isinstance(settings.features, Dinov2)
    corpus = Corpus.from_arrays([[0], [1]], [[(0, 0)], [(1, 1)]], [0, 1])
    call = ModelCall(model, (corpus,), model_arguments(model, recipe(settings), 2, Priors()))
    try:
        jax.eval_shape(partial(prior_values, call.run_on), corpus)
    except Exception as error:  # Any other fault is reported when the model meets the real corpus.
        return isinstance(error, NoDescriptorsError)
    return False


def features_for(settings: Settings) -> str | FeatureType | None:
    """Return the feature type to use, adapted to the scene model if necessary.

    A scene needs features everywhere, even in a blank sky, and needs them densely enough to cover
    small objects.
    """
    if model_of(settings) is not scene_parts:
        return settings.features
    if settings.features in (None, "dense-sift"):
        return DenseSift(min_contrast=0)
    return Dinov2(context=0, area=364**2) if settings.features == "dinov2" else settings.features


def parts_for(settings: Settings, num_features: int, num_categories: int) -> int:
    """The stated number of parts, or one that suits the amount of data."""
    if settings.num_parts is not None:
        return int(settings.num_parts)
    if model_of(settings) is scene_parts:
        is_shared = (settings.model_kwargs or {}).get("shared")
        return _DEFAULT_SHARED_SCENE_PARTS if is_shared else _DEFAULT_PARTS_PER_OBJECT
    if needs_descriptors(settings):
        return _DEFAULT_PARTS_OF_DESCRIPTORS
    total = min(num_features // _FEATURES_PER_DEFAULT_PART, _MOST_DEFAULT_PARTS)
    if model_of(settings) is unshared_parts:
        return max(total // num_categories, 2)
    return max(total, 2 * num_categories)


def chains_for(settings: Settings, corpus: Corpus) -> int:
    """The stated number of chains, or one that suits the kind of data."""
    is_unstated = isinstance(settings.num_chains, Default)
    return _TABLE_CHAINS if corpus.columns and is_unstated else int(settings.num_chains)


def priors_for(settings: Settings, corpus: Corpus) -> Priors:
    """Return the priors for this corpus, with every default filled in."""
    priors = priors_of(settings)
    if corpus.columns and not isinstance(settings.priors, Priors):
        defaults = _TABLE_PRIORS | {"part_cov_dof": corpus.num_axes + _TABLE_PRIORS["part_cov_dof"]}
        priors = Priors(**defaults | dict(settings.priors or {}))
    if priors.origin is None:
        priors = dataclasses.replace(priors, origin=np.mean(corpus.positions, axis=0))
    return priors.for_corpus(corpus)


def stated_priors(recipe: dict[str, Any], used: Priors) -> Priors | dict[str, Any]:
    """Return a value of the `priors` setting that reproduces the priors that were used.

    If some fields came from the defaults for a table of points, the result is a dict without them.
    """
    stated, data = priors_from_data(recipe["priors"]), priors_as_data(used)
    unstated = [name for name in _TABLE_PRIORS if recipe["priors"][name] != data[name]]
    return (
        {x: value for x, value in vars(stated).items() if x not in unstated} if unstated else stated
    )


def recipe(settings: Settings) -> dict[str, Any]:
    """Return the recipe, which is all the settings that determine the draws for a given corpus.

    The values are JSON types, so that a run file can hold them.
    """
    names = "num_parts", "reference", "inference", "num_chains", "num_warmup", "num_samples"
    plain = {
        name: np.asarray(getattr(settings, name)).item()
        for name in (*names, "random_state", "mirror", "average_estimates", "max_draws_mb")
    }
    stated = {name: _argument_as_data(name, x) for name, x in (settings.model_kwargs or {}).items()}
    priors = priors_as_data(priors_of(settings))
    return plain | {"model": _model_name(settings), "priors": priors, "model_kwargs": stated}


def model_arguments(
    model: Model, recipe: dict[str, Any], num_parts: int, priors: Priors
) -> dict[str, Any]:
    """Return the keyword arguments with which to call the model.

    A setting that the model does not accept is dropped if it has its default value, and is an error
    otherwise.
    """
    accepted = inspect.signature(model).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    arguments = {"num_parts": num_parts, "priors": priors, "reference": bool(recipe["reference"])}
    if twice := arguments.keys() & recipe["model_kwargs"].keys():
        raise ValueError(f"{min(twice)} is a setting of its own. Take it out of model_kwargs.")
    arguments |= stated_arguments(recipe)
    defaults = {"num_parts": None, "priors": priors_as_data(Priors()), "reference": True}
    for name in [name for name in arguments if name not in accepted and not takes_any]:
        if name not in defaults or recipe[name] != defaults[name]:
            raise ValueError(f"The model takes no argument {name!r}, so that would be ignored.")
        del arguments[name]
    return arguments


def stated_arguments(recipe: dict[str, Any]) -> dict[str, Any]:
    stated = recipe["model_kwargs"].items()
    return {name: np.asarray(x) if isinstance(x, list) else x for name, x in stated}


def _argument_as_data(name: str, value: object) -> object:
    array = np.asarray(value)
    if not (array.dtype.kind in "biuf" or value is None or isinstance(value, str)):
        raise ValueError(
            f"model_kwargs holds numbers, arrays and text, which a run file can keep, but {name} "
            f"is a {type(value).__name__}. Bind it with functools.partial(model, {name}=...)."
        )
    return array.tolist()


def _model_name(settings: Settings) -> str:
    if isinstance(settings.model, str) and settings.model.startswith("custom:"):
        return settings.model
    model = model_of(settings)
    name = getattr(getattr(model, "func", model), "__name__", type(model).__name__)
    return name if NAMED_MODELS.get(name) is model else f"custom:{name}"


def priors_as_data(priors: Priors) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if not isinstance(value, dist.Distribution):
            return np.asarray(value).tolist()
        parameters = {name: plain(getattr(value, name)) for name in value.arg_constraints}
        return {"distribution": type(value).__name__, "parameters": parameters}

    return {name: plain(value) for name, value in vars(priors).items()}


def priors_from_data(data: Mapping[str, Any]) -> Priors:
    def restored(name: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        family = getattr(dist, value["distribution"], None)
        try:
            if isinstance(family, type) and issubclass(family, dist.Distribution):
                return family(**value["parameters"])
        except TypeError:
            pass
        raise ValueError(
            f"A run file cannot hold the {value['distribution']} prior of {name}. Use one of "
            "NumPyro's plain distributions, such as Gamma or LogNormal."
        )

    return Priors(**{name: restored(name, value) for name, value in data.items()})
