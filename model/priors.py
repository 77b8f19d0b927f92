"""`Priors`, the hyperparameters of the built-in models, with their defaults and validation."""

from __future__ import annotations

import dataclasses
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike
from numpyro.distributions import Distribution

from sharedparts.model.corpus import Corpus, check_has_words
from sharedparts.model.frames import joined_by_name, name_of
from sharedparts.model.scales import BROADEST


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Priors:
    """The hyperparameters of a model, in the units of the corpus's positions.

    All arguments are optional keywords. A field that you leave out is None until `for_corpus`
    fills in its default, which the manual's page on the model lists. The class is a JAX pytree.

    >>> Priors(alpha=0.5, part_cov_scale=[[4.0, 0.0], [0.0, 1.0]]).alpha
    0.5

    Attributes:
        alpha: α, the Dirichlet concentration of each category's part weights. Give a number or one
            number per part. To learn α, give a NumPyro distribution over a positive number.
        beta: β, the Dirichlet concentration of each part's word probabilities. Give a number, one
            number per word, a dict or Series by the types' names, or a distribution.
        part_cov_dof: ν_p, the degrees of freedom of the inverse-Wishart prior on a part's
            covariance, in SciPy's convention.
        part_cov_scale: Δ_p, the scale matrix of that prior. A number means that multiple of the
            identity. By default it is proportional to the variance of the positions, or for a
            table of points to the scatter of its tightest clusters.
        part_mean_strength: κ_p. The prior covariance of a part's mean is the part's covariance
            divided by this number.
        reference_cov_dof: ν_o, the degrees of freedom of the inverse-Wishart prior on the
            covariance of a category's reference positions.
        reference_cov_scale: Δ_o, the scale matrix of that prior, given as for `part_cov_scale`.
        reference_mean_strength: κ_o. The prior covariance of a category's mean reference position
            is the covariance of its reference positions divided by this number.
        origin: The prior mean of `part_mean`. It does not apply to reference positions, which are
            shifts with a prior mean of zero. The default is the mean training position.
    """

    alpha: Any = None
    beta: Any = None
    part_cov_dof: Any = None
    part_cov_scale: Any = None
    part_mean_strength: Any = None
    reference_cov_dof: Any = None
    reference_cov_scale: Any = None
    reference_mean_strength: Any = None
    origin: Any = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
            if value is not None and not is_traced:
                object.__setattr__(self, name, _checked(name, value))

    def for_corpus(self, corpus: Corpus) -> Priors:
        """Fill in every field that was left out with its default for this corpus.

        Args:
            corpus: The training corpus. A table of points gets weaker defaults than other data.

        Returns:
            New priors in which both scales are matrices and `origin` is a vector.
        """
        if not isinstance(corpus, Corpus):
            raise ValueError("A model's first argument must be a Corpus with labels.")
        size = corpus.num_axes
        for name in ("part_cov_scale", "reference_cov_scale", "origin"):
            if np.shape(getattr(self, name))[-1:] not in [(), (size,)]:
                raise ValueError(
                    f"The prior's {name} must have {size} axes, as the positions do, but its shape "
                    f"is {np.shape(getattr(self, name))}."
                )

        filled = _defaults(corpus) | {name: x for name, x in vars(self).items() if x is not None}
        entries = {
            "beta": corpus.word_names or range(corpus.num_words),
            "origin": corpus.axis_names,
        }
        for name in (name for name in entries if isinstance(filled[name], dict)):
            keys = list(map(name_of, entries[name]))
            filled[name] = np.array(joined_by_name(filled[name], keys, f"the prior {name}", True))
        for name in ("part_cov_scale", "reference_cov_scale"):
            scale = filled[name]
            filled[name] = scale * np.eye(size) if jnp.ndim(scale) < 2 else (scale + scale.T) / 2
        return Priors(**filled | {"origin": np.zeros(size) + filled["origin"]})

    def concentrations(self, corpus: Corpus, num_parts: int) -> tuple[Array, Array]:
        """Return the Dirichlet concentrations α and β as vectors, for use inside a model.

        A concentration that was given as a distribution is sampled, at a site named "alpha" or
        "beta".

        Args:
            corpus: A labelled corpus of words.
            num_parts: The number of parts.

        Returns:
            α with one entry per part, and β with one entry per word.
        """
        if not isinstance(corpus, Corpus) or not corpus.categories:
            raise ValueError("A model's first argument must be a Corpus with labels.")
        check_has_words(corpus)
        priors = self.for_corpus(corpus)
        alpha = concentration("alpha", priors.alpha, num_parts)
        return alpha, concentration("beta", priors.beta, corpus.num_words)

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Return the fields' values, and no auxiliary data, for JAX's pytree protocol."""
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self)), None

    @classmethod
    def tree_unflatten(cls, _: None, values: tuple[Any, ...]) -> Priors:
        """Rebuild priors from the output of `tree_flatten`, without validating the values."""
        priors = object.__new__(cls)  # JAX passes placeholders, which would fail the checks.
        for field, value in zip(dataclasses.fields(cls), values, strict=True):
            object.__setattr__(priors, field.name, value)
        return priors


def _defaults(corpus: Corpus) -> dict[str, Any]:
    """Return the default of every field. A scale is a multiple of the positions' variance."""
    is_table = corpus.axis_spreads is not None
    variance = (corpus.axis_spreads if is_table else corpus.spread) ** 2
    # A part's mean adds this times its squared distance from the origin to the part's scatter.
    strength = (corpus.least_scatter / variance).min().clip(0, BROADEST) / 20 if is_table else 0.01
    return {
        # A table's defaults are weak enough to allow tight parts, far from its centre.
        "alpha": 0.5 if is_table else 1.0,
        "beta": 0.1 if is_table else 0.2,
        "part_cov_dof": corpus.num_axes + 0.5 if is_table else 6.0,
        "part_cov_scale": corpus.least_scatter if is_table else 0.36 * variance,
        "part_mean_strength": strength,
        "reference_cov_dof": 6.0,
        "reference_cov_scale": 0.1 * variance,
        "reference_mean_strength": 0.01,
        "origin": corpus.centre,
    }


