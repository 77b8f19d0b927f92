"""What a Gibbs sampler works on: the corpus, the model, and any conjugate priors read from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from sharedparts.inference.density import Term, Terms, likelihood_forms, likelihood_terms
from sharedparts.inference.shards import Shards
from sharedparts.inference.statistics import Statistics
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus
from sharedparts.model.fingerprints import is_likelihood
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.plane import Symmetric, Vector
from sharedparts.model.parameters import Parameters
from sharedparts.model.priors import Priors
from sharedparts.model.program import Program
from sharedparts.model.structure import Structure


class ConjugatePriors(NamedTuple):
    """The priors that the collapsed samplers integrate over. Those that a model lacks are None.

    If α or β is learned, that site multiplies the table here.
    """

    alpha: Array  # group × part
    beta: Array  # bank × word × part, with one part if the model states it once for all
    parts: NormalInverseWishart | None  # bank × part
    references: NormalInverseWishart | None  # category

    def concentrations(self, parameters: Parameters) -> tuple[Array, Array]:
        """α and β, at the parameters' values if they are learned."""
        alpha, beta = (1 if x is None else x for x in (parameters.alpha, parameters.beta))
        return self.alpha * alpha, self.beta * beta


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """What every move is given, besides the state. It is the same at every sweep.

    Parts come in *banks*: one for all categories, or one each in the unshared model. Part weights
    belong to *groups*: categories, or images in LDA.

    Attributes:
        held: The values of the paper's parameters that the model conditions on, by site.
        stated_priors: The `Priors` among the model's arguments, which guide the search for a start.
        on_mesh: The features, if they are divided among devices. The corpus may then lack them.
    """

    program: Program
    structure: Structure
    held: Draw = field(default_factory=dict)
    conjugate_priors: ConjugatePriors | None = None
    stated_priors: Priors | None = None
    on_mesh: Shards | None = None

    @property
    def corpus(self) -> Corpus:
        return self.program.corpus

    @property
    def shards(self) -> Shards:
        """The features, wherever they are."""
        return self.on_mesh or Shards(self.corpus)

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
    def image_bank(self) -> Int[Array, " image"]:
        return self.corpus.category_index * self.structure.unshared

    @property
    def image_group(self) -> Int[Array, " image"]:
        if self.structure.weights_by_image:
            return jnp.arange(self.corpus.num_images, dtype=jnp.int32)
        return self.corpus.category_index

    def on(self, corpus: Corpus) -> Problem:
        """The same problem for other data of the same shapes."""
        return dataclasses.replace(self, program=dataclasses.replace(self.program, corpus=corpus))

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
        priors = priors._replace(parts=parts, references=references)
        return dataclasses.replace(self, structure=structure, held=held, conjugate_priors=priors)

    @property
    def prior_sites(self) -> list[str]:
        """The sites whose densities multiply the mixture's to make the joint density."""
        stands_in = self.structure.has_mixture and not self.structure.observes
        return [x for x in self.program.priors if not (stands_in and x in ("word", "position"))]

    def at(self, draw: Draw, free: Mapping[str, Any] = {}) -> Callable[[Any], Any]:
        """`Program.at`, with the held sites set too."""
        return self.program.at(draw | self.held, free)

    def mixture(self, draw: Draw, free: Mapping[str, Any] = {}) -> Mixture:
        """Eq. (2) at the draw."""
        values_of, structure = self.at(draw, free), self.structure
        if not structure.roles:
            return values_of(self.program.mixture)
        by_role = values_of(
            {role: self.program.sites[x].value for role, x in structure.roles.items()}
        )
        parameters = Parameters.of(by_role, structure.unshared)
        return parameters.mixture(
            jnp.asarray(self.corpus.category_index), structure.weights_by_image
        )

    def statistics(
        self, draw: Draw, assignments: Int[Array, " feature"], left_out: Array | None = None
    ) -> Statistics:
        """The statistics from scratch. The draw only says roughly where the parts lie."""
        return Statistics.of(self.mixture(draw), self.shards, assignments, left_out)

    def forms(self, draw: Draw, statistics: Statistics, names: Collection[str]) -> dict[str, Any]:
        """Those of the named terms of the log density that have a conjugate form."""
        sites = self.program.sites
        found = self.at(draw)({name: sites[name].form for name in names if name in sites})
        if any(map(is_likelihood, names)):
            found |= likelihood_forms(self.mixture(draw), statistics)
        return {name: found[name] for name in names if found.get(name) is not None}

    def prior_terms(
        self, draw: Draw, names: Collection[str] | None = None, free: Mapping[str, Any] = {}
    ) -> Terms:
        values_of, terms = self.at(draw, free), {}
        for name in self.prior_sites:
            if names is None or name in names:
                site = self.program.sites[name]
                log_prob, scale = values_of((site.log_prob, site.scale))
                terms[name] = Term(
                    log_prob if scale is None else log_prob * scale, site.facts.plates
                )
        return terms

    def log_terms(
        self,
        draw: Draw,
        assignments: Array,
        statistics: Statistics,
        names: Collection[str] | None = None,
        free: Mapping[str, Any] = {},
    ) -> Terms:
        """The model's own log density at a draw and these assignments, or some terms of it.

        The `statistics` must be those of the assignments, for which they stand in.
        Sites in `free` are given by their unconstrained coordinates, and not by the draw.
        """
        terms = self.prior_terms(draw, names, free)
        if names is None or any(map(is_likelihood, names)):
            mixture = self.mixture(draw, free)
            terms |= likelihood_terms(mixture, self.shards, statistics, names)
        return terms


