"""`Problem`, the fixed input of a sampler: the model, the corpus and any conjugate priors.

The inference code uses these terms:

- A *bank* is one set of parts. The shared model has one bank, which all categories use. The
  unshared model has one bank per category.
- A *group* is the set of images that share a vector of part weights. It is a category, or a single
  image in LDA.
- A *role* is the name of one of the paper's parameters, such as "part_mean". `structure.roles` maps
  each role to the site that plays it, since a user may have renamed the sites.
- A *held* parameter is one that is fixed at a value instead of being sampled, for example because
  the model conditions on it.
"""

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
    """The priors of the parameters that the collapsed samplers integrate out.

    If α or β is learned, the table here is multiplied by the value of that site.

    Attributes:
        alpha: The Dirichlet concentration α of the part weights, with axes (group, part).
        beta: The Dirichlet concentration β of the word probabilities, with axes (bank, word, part).
            The last axis has length 1 if the model states one vector for all parts.
        parts: The prior of each part's mean and covariance, with axes (bank, part). It is None if
            the model has no positions.
        references: The prior of the mean and covariance of the reference positions, per category.
            It is None if the model has no reference positions.
    """

    alpha: Array
    beta: Array
    parts: NormalInverseWishart | None
    references: NormalInverseWishart | None

    def concentrations(self, parameters: Parameters) -> tuple[Array, Array]:
        """Return α and β, using their values in `parameters` if they are learned."""
        alpha, beta = (1 if x is None else x for x in (parameters.alpha, parameters.beta))
        return self.alpha * alpha, self.beta * beta


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """The model and its data, which every move receives. They do not change between sweeps.

    Attributes:
        program: The traced model, which can evaluate any site's value or log density.
        structure: What was read from the model: its sizes, its sites and how to update each.
        held: The values of the paper's parameters that the model conditions on, by site name.
        conjugate_priors: The priors, if the model is the paper's conjugate one, or else None.
        stated_priors: The `Priors` among the model's arguments, if any. The search for a starting
            point uses them.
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
        """The training data."""
        return self.program.corpus

    @property
    def shards(self) -> Shards:
        """The features, whether they are on one device or divided among several."""
        return self.on_mesh or Shards(self.corpus)

    @property
    def priors(self) -> ConjugatePriors:
        """The conjugate priors. Reading this raises a `ValueError` if the model has none."""
        if self.conjugate_priors is None:
            raise ValueError(f"This model's priors are not conjugate: {self.structure.edit}.")
        return self.conjugate_priors

    @property
    def num_parts(self) -> int:
        return self.structure.num_parts

    @property
    def num_banks(self) -> int:
        """The number of sets of parts: one per category if they are unshared, or else 1."""
        return self.corpus.num_categories if self.structure.unshared else 1

    @property
    def image_bank(self) -> Int[Array, " image"]:
        """For each image, the index of the set of parts that it uses."""
        return self.corpus.category_index * self.structure.unshared

    @property
    def image_group(self) -> Int[Array, " image"]:
        """For each image, the index of the vector of part weights that it uses."""
        if self.structure.weights_by_image:
            return jnp.arange(self.corpus.num_images, dtype=jnp.int32)
        return self.corpus.category_index

    def on(self, corpus: Corpus) -> Problem:
        """Return the same problem with another corpus, whose arrays have the same shapes."""
        return dataclasses.replace(self, program=dataclasses.replace(self.program, corpus=corpus))

    def parameters(self, draw: Draw) -> Parameters:
        """Collect the paper's parameters by role, from the draw and from the held values."""
        values = draw | self.held
        by_role = {role: values[name] for role, name in self.structure.roles.items()}
        return Parameters.of(by_role, self.structure.unshared)

    def updated(self, draw: Draw, **parameters: ArrayLike) -> Draw:
        """Return the draw with new values for some fields of `Parameters`, ignoring held ones."""
        structure = self.structure
        by_role = Parameters(**parameters).by_role(structure.unshared)
        return draw | {structure.roles[r]: x for r, x in by_role.items() if structure.samples(r)}

    def holding(self, structure: Structure, values: Draw) -> Problem:
        """Return a copy of the problem in which more sites are held fixed.

        Args:
            structure: The new structure, which must no longer list those sites as sampled.
            values: The values at which to hold them, by site name.
        """
        held, priors = self.held | values, self.conjugate_priors
        if priors is None:
            return dataclasses.replace(self, structure=structure, held=held)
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

    def at(self, draw: Draw, free: Mapping[str, Any] = {}) -> Callable[[Any], Any]:
        """Return a function that evaluates nodes of the program at the draw and held values."""
        return self.program.at(draw | self.held, free)

    def mixture(self, draw: Draw, free: Mapping[str, Any] = {}) -> Mixture:
        """Return the mixture distribution of the features at the draw.

        In the paper's model this is eq. (2): a feature chooses a part by the part weights, and then
        draws its word and its position from that part's distributions.
        """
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
        """Compute the sufficient statistics of the assignments by a pass over the features.

        The draw only supplies the points about which sums are taken, to limit rounding error. The
        features of any images that `left_out` marks are not counted.
        """
        return Statistics.of(self.mixture(draw), self.shards, assignments, left_out)

    def forms(self, draw: Draw, statistics: Statistics, names: Collection[str]) -> dict[str, Any]:
        """Return those of the named terms of the log density that have a conjugate form."""
        sites = self.program.sites
        found = self.at(draw)({name: sites[name].form for name in names if name in sites})
        if any(map(is_likelihood, names)):
            found |= likelihood_forms(self.mixture(draw), statistics)
        return {name: found[name] for name in names if found.get(name) is not None}

    def prior_terms(
        self, draw: Draw, names: Collection[str] | None = None, free: Mapping[str, Any] = {}
    ) -> Terms:
        """Return the log density of each site outside `observe`, or only of those in `names`."""
        values_of, terms = self.at(draw, free), {}
        for name in self.program.priors:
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
        """Return the terms of the model's log joint density, at a draw and its assignments.

        Args:
            draw: The values of the latent sites.
            assignments: The part of each feature. They enter only through `statistics`.
            statistics: The sufficient statistics of those assignments.
            names: The terms to compute, or None for all of them.
            free: Unconstrained coordinates of some sites, which override their values in the draw.

        Returns:
            The terms, by name.
        """
        terms = self.prior_terms(draw, names, free)
        if names is None or any(map(is_likelihood, names)):
            mixture = self.mixture(draw, free)
            terms |= likelihood_terms(mixture, self.shards, statistics, names)
        return terms


