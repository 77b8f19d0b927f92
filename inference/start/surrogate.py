"""The conjugate mixture that the search optimises in place of the user's model.

The search needs closed forms to judge thousands of candidates, so it works on the conjugate model
that is nearest to the one that will be sampled. The positions and each numeric mark are Gaussian
within a part, and the words and each other mark are categorical. The weights belong to categories
or to images, and images are shifted by reference positions, if they are in the model. For the
paper's model with exchangeable parts, the surrogate is the model itself.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from numpyro.distributions import Distribution

from sharedparts.inference.problem import Problem
from sharedparts.model import Corpus, Priors
from sharedparts.model.factors import Dirichlet
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.program import CATEGORY

Array = Any  # The arrays are NumPy's until the search puts them on a device.

# A concentration that the model learns has no value yet, so the search starts from this one.
_LEAST_GROUP_CONCENTRATION = 6.0
_LEAST_SCALE = 1e-6


class Levels(NamedTuple):
    """A categorical observation. The code after the last level stands for a missing value."""

    codes: Int[Array, " feature"]
    concentration: Float[Array, " level"]


class Conjugate(NamedTuple):
    """A normal-inverse-Wishart prior in any number of axes, as pseudo-observations.

    Attributes:
        sums: The prior's contribution to Σ u uᵀ, where u is a point with a 1 put before it.
        dof: The degrees of freedom of the inverse-Wishart.
    """

    sums: Float[Array, "size+1 size+1"]
    dof: Float[Array, ""]

    @classmethod
    def of(cls, centre: Any, strength: Any, dof: Any, scale: Any) -> "Conjugate":
        point = np.r_[1.0, np.asarray(centre, float)]
        # A tighter prior would be lost to rounding, and a part of tied points would be singular.
        scale = np.asarray(scale, float) + _LEAST_SCALE * np.eye(len(point) - 1)
        return cls(strength * np.outer(point, point) + np.pad(scale, (1, 0)), np.float64(dof))


class Measurements(NamedTuple):
    """A Gaussian observation, in standard units. `known` is 0 where the value is missing."""

    points: Float[Array, "feature size"]
    known: Float[Array, " feature"]
    prior: Conjugate


class Surrogate(NamedTuple):
    """The data and the priors of the search for one set of parts.

    Attributes:
        features: The index of each feature in the corpus.
        used: 1 for a feature, and 0 for the padding that gives all sets of parts the same shapes.
        images: The image of each feature.
        rows: The row of the weights that each feature uses, which is a category or an image.
        members: The category of each image, as a one-hot vector. It is zero for an image that
            belongs to another set of parts.
        alpha: The Dirichlet concentration of each row's weights, per part.
        likeness: The total concentration of an image's weights about those of its category, or None
            if the rows are independent.
        categorical: The words and the categorical marks.
        gaussian: The positions, followed by the numeric marks.
        references: The prior of a category's reference positions, or None if images do not move.
    """

    features: Int[Array, " feature"]
    used: Float[Array, " feature"]
    images: Int[Array, " feature"]
    rows: Int[Array, " feature"]
    members: Float[Array, "image category"]
    alpha: Float[Array, "row 1"]
    likeness: Float[Array, ""] | None
    categorical: tuple[Levels, ...]
    gaussian: tuple[Measurements, ...]
    references: Conjugate | None


def axis_units(corpus: Corpus) -> np.ndarray:
    """Return the length along each axis that the surrogate takes as 1."""
    spreads = np.asarray(corpus.positions, float).std(axis=0)
    return np.where(spreads > 0, spreads, 1)


def surrogates_of(problem: Problem) -> list[Surrogate]:
    """Build the surrogate of each set of parts. Only an unshared model has more than one."""
    corpus, structure = jax.device_get(problem.corpus), problem.structure
    program, mixture = problem.program, problem.program.mixture
    priors = (jax.device_get(problem.stated_priors) or Priors()).for_corpus(corpus)
    centre, units = np.mean(corpus.positions, axis=0, dtype=float), axis_units(corpus)

    def gaussian_prior(owner: str, origin: Any, offset: Any) -> Conjugate:
        stated = (
            getattr(priors, f"{owner}_{x}") for x in ("mean_strength", "cov_dof", "cov_scale")
        )
        strength, dof, scale = stated
        if known := getattr(problem.conjugate_priors, f"{owner}s", None):
            first: NormalInverseWishart = jax.tree.map(lambda x: np.ravel(x)[0], known)
            origin, strength, dof, scale = first.centre.array(), *first[1:3], first.scale.array()
        return Conjugate.of(
            (origin - offset) / units, strength, dof, scale / np.outer(units, units)
        )

    everywhere = np.ones(corpus.num_features)
    of_parts = gaussian_prior("part", priors.origin, centre)
    gaussian = [
        Measurements(
            (corpus.positions - centre) / units, everywhere * structure.has_positions, of_parts
        )
    ]
    beta = _concentration(problem, mixture.appearance, priors.beta, corpus.num_words)
    categorical = [Levels(corpus.words, beta)]
    for mark in mixture.marks:
        values = np.asarray(corpus.mark_values[mark.name], float)
        if mark.table:
            count = mark.table.values.shape[-1]
            codes = np.nan_to_num(values, nan=count).astype(np.int32)
            categorical.append(Levels(codes, _concentration(problem, mark.table, 0.5, count)))
        else:
            # A value outside the support counts as missing here. The sampler reports it.
            values = np.log(np.where(values > 0, values, np.nan)) if mark.is_log else values
            gaussian += [] if np.isnan(values).all() else [_measured(values)]

    alpha = _concentration(problem, mixture.weights, priors.alpha, 1)
    sources, rows, likeness = program.sources(mixture.weights), corpus.category_index, None
    if own := sources & program.image_sites.keys():
        rows = np.arange(len(corpus))
        if program.sources([program.sites[x].log_prob for x in own]) & {*structure.latent} - own:
            likeness = np.maximum(alpha[0] * structure.num_parts, _LEAST_GROUP_CONCENTRATION)
    elif CATEGORY not in sources and mixture.weights.owner == "all":
        rows = 0 * rows
    whole = Surrogate(
        np.arange(corpus.num_features),
        everywhere,
        corpus.image_index,
        rows[corpus.image_index],
        np.eye(corpus.num_categories)[corpus.category_index],
        np.full((rows.max() + 1, 1), alpha[0]),
        likeness,
        tuple(categorical),
        tuple(gaussian),
        gaussian_prior("reference", 0 * centre, 0) if structure.images_move else None,
    )
    return _by_category(whole) if structure.unshared else [whole]


def _concentration(problem: Problem, parameter: Any, stated: Any, size: int) -> np.ndarray:
    """Return the concentration of the Dirichlet site behind a parameter, averaged over its rows.

    If there is no such site, the concentration in the model's `Priors` stands in for it.
    """
    program = problem.program
    forms = [program.sites[x].form for x in program.sources(parameter) & program.latent.keys()]
    if len(forms) == 1 and isinstance(forms[0], Dirichlet):
        with jax.core.eval_context():
            stated = program.at(problem.held)(forms[0].concentration)
    stated = np.atleast_1d(np.asarray(1.0 if isinstance(stated, Distribution) else stated, float))
    is_vector = stated.shape[-1] == size
    return stated.reshape(-1, size).mean(axis=0) if is_vector else np.full(size, stated.mean())


def _measured(values: np.ndarray) -> Measurements:
    known = np.isfinite(values)
    points = (values - values[known].mean()) / (values[known].std() or 1)
    prior = Conjugate.of([0.0], 0.01, 2.0, [[0.1]])
    return Measurements(np.where(known, points, 0)[:, None], 1.0 * known, prior)


def _by_category(whole: Surrogate) -> list[Surrogate]:
    """Divide the features among the categories, repeating some as padding."""
    categories = np.argmax(whole.members, axis=1)
    sizes = np.bincount(categories[whole.images], minlength=whole.members.shape[1])

    def of_category(category: np.integer) -> Surrogate:
        own = np.resize(np.flatnonzero(categories[whole.images] == category), sizes.max())
        return whole._replace(
            features=own,
            used=1.0 * (np.arange(len(own)) < sizes[category]),
            images=whole.images[own],
            rows=whole.rows[own],
            members=whole.members * (categories == category)[:, None],
            categorical=tuple(x._replace(codes=x.codes[own]) for x in whole.categorical),
            gaussian=tuple(
                x._replace(points=x.points[own], known=x.known[own]) for x in whole.gaussian
            ),
        )

    return [of_category(category) for category in np.flatnonzero(sizes)]
