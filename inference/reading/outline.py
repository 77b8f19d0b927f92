"""A model's log density, term by term, in a form that can be compared exactly.

The terms are evaluated at random points in modular arithmetic, as `identities.py` explains. This
shows which terms depend on which sites, without any rounding error.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.factors import Counts
from sharedparts.model.fingerprints import fingerprints, is_likelihood
from sharedparts.model.numerics import identities
from sharedparts.model.numerics.identities import Expression, Residues
from sharedparts.model.position_families import Elliptical
from sharedparts.model.program import Program


class Outline:
    """Finds which terms of the log density change when some sites change.

    Attributes:
        terms: Each site's log density, and the `fingerprints` of the likelihood's terms.
        base: The random values of the sites against which changes are compared.
    """

    def __init__(self, problem: Problem) -> None:
        self.program, structure = problem.program, problem.structure

        def terms(values: Draw) -> Draw:
            found = {name: term.values for name, term in problem.prior_terms(values).items()}
            values_of = problem.at(values)
            for name, site in self.program.sites.items():
                # Written as counts, the density shows its symmetries, which indexing would hide.
                if name in found and isinstance(site.form, Counts):
                    found[name] = values_of(site.form).log_density().sum(axis=-1)
                elif site.facts.kind in ("feature", "altered") and site.scale is not None:
                    found[name] = values_of(site.scale)
            if structure.observes:
                found |= fingerprints(problem.mixture(values))
            return found

        self.like = {name: site.value for name, site in self.program.latent.items()}
        self.base = {name: self.random(name, "base") for name in self.like}
        self.terms = Expression(terms, self.like, self.base)

    def random(self, name: str, seed: str) -> Residues:
        """Return a random value of a site, normalised or symmetric if its support requires that."""
        site = self.program.sites[name]
        value = identities.random_residues(site.value.shape, f"{name} {seed}")
        if site.facts.support == "simplex":
            return identities.divide(value, identities.total(value, -1)[..., None])
        return (
            identities.multiply(value, value.mT)
            if site.facts.support == "positive definite"
            else value
        )

    def changed(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the terms that change when some sites take these values, each with a mask."""
        before, after = self.terms(), self.terms(values)
        masks = {name: before[name] != after[name] for name in before}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def changed_by(self, *sites: str) -> dict[str, np.ndarray]:
        return self.changed({name: self.random(name, "other") for name in sites})

    def changed_by_rows(
        self, sites: Mapping[str, int], chosen: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Like `changed`, when only the chosen rows change along the given axis of each site."""
        values = {}
        for name, axis in sites.items():
            mask = chosen.reshape(-1, *[1] * (self.base[name].ndim - axis - 1))
            values[name] = np.where(mask, self.random(name, "other"), self.base[name])
        return self.changed(values)

    def plates(self, term: str) -> tuple[str | None, ...]:
        """The plate of each leading axis of a term."""
        return (
            ("image", "component") if is_likelihood(term) else self.program.sites[term].facts.plates
        )

    def plate_axes(self, plate: str) -> dict[str, int]:
        """The latent sites that are in a plate, each with that plate's axis."""
        return {
            name: self.plates(name).index(plate) for name in self.like if plate in self.plates(name)
        }


def likelihood_sources(program: Program) -> dict[str, set[str]]:
    """Return the sites and data that each parameter of the likelihood depends on."""
    mixture = program.mixture
    parameters: dict[str, Any] = {
        "weights": mixture.weights,
        "appearance": mixture.appearance,
        "loc": [family.loc for family in mixture.position_families],
        "cov": [
            family.cov for family in mixture.position_families if isinstance(family, Elliptical)
        ],
        "family": [getattr(family, "dof", family) for family in mixture.position_families],
    }
    for mark in mixture.marks:
        parameters[f"mark {mark.name}"] = mark
    return {name: program.sources(nodes) for name, nodes in parameters.items()}