def read_problem(call: ModelCall, structure: Structure, program: Program | None = None) -> Problem:
    """Build the `Problem` for a model and its arguments, in the current precision."""
    stated = next((each for each in call.arguments if isinstance(each, Priors)), None)
    problem = Problem(program or call.program, structure, stated_priors=stated)
    if structure.roles:
        return _with_roles(problem)
    return jax.device_put(problem)


def with_roles(problem: Problem) -> Problem:
    """Return the problem with its held values and any conjugate priors filled in."""
    program, structure, roles = problem.program, problem.structure, problem.structure.roles
    held = program.at()(
        {x: program.sites[x].value for x in roles.values() if x not in structure.sites}
    )
    if not structure.conjugate:
        return dataclasses.replace(problem, held=held)

    # Some priors depend on other sites, as μ ~ Normal(0, Λ / κ) does. Setting covariances to the
    # identity, and a learned α or β to 1, reveals the constants in those priors.
    units = {roles[role]: jnp.ones(()) for role in ("alpha", "beta") if role in roles}
    shapes = {role: program.sites[name].value.shape for role, name in roles.items()}
    units |= {roles[x]: jnp.broadcast_to(jnp.eye(2), shapes[x]) for x in roles if x.endswith("cov")}
    forms = program.at(units)({role: program.sites[name].form for role, name in roles.items()})
    alpha, beta = (
        jnp.broadcast_to(forms[role].concentration, shapes[role])
        for role in ("part_weights", "word_probs")
    )
    if forms["word_probs"].concentration.ndim == 1:
        # A copy of β per part would push the counts out of the processor's cache.
        beta = beta[..., :1, :]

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
