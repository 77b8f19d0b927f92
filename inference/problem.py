"""What a Gibbs sampler works on: the corpus, the model, and any conjugate priors read from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int

from sharedparts.inference.density import Terms, log_terms
from sharedparts.inference.statistics import Statistics
from sharedparts.model.call import Draw, Message, ModelCall, Trace, mixture_in
from sharedparts.model.corpus import Corpus
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.parameters import Parameters
from sharedparts.model.places import normal_parameters, unexpanded
from sharedparts.model.structure import Structure


class Concentration(NamedTuple):
    """A Dirichlet prior. If it has a `prior`, `base` is multiplied by a number drawn from that."""

    base: Array
    prior: dist.Distribution | None = None


class ConjugatePriors(NamedTuple):
    """The priors of any of the four models, in one form. Those that a model lacks are None."""

    alpha: Concentration  # group × part
    beta: Concentration  # bank × word × part, with one part if the model states it once for all
    parts: NormalInverseWishart | None  # bank × part
    references: NormalInverseWishart | None  # category

    def concentrations(self, parameters: Parameters) -> tuple[Array, Array]:
        """α and β, at the parameters' values if they are learned."""
        alpha, beta = (1 if x is None else x for x in (parameters.alpha, parameters.beta))
        return self.alpha.base * alpha, self.beta.base * beta


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """What every move is given, besides the state. It is the same at every sweep.

    Parts come in *banks*: one for all categories, or one each in the unshared model. Part weights
    belong to *groups*: categories, or images in LDA.

    Attributes:
        held: The values of the paper's parameters that the model conditions on, by site.
    """

    call: ModelCall
    structure: Structure
    held: Draw = field(default_factory=dict)
    conjugate_priors: ConjugatePriors | None = None

    @property
    def corpus(self) -> Corpus:
        return self.call.corpus

    @property
    def priors(self) -> ConjugatePriors:
        if self.conjugate_priors is None:
            raise ValueError(f"This model's priors are not conjugate: {self.structure.edit}.")
        return self.conjugate_priors

    @property
    def num_parts(self) -> int:
        return self.structure.num_parts

    @property
    def num_banks(self) -> int:
        return self.corpus.num_categories if self.structure.unshared else 1

    @property
    def category_bank(self) -> Int[Array, " category"]:
        return jnp.arange(self.corpus.num_categories, dtype=jnp.int32) * self.structure.unshared

    @property
    def image_bank(self) -> Int[Array, " image"]:
        return self.corpus.category_index * self.structure.unshared

    @property
    def image_group(self) -> Int[Array, " image"]:
        if self.structure.weights_by_image:
            return jnp.arange(self.corpus.num_images, dtype=jnp.int32)
        return self.corpus.category_index

    def parameters(self, draw: Draw) -> Parameters:
        """The paper's parameters, whatever their sites are called, and held or not."""
        values = draw | self.held
        by_role = {role: values[name] for role, name in self.structure.roles.items()}
        return Parameters.of(by_role, self.structure.unshared)

    def updated(self, draw: Draw, **parameters: ArrayLike) -> Draw:
        """The draw with new values of some `Parameters`. Held ones stay as they are."""
        structure = self.structure
        by_role = Parameters(**parameters).by_role(structure.unshared)
        return draw | {structure.roles[r]: x for r, x in by_role.items() if structure.samples(r)}

    def holding(self, structure: Structure, values: Draw) -> Problem:
        """A conjugate problem with some more sites held, which `structure` therefore lacks."""
        held, priors = self.held | values, self.priors
        by_role = {role: held[name] for role, name in structure.roles.items() if name in held}
        fixed = Parameters.of(by_role, structure.unshared)

        def given(
            prior: NormalInverseWishart | None, mean: Any, cov: Any
        ) -> NormalInverseWishart | None:
            return prior and prior._replace(
                held_mean=None if mean is None else Vector.of(mean * 1.0),
                held_cov=None if cov is None else Symmetric.of(cov * 1.0),
            )

        parts = given(priors.parts, fixed.part_mean, fixed.part_cov)
        references = given(priors.references, fixed.reference_mean, fixed.reference_cov)
        return Problem(
            self.call, structure, held, priors._replace(parts=parts, references=references)
        )

    def mixture(self, draw: Draw) -> Mixture:
        """Eq. (2) at the draw."""
        if not self.structure.roles:
            return mixture_in(self.call.trace(draw))
        by_image = self.structure.weights_by_image
        return self.parameters(draw).mixture(self.corpus.category_index, by_image)

    def statistics(self, draw: Draw, assignments: Int[Array, " feature"]) -> Statistics:
        """The statistics from scratch. The draw only says roughly where the parts lie."""
        mixture = self.mixture(draw)
        return Statistics.of(mixture, *mixture.features(self.corpus), assignments)

    def log_terms(self, draw: Draw, assignments: Array, statistics: Statistics) -> Terms:
        """The model's own log density, at a draw of its sites and these assignments."""
        return log_terms(self.call.trace(draw), self.corpus, assignments, statistics)


