"""Running a model function under NumPyro's handlers to record a description of each site."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger

from sharedparts.model.corpus import Corpus, appearances_at
from sharedparts.model.distributions import StickBreaking, Wrapping
from sharedparts.model.factors import Form, form_of, log_prob
from sharedparts.model.mixture import Mixture
from sharedparts.model.observation import Descriptors, Marks, Positions, Words
from sharedparts.model.position_families import unexpanded

Draw = dict[str, Any]  # NumPy's or JAX's arrays, by the name of their site.
Message = dict[str, Any]  # NumPyro's record of one site.

_SUPPORTS = {"real": constraints.real, "positive": constraints.positive}
_SUPPORTS |= {"positive definite": constraints.positive_definite, "simplex": constraints.simplex}
_LOCATION_SCALE = (
    dist.Normal,
    dist.LogNormal,
    dist.Laplace,
    dist.StudentT,
    dist.Cauchy,
    dist.Logistic,
)


class UnsupportedModelError(ValueError):
    """Raised when the chosen algorithm cannot sample a model exactly.

    The message gives the reason, and says what to change or which algorithms to use instead.
    """

    @classmethod
    def at(cls, site: str, cause: str) -> UnsupportedModelError:
        """Make the error for a site that the Gibbs kernels cannot sample.

        Args:
            site: The name of the site.
            cause: The reason, as a phrase that follows the site's name in the message.

        Returns:
            The error, for the caller to raise.
        """
        return cls(
            f"The Gibbs kernels cannot sample this model: site {site!r} {cause}. "
            "NUTS and SVI can run it."
        )


class Facts(NamedTuple):
    """The properties of a site that do not depend on any numerical value.

    Attributes:
        kind: "continuous" and "discrete" sites are latent. A "feature" site was recorded by
            `observe`. An "altered" site was too, but has since been masked, repeated or left
            unobserved.
        plates: The name of the plate on each batch axis, or None for an axis without one. Any
            prefix from `handlers.scope` is removed.
        declared: The names of the site's last axes, as given by `infer={"dims": ...}`.
        support: "real", "positive", "positive definite" or "simplex", or None for any other.
    """

    kind: Literal["continuous", "discrete", "observed", "deterministic", "feature", "altered"]
    plates: tuple[str | None, ...]
    declared: tuple[str, ...] = ()
    support: str | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiteRecord:
    """The record of one site. A field that does not apply to the site is None.

    Attributes:
        facts: The site's static properties.
        value: The site's value.
        log_prob: The log density per batch entry, before any weighting by `scale`.
        scale: The weight that `handlers.scale` gives to the log density.
        form: The density in one of the standard forms of `factors.py`, if it has one.
        default: The observed value, or for a latent site the centre of its support.
        transform: The bijection from unconstrained coordinates to a continuous site's support.
        location_scale: The prior's location and scale in those coordinates, if it is a
            location-scale family.
        options: The possible values of a discrete site, if there are finitely many.
        prior_draw: A draw from the prior, for a continuous site of a single new image.
    """

    facts: Facts = field(metadata={"static": True})
    value: Any
    log_prob: Any = None
    scale: Any = None
    form: Form | None = None
    default: Any = None
    transform: Any = None
    location_scale: Any = None
    options: Any = None
    prior_draw: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recording:
    """The record of one run of a model.

    Attributes:
        sites: The record of each site, by name.
        mixture: The mixture that the model passed to `observe`, or None if it never called it.
        observes_corpus: For each site of `observe`, checks that its data equal the corpus's.
        order: The sites' names, in the order in which the model reached them.
        scope: The prefix that `handlers.scope` adds to the names of the sites of `observe`.
        params: The names of any `numpyro.param` sites that were not given a value.
    """

    sites: dict[str, SiteRecord]
    mixture: Mixture | None
    observes_corpus: dict[str, Any]
    order: tuple[str, ...] = field(metadata={"static": True})
    scope: str = field(metadata={"static": True})
    params: tuple[str, ...] = field(metadata={"static": True})


class _Placeholders(Messenger):
    """A handler that saves each site's observation before substitution, or zeros if it has none."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise UnsupportedModelError(
                f"The plate {msg['name']!r} is subsampled, which no sampler here can treat "
                "exactly. Leave out its subsample_size."
            )
        if msg["type"] == "param":
            msg["is_unset"] = msg["value"] is None
        if msg["type"] != "sample":
            return
        if (value := msg["value"]) is None:
            shape, support = msg["fn"].shape(msg["kwargs"]["sample_shape"]), msg["fn"].support
            value = jnp.zeros(shape, int if support.is_discrete else float)
        # A NumPy array that was given to `condition` could not be indexed by the traced corpus.
        msg["value"] = msg["observation"] = jnp.asarray(value)


def run_model(
    model: Callable[[Corpus], object], corpus: Corpus, values: Draw
) -> dict[str, Message]:
    """Run the model at these values, and return NumPyro's trace without the plates."""
    substituted = handlers.substitute(_Placeholders(model), values)
    messages = handlers.trace(handlers.seed(substituted, 0)).get_trace(corpus)
    return {name: x for name, x in messages.items() if x["type"] != "plate"}


def prior_values(model: Callable[[Corpus], object], corpus: Corpus) -> Draw:
    """An array of the right shape and type for each site that has a prior, observed or not."""
    messages = run_model(model, corpus, {})
    return {
        name: message["value"]
        for name, message in messages.items()
        if message["type"] == "sample" and _feature_distribution(message) is None
    }