def read_problem(call: ModelCall, structure: Structure, program: Program | None = None) -> Problem:
    """Gather the numbers that go with a model's structure, in the present precision."""
    stated = next((each for each in call.arguments if isinstance(each, Priors)), None)
    problem = Problem(program or call.program, structure, stated_priors=stated)
    if structure.roles:
        return _with_roles(problem)
    return jax.device_put(problem)


def with_roles(problem: Problem) -> Problem:
    """The problem with the values of its held parameters, and any conjugate priors."""
    program, structure, roles = problem.program, problem.structure, problem.structure.roles
    held = program.at()(
        {x: program.sites[x].value for x in roles.values() if x not in structure.sites}
    )
    if not structure.conjugate:
        return dataclasses.replace(problem, held=held)

    # With unit covariances and multipliers, the priors that depend on them show their constants.
    units = {roles[role]: jnp.ones(()) for role in ("alpha", "beta") if role in roles}
    shapes = {role: program.sites[name].value.shape for role, name in roles.items()}
    units |= {roles[x]: jnp.broadcast_to(jnp.eye(2), shapes[x]) for x in roles if x.endswith("cov")}
    forms = program.at(units)({role: program.sites[name].form for role, name in roles.items()})
    alpha, beta = (
        jnp.broadcast_to(forms[role].concentration, shapes[role])
        for role in ("part_weights", "word_probs")
    )
    if forms["word_probs"].concentration.ndim == 1:
        beta = beta[..., :1, :]  # A full table would crowd the counts out of the processor's cache.

    def gaussian_prior(owner: str, batch: tuple[int, ...]) -> NormalInverseWishart | None:
        if f"{owner}_cov" not in roles:
            return None
        (centre, cov), of_cov = forms[f"{owner}_mean"].as_vectors(), forms[f"{owner}_cov"]
        prior = NormalInverseWishart(
            Vector.of(centre), 1 / cov[..., 0, 0], of_cov.dof, Symmetric.of(of_cov.scale)
        )
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch), prior)

    priors = ConjugatePriors(
        alpha,
        beta.reshape(-1, *beta.shape[-2:]).mT,
        gaussian_prior("part", (problem.num_banks, problem.num_parts)),
        gaussian_prior("reference", (problem.corpus.num_categories,)),
    )
    return dataclasses.replace(problem, conjugate_priors=priors).holding(structure, held)


_with_roles = run_rarely(with_roles)
