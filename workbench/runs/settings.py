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
from sharedparts.model import Corpus, Priors
from sharedparts.model.call import NAMED_MODELS, Model, ModelCall
from sharedparts.model.corpus import NoDescriptorsError
from sharedparts.model.defaults import Defaults
from sharedparts.model.tracing import prior_values
from sharedparts.model.validation import check_settings

# The defaults of the settings that may be None. A table's sweeps are cheap, so it gets more.
_COUNTS = {"num_chains": 2, "num_warmup": 100, "num_samples": 100}
_TABLE_COUNTS = {"num_chains": 4, "num_warmup": 500, "num_samples": 1000}
# A gradient method does the work of many sweeps in each iteration.
_TABLE_GRADIENT_COUNTS = {"num_chains": 4, "num_warmup": 150, "num_samples": 125}
# Chains that run until they converge are thinned to this many draws, which are quick to summarise.
_MOST_DRAWS = 500
# These can sample only the paper's model.
COLLAPSED_SAMPLERS = "collapsed", "gibbs-em"


@dataclass(eq=False)
class Settings:
    """The arguments of `SharedParts`, which documents them."""

    num_parts: int | None = None
    num_words: int = 600
    features: str | FeatureType | None = None
    model: str | Model = "auto"
    priors: Priors | Mapping[str, Any] | None = None
    reference: bool | None = None
    inference: str = "auto"
    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    random_state: int | None = 0
    _: KW_ONLY
    search_rounds: int | None = None
    mirror: bool = False
    average_estimates: bool = False
    max_draws_mb: float = 64
    strict: bool = False
    progress: bool = True
    model_kwargs: Mapping[str, Any] | None = None
    columns: Mapping[str, Any] | None = None


def check(settings: Settings) -> None:
    """Refuse a bad setting before any work is done."""
    least = {"num_parts": 1, "num_chains": 1, "num_samples": 1, "num_warmup": 0, "search_rounds": 0}
    for name, minimum in least.items():
        if (value := getattr(settings, name)) is not None:
            check_settings(minimum, whole=True, **{name: value})
    check_settings(1, whole=True, num_words=settings.num_words)
    check_settings(0, max_draws_mb=settings.max_draws_mb)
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
    _check_arguments(model_of(settings), recipe(settings))


def _check_arguments(model: Model, recipe: dict[str, Any]) -> None:
    """Refuse a setting that was stated, but that the model does not accept."""
    unstated = {"num_parts": None, "priors": priors_as_data(Priors()), "reference": None}
    if twice := unstated.keys() & recipe["model_kwargs"].keys():
        raise ValueError(f"{min(twice)} is a setting of its own. Take it out of model_kwargs.")
    stated = {name for name in unstated if recipe[name] != unstated[name]}
    stated |= recipe["model_kwargs"].keys()
    if ignored := stated - model_arguments(model, recipe, 1, Priors()).keys():
        raise ValueError(f"The model takes no argument {min(ignored)!r}, so that would be ignored.")


def with_model_chosen(settings: Settings, corpus: Corpus) -> Settings:
    """Replace the model "auto" by the one that suits the data and that the sampler can fit."""
    if settings.model != "auto":
        return settings
    varies = corpus.columns and settings.inference not in COLLAPSED_SAMPLERS
    return dataclasses.replace(settings, model="varying_weights" if varies else "shared_parts")


def model_of(settings: Settings) -> Model:
    """Return the model function. Until the data is known, "auto" stands for the paper's model."""
    if callable(settings.model):
        return settings.model
    if settings.model == "auto":
        return NAMED_MODELS["shared_parts"]
    if (name := str(settings.model).replace("-", "_")) not in NAMED_MODELS:
        raise ValueError(
            f"Unknown model {settings.model!r}. Choose from auto, {', '.join(NAMED_MODELS)}."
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
    if Defaults.of(model := model_of(settings)).segments:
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
    if not Defaults.of(model_of(settings)).segments:
        return settings.features
    if settings.features in (None, "dense-sift"):
        return DenseSift(min_contrast=0)
    return Dinov2(context=0, area=364**2) if settings.features == "dinov2" else settings.features


def counts_for(settings: Settings, corpus: Corpus) -> dict[str, int | None]:
    """Return the numbers of chains and iterations, with defaults that suit the kind of data.

    If the chains are to run until they converge, `num_samples` is the length of their first round
    and `most_draws` is the most that they keep. Otherwise `most_draws` is None.
    """
    defaults = _TABLE_COUNTS if corpus.columns else _COUNTS
    if corpus.columns and settings.inference not in ("auto", "blocked", *COLLAPSED_SAMPLERS):
        defaults = _TABLE_GRADIENT_COUNTS
    stated = {name: int(x) for name in defaults if (x := getattr(settings, name)) is not None}
    runs_until_converged = corpus.columns and settings.num_samples is None
    return defaults | stated | {"most_draws": _MOST_DRAWS if runs_until_converged else None}


def recipe(settings: Settings) -> dict[str, Any]:
    """Return the recipe, which is all the settings that determine the draws for a given corpus.

    The values are JSON types, so that a run file can hold them.
    """
    names = "num_parts", "reference", "inference", "num_chains", "num_warmup", "num_samples"
    plain = {
        name: np.asarray(getattr(settings, name)).item()
        for name in (
            *names,
            "random_state",
            "mirror",
            "average_estimates",
            "max_draws_mb",
            "search_rounds",
        )
    }
    stated = {name: _argument_as_data(name, x) for name, x in (settings.model_kwargs or {}).items()}
    priors = priors_as_data(priors_of(settings))
    return plain | {"model": _model_name(settings), "priors": priors, "model_kwargs": stated}


def model_arguments(
    model: Model, recipe: dict[str, Any], num_parts: int, priors: Priors
) -> dict[str, Any]:
    """Return those of the settings that the model accepts, as its keyword arguments."""
    accepted = inspect.signature(model).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    arguments: dict[str, Any] = {"num_parts": num_parts, "priors": priors}
    if recipe["reference"] is not None:
        arguments["reference"] = bool(recipe["reference"])
    elif "reference" in accepted and accepted["reference"].default is inspect.Parameter.empty:
        arguments["reference"] = True
    arguments |= stated_arguments(recipe)
    return {name: x for name, x in arguments.items() if name in accepted or takes_any}


def stated_arguments(recipe: dict[str, Any]) -> dict[str, Any]:
    stated = recipe["model_kwargs"].items()
    return {name: np.asarray(x) if isinstance(x, list) else x for name, x in stated}


def _argument_as_data(name: str, value: object) -> object:
    if hasattr(value, "iloc"):
        raise ValueError(
            f"model_kwargs cannot match {name} by its index. Put it in the corpus's order, and "
            "convert it with .to_numpy()."
        )
    array = np.asarray(value)
    if not (array.dtype.kind in "biuf" or value is None or isinstance(value, str)):
        raise ValueError(
            f"model_kwargs holds numbers, arrays and text, which a run file can keep, but {name} "
            f"is a {type(value).__name__}. Bind it with functools.partial(model, {name}=...)."
        )
    return array.tolist()


def _model_name(settings: Settings) -> str:
    if isinstance(settings.model, str) and settings.model.startswith(("auto", "custom:")):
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
        if not (isinstance(value, dict) and isinstance(value.get("distribution"), str)):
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