def concentration(name: str, stated: ArrayLike | Distribution, size: int) -> Array:
    """Return a Dirichlet concentration as a vector, sampling it if it is a distribution.

    Args:
        name: The name of the site, if one is sampled.
        stated: A number, a vector of length `size`, or a distribution over a positive number.
        size: The number of components.

    Returns:
        A vector of length `size`.
    """
    check_static(size)
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"The numbers of parts and words must be whole and positive, not {size}.")
    value = numpyro.sample(name, stated) if isinstance(stated, Distribution) else stated
    if (shape := jnp.shape(value)) not in [(), (size,)]:
        raise ValueError(
            f"The prior's {name} has {shape[0]} entries. Give a single number, or a vector of "
            f"{size} numbers."
        )
    return jnp.ones(size) * value


def check_static(argument: object) -> None:
    """Raise a ValueError if `jit` has turned a Python integer or flag into a traced array."""
    if isinstance(argument, jax.core.Tracer) and argument.shape == ():
        is_whole = argument.dtype.kind == "i" and argument.weak_type
        if is_whole or argument.dtype.kind == "b":
            raise ValueError(
                "The model's integer and boolean arguments, such as num_parts, set the shapes of "
                "its arrays, so JAX cannot trace them. Run MCMC without jit_model_args=True, or "
                "bind these arguments to the model with functools.partial."
            )


def _checked(name: str, stated: Any) -> Any:
    def require(condition: Any, what: str) -> None:
        if not np.all(condition):
            raise ValueError(f"The prior's {name} must be {what}, not {stated!r}.")

    if name in ("alpha", "beta") and isinstance(stated, Distribution):
        lowest = getattr(stated.support, "lower_bound", -1)
        require(stated.shape() == () and lowest >= 0, "a distribution over one positive number")
        return stated
    if hasattr(stated, "items"):  # A dict or a pandas object, whose names must not be lost.
        require(name in ("beta", "origin"), "a number or an array, since it is not matched by name")
        values = _checked(name, [value for _, value in stated.items()])
        return dict(zip(map(name_of, stated.keys()), values.tolist(), strict=True))
    try:
        value = np.asarray(stated, float)
    except (TypeError, ValueError):
        value = np.asarray(np.nan)
    require(np.isfinite(value), "finite and numeric")
    if name == "origin":
        require(value.ndim <= 1, "a point, such as (x, y)")
    elif name.endswith("scale") and value.ndim > 0:
        require(value.shape == (len(value),) * 2, "a number or a square matrix")
        require(np.allclose(value, value.T, atol=0), "symmetric")
        require(np.linalg.eigvalsh(value) > 0, "positive definite")
    elif name in ("alpha", "beta"):
        require(value.ndim <= 1 and (value > 0).all(), "a positive number or a vector of them")
    else:
        lowest = 1 if name.endswith("dof") else 0
        require(value.ndim == 0 and value > lowest, f"a number above {lowest}")
    # The origin and the scales have units, so no fixed range would suit them.
    if name != "origin" and not name.endswith("scale"):
        require((value >= 1e-15) & (value <= 1e15), "between 1e-15 and 1e15")
    return value if value.ndim else float(value)
