"""What a Gibbs sampler works on: the corpus, and the priors read from the model's trace."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, Int

from sharedparts.inference.conjugate.families import NormalInverseWishart
from sharedparts.model import Corpus
from sharedparts.model.call import Draw, ModelCall, Site
from sharedparts.model.distributions import PlanarNormal
from sharedparts.model.numerics.plane import Symmetric, Vector

WORD_SITES = ("part_weights", "word_probs", "word")
POSITION_SITES = ("part_cov", "part_mean", "position")
REFERENCE_SITES = ("reference_cov", "reference_mean", "reference")


class UnsupportedModelError(ValueError):
    """The model differs from the one that the Gibbs samplers are derived for."""

    @classmethod
    def at(cls, site: str, cause: str) -> UnsupportedModelError:
        return cls(
            f"The Gibbs kernels cannot sample this model: site {site!r} {cause}. "
            "NUTS and SVI can run it."
        )


class Concentration(NamedTuple):
    """A Dirichlet prior. If it has a `prior`, `base` is multiplied by a number drawn from that."""

    base: Array
    prior: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """Any of the four models, in one form.

    Parts come in *banks*: one for all categories, or one each in the unshared model. Part weights
    belong to *groups*: categories, or images in LDA. Priors that a model lacks are None.
    """

    corpus: Corpus
    alpha: Concentration  # group × part
    beta: Concentration  # bank × word × part
    parts: NormalInverseWishart | None  # bank × part
    references: NormalInverseWishart | None  # category
    unshared: bool = field(metadata={"static": True})
    weights_by_image: bool = field(metadata={"static": True})

    @property
    def num_parts(self) -> int:
        return self.alpha.base.shape[-1]

    @property
    def num_banks(self) -> int:
        return len(self.beta.base)

    @property
    def category_bank(self) -> Int[Array, " category"]:
        return jnp.arange(self.corpus.num_categories, dtype=jnp.int32) * self.unshared

    @property
    def image_bank(self) -> Int[Array, " image"]:
        return self.corpus.category_index * self.unshared

    @property
    def image_group(self) -> Int[Array, " image"]:
        if self.weights_by_image:
            return jnp.arange(self.corpus.num_images, dtype=jnp.int32)
        return self.corpus.category_index

    @property
    def learned(self) -> dict[str, dist.Distribution]:
        """The priors of whichever of α and β are sampled."""
        priors = {"alpha": self.alpha.prior, "beta": self.beta.prior}
        return {name: prior for name, prior in priors.items() if prior is not None}

    def banked(self, site_value: Array) -> Array:
        """A site of the parts, with a leading axis of banks."""
        return site_value if self.unshared else site_value[None]

    def unbanked(self, value: Array) -> Array:
        return value if self.unshared else value[0]

    def concentrations(self, draw: Draw) -> tuple[Array, Array]:
        """α and β in full, at the draw's values if they are learned."""
        return self.alpha.base * draw.get("alpha", 1), self.beta.base * draw.get("beta", 1)


@jax.jit
def read_problem(call: ModelCall) -> Problem:
    """Read the hyperparameters. `conformity.check_model` tells whether they are the whole story."""
    corpus = jax.tree.map(jnp.asarray, call.corpus)
    # With unit covariances and multipliers, the priors that depend on them show their constants.
    units = {name: jnp.ones(()) for name in ("alpha", "beta")}
    sites = call.trace(units)
    _check_sites(sites)

    weights, words = sites["part_weights"], sites["word_probs"]
    alpha = _parameter(weights, dist.Dirichlet, "concentration", weights["value"].shape)
    beta = _parameter(words, dist.Dirichlet, "concentration", words["value"].shape)
    unshared = beta.ndim == 3
    plates = [frame.name for frame in weights["cond_indep_stack"]]
    by_image = alpha.shape[0] != corpus.num_categories or "image" in plates
    num_parts, owners = alpha.shape[-1], (corpus.num_categories,) * unshared
    _check_shapes(
        sites,
        alpha=(),
        beta=(),
        part_weights=(corpus.num_images if by_image else corpus.num_categories, num_parts),
        word_probs=(*owners, num_parts, corpus.num_words),
        part_cov=(*owners, num_parts, 2, 2),
        part_mean=(*owners, num_parts, 2),
        reference_cov=(corpus.num_categories, 2, 2),
        reference_mean=(corpus.num_categories, 2),
        reference=(corpus.num_images, 2),
    )

    parts = _gaussian_prior(sites, "part")
    priors = {name: sites[name]["fn"] if name in sites else None for name in units}
    problem = Problem(
        corpus,
        Concentration(alpha, priors["alpha"]),
        Concentration(beta.reshape(-1, *beta.shape[-2:]).mT, priors["beta"]),
        jax.tree.map(lambda leaf: leaf.reshape(-1, num_parts), parts),
        _gaussian_prior(sites, "reference"),
        unshared,
        by_image,
    )
    # MCMC embeds the corpus as a constant, which XLA would spend seconds folding.
    return jax.lax.optimization_barrier(problem)


def _check_sites(sites: dict[str, Site]) -> None:
    expected: tuple[str, ...] = WORD_SITES
    if any(name in sites for name in POSITION_SITES + REFERENCE_SITES):
        expected += POSITION_SITES
    if any(name in sites for name in REFERENCE_SITES):
        expected += REFERENCE_SITES
    for name, site in sites.items():
        if name not in (*expected, "alpha", "beta") or site["type"] != "sample":
            raise UnsupportedModelError.at(name, "is not part of the shared-parts model")
        if site["is_observed"] != (name in ("word", "position")):
            state = "is observed" if site["is_observed"] else "has no observations"
            raise UnsupportedModelError.at(name, state)
    for name in expected:
        if name not in sites:
            raise UnsupportedModelError.at(name, "is missing")


def _check_shapes(sites: dict[str, Site], **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        if name in sites and (found := sites[name]["fn"].shape()) != shape:
            raise UnsupportedModelError.at(name, f"has shape {found}, not {shape}")


def _parameter(site: Site, family: Any, name: str, shape: tuple[int, ...]) -> Array:
    distribution = site["fn"]
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    if not isinstance(distribution, family):
        found = type(distribution).__name__
        raise UnsupportedModelError.at(site["name"], f"has a {found} prior, which is not conjugate")
    return jnp.broadcast_to(jnp.asarray(getattr(distribution, name), float), shape)


def _gaussian_prior(sites: dict[str, Site], owner: str) -> NormalInverseWishart | None:
    if f"{owner}_cov" not in sites:
        return None
    cov, mean = sites[f"{owner}_cov"], sites[f"{owner}_mean"]
    batch, normal = cov["value"].shape[:-2], (dist.MultivariateNormal, PlanarNormal)
    return NormalInverseWishart(
        dof=_parameter(cov, dist.InverseWishart, "concentration", batch),
        scale=Symmetric.of(_parameter(cov, dist.InverseWishart, "scale_matrix", (*batch, 2, 2))),
        centre=Vector.of(_parameter(mean, normal, "loc", (*batch, 2))),
        strength=1 / _parameter(mean, normal, "covariance_matrix", (*batch, 2, 2))[..., 0, 0],
    )