def record(
    model: Callable[[Corpus], object], corpus: Corpus, values: Draw, key: Array
) -> Recording:
    """Run the model at these values of its sites. `key` is used for draws from the priors."""
    messages = run_model(model, corpus, values)
    params = tuple(name for name, x in messages.items() if x.get("is_unset"))
    messages = {name: x for name, x in messages.items() if x["type"] in ("sample", "deterministic")}
    features = {name: fn for name, x in messages.items() if (fn := _feature_distribution(x))}
    scope = re.sub("(word|descriptor)$", "", next(iter(features), ""))
    observes_corpus = {}
    for name, fn in features.items():
        pairs = [(messages[name]["value"], corpus.positions)]
        if isinstance(fn, Marks):
            pairs = [(messages[name]["value"], corpus.mark_values[fn.mark.name])]
        elif not isinstance(fn, Positions):
            appearances, images = (
                appearances_at(corpus, fn.mixture.appearance.site),
                corpus.image_index,
            )
            pairs = [(messages[name]["value"], appearances), (fn.images, images)]
            pairs += [(fn.mixture.categories, corpus.category_index)]
        observes_corpus[name] = [jnp.array_equal(a, b, True) for a, b in pairs if a is not b]
    sites = {
        name: _site_record(message, corpus, scope, jax.random.fold_in(key, number))
        for number, (name, message) in enumerate(messages.items())
    }
    mixture = next((fn.mixture for fn in features.values()), None)
    return Recording(sites, mixture, observes_corpus, tuple(sites), scope, params)


def _site_record(message: Message, corpus: Corpus, scope: str, key: Array) -> SiteRecord:
    def plates(rank: int) -> tuple[str | None, ...]:
        """Name each batch axis. An "image" or "category" plate of the wrong size is renamed."""
        named, sizes = {}, {"image": corpus.num_images, "category": corpus.num_categories}
        for frame in message["cond_indep_stack"]:
            name = re.split(r"[/.:]", frame.name.replace(scope, ""))[-1]
            named[frame.dim] = name if sizes.get(name, frame.size) == frame.size else f"{name}_"
        return tuple(named.get(dim) for dim in range(-rank, 0))

    if message["type"] == "deterministic":
        if isinstance(message["value"], dict):
            raise UnsupportedModelError(
                f"The deterministic site {message['name']!r} holds a dict, and a posterior holds "
                "only arrays. Record each of its entries as a site of its own."
            )
        value = jnp.asarray(message["value"])
        # The enclosing plates give the number of batch axes, provided that their sizes match the
        # value.
        frames = message["cond_indep_stack"]
        rank = max((-frame.dim for frame in frames), default=0)
        fits = rank <= value.ndim and all(value.shape[rank + x.dim] == x.size for x in frames)
        return SiteRecord(Facts("deterministic", plates(rank) if fits else ()), value)

    fn, value, support = message["fn"], message["value"], message["fn"].support
    densities = log_prob(fn, value)
    scale = None if message["scale"] is None else jnp.asarray(message["scale"], float)
    if feature := _feature_distribution(message):
        kind: Any = "feature" if feature is fn and message["is_observed"] else "altered"
        return SiteRecord(Facts(kind, plates(densities.ndim)), value, densities, scale)

    kind = (
        "observed"
        if message["is_observed"]
        else "discrete"
        if support.is_discrete
        else "continuous"
    )
    entries = getattr(support, "base_constraint", support)
    named = next((name for name, each in _SUPPORTS.items() if entries is each), None)
    facts = Facts(kind, plates(densities.ndim), tuple(message["infer"].get("dims", ())), named)
    found: Draw = {"form": form_of(fn, value) if scale is None else None}
    if kind == "observed":
        found["default"] = message["observation"]
    elif kind == "discrete":
        found["default"] = jnp.asarray(support.feasible_like(message["observation"]), int)
        if fn.has_enumerate_support:
            found["options"] = fn.enumerate_support(expand=False).ravel()
    else:
        # A new image's sites are integrated over their coordinates, which must not wrap around.
        wraps = entries is constraints.circular and "image" not in facts.plates
        transform = Wrapping() if wraps else biject_to(support)
        if entries is constraints.simplex:
            transform = dist.transforms.IndependentTransform(StickBreaking(), support.event_dim - 1)
        found["transform"] = transform
        found["default"] = transform(jnp.zeros(transform.inverse_shape(value.shape)))
        base = fn
        while isinstance(base, dist.ExpandedDistribution | dist.Independent):
            base = base.base_dist
        if isinstance(base, _LOCATION_SCALE):
            found["location_scale"] = jnp.asarray(base.loc, float), jnp.asarray(base.scale, float)
        # An image plate of size one means that a new image is being scored.
        if ("image", 1) in zip(facts.plates, value.shape, strict=False):
            with suppress(NotImplementedError):
                found["prior_draw"] = fn.sample(key, message["kwargs"]["sample_shape"])
    return SiteRecord(facts, value, densities, scale, **found)


def _feature_distribution(message: Message) -> Any:
    """The distribution that `observe` made for this site, or None if it is another kind of site."""
    fn = unexpanded(message.get("fn"))
    while isinstance(fn, dist.MaskedDistribution):
        fn = unexpanded(fn.base_dist)
    return fn if isinstance(fn, Words | Descriptors | Positions | Marks) else None