@jax.jit
def read_problem(call: ModelCall, structure: Structure) -> Problem:
    """Read the numbers that go with a model's structure."""
    call = jax.tree.map(jnp.asarray, call)
    sites, roles = call.trace(), structure.roles
    held = {name: sites[name]["value"] for name in roles.values() if name not in structure.sites}
    problem = Problem(call, structure, held)
    if structure.conjugate:
        problem = Problem(call, structure, {}, _conjugate_priors(problem, sites)).holding(
            structure, held
        )
    # MCMC embeds the corpus as a constant, which XLA would spend seconds folding.
    return jax.lax.optimization_barrier(problem)


def _conjugate_priors(problem: Problem, sites: Trace) -> ConjugatePriors:
    roles = problem.structure.roles
    # With unit covariances and multipliers, the priors that depend on them show their constants.
    units = {roles[role]: jnp.ones(()) for role in ("alpha", "beta") if role in roles}
    units |= {
        roles[role]: jnp.broadcast_to(jnp.eye(2), sites[roles[role]]["value"].shape)
        for role in ("part_cov", "reference_cov")
        if role in roles
    }
    sites = problem.call.trace(units)
    by_role = {role: sites[name] for role, name in roles.items()}
    alpha, beta = (concentration_of(by_role[role]) for role in ("part_weights", "word_probs"))
    if jnp.ndim(unexpanded(by_role["word_probs"]["fn"]).concentration) == 1:
        beta = beta[..., :1, :]  # A full table would crowd the counts out of the processor's cache.
    learned = {role: by_role[role]["fn"] if role in by_role else None for role in ("alpha", "beta")}

    def gaussian_prior(owner: str, batch: tuple[int, ...]) -> NormalInverseWishart | None:
        if f"{owner}_cov" not in roles:
            return None
        mean, cov = by_role[f"{owner}_mean"], by_role[f"{owner}_cov"]
        family, normal = unexpanded(cov["fn"]), normal_parameters(mean["fn"])
        assert normal is not None
        prior = NormalInverseWishart(
            Vector.of(normal[0]),
            1 / normal[1][..., 0, 0],
            jnp.asarray(family.concentration),
            Symmetric.of(family.scale_matrix),
        )
        return jax.tree.map(lambda leaf: jnp.broadcast_to(jnp.asarray(leaf, float), batch), prior)

    return ConjugatePriors(
        Concentration(alpha, learned["alpha"]),
        Concentration(beta.reshape(-1, *beta.shape[-2:]).mT, learned["beta"]),
        gaussian_prior("part", (problem.num_banks, problem.num_parts)),
        gaussian_prior("reference", (problem.corpus.num_categories,)),
    )


def concentration_of(site: Message) -> Float[Array, "*batch entry"]:
    """Of a site with a Dirichlet prior, in the shape of its value."""
    concentration = jnp.asarray(unexpanded(site["fn"]).concentration, float)
    return jnp.broadcast_to(concentration, site["fn"].shape())
