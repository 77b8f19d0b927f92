"""Proving that a site has a closed-form conditional, whatever the rest of the model is.

Each test is an algebraic identity in the terms that involve the site, checked exactly by
`Expression`. A site that passes is drawn from its conditional with no Metropolis test.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import Problem
from sharedparts.inference.reading.outline import Outline
from sharedparts.model.call import Draw
from sharedparts.model.factors import Counts, Dirichlet, Gaussians, InverseWishart
from sharedparts.model.fingerprints import WEIGHTS, WEIGHTS_TOTAL
from sharedparts.model.numerics.identities import (
    PRIME,
    Expression,
    Residues,
    determinant,
    divide,
    identical,
    multiply,
    random_residues,
    total,
)
from sharedparts.model.structure import Step

_LARGEST_BLOCK = 64
_FIRST_FACTOR = 123_456_789  # Block j is multiplied by this plus j, which identifies it.

# For each batch entry of some terms, the index of the one block of a site that it depends on, or −1
# if it depends on none.
Indices = dict[str, np.ndarray]


class ClosedForms:
    """Tests the sites of a model for Dirichlet, beta, normal and inverse-Wishart conditionals."""

    def __init__(self, problem: Problem, outline: Outline) -> None:
        def parameters(values: Draw) -> Draw:
            assignments = jax.ShapeDtypeStruct((problem.corpus.num_features,), jnp.int32)
            shapes = jax.eval_shape(problem.statistics, values, assignments)
            statistics = jax.tree.map(jnp.zeros_like, shapes)
            forms = problem.forms(values, statistics, outline.terms.outputs)
            found = {
                name: {"residual": form.residual, "cov": form.cov}
                for name, form in forms.items()
                if isinstance(form, Gaussians)
            }
            for name, form in forms.items():
                if isinstance(form, Counts | Dirichlet):
                    found[name] = vars(form)
            return found

        self.outline, self.sites = outline, problem.program.sites
        self.expression = Expression(parameters, outline.like, outline.base)

    def step(self, name: str, terms: tuple[str, ...]) -> Step | None:
        """Return the step that draws a site from its closed-form conditional, or None."""
        form, value = self.sites[name].form, self.outline.base[name]
        others = [term for term in terms if term != name]
        if isinstance(form, Dirichlet):
            is_beta = self.sites[name].facts.support != "simplex"
            if self._enters_as_probabilities(name, others, is_beta):
                is_urn = self._is_the_weights(name, others)
                return Step("beta" if is_beta else "dirichlet", (name,), terms, is_urn=is_urn)
        if isinstance(form, InverseWishart) and self._covariance_indices(name, others) is not None:
            return Step("inverse-wishart", (name,), terms)
        if isinstance(form, Gaussians):
            for block in dict.fromkeys(np.cumprod([1, *value.shape[::-1]]).tolist()):
                if block <= _LARGEST_BLOCK and self.is_normal(
                    lambda x: {name: x}, value, terms, block
                ):
                    return Step("normal", (name,), terms, block)
        return None

    def has_table_counts(self, name: str, terms: tuple[str, ...], urn: str) -> bool:
        """Whether a Dirichlet site enters only an urn's concentration, and keeps its total."""
        site = self.sites[name]
        is_dirichlet = isinstance(site.form, Dirichlet) and site.facts.support == "simplex"
        if not is_dirichlet or {*terms} != {name, urn}:
            return False
        on_simplex = (self.outline.random(name, seed) for seed in "ab")
        totals = [total(self._at({name: x}, [urn], "concentration")[urn], -1) for x in on_simplex]
        return identical(*totals) and self._is_proportional(name, [urn], "concentration", False)

    def is_normal(
        self, path: Callable[[Residues], Draw], point: Residues, terms: Sequence[str], block: int
    ) -> bool:
        """Whether a vector's conditional is normal, with independent blocks of size `block`.

        `path` maps the vector to the values of the sites that it determines.
        """
        return self._linear_indices(path, point, terms, "residual", "cov", block) is not None

    def joint_step(self, mean: Step, cov: Step) -> Step | None:
        """Combine the steps of a mean and a covariance into one normal-inverse-Wishart draw.

        This is valid if every term in μ_j has a residual sμ_j + b and a covariance cΛ_j, for
        scalars s and c. Otherwise the result is None.
        """
        (mean_name,), (cov_name,), terms = mean.sites, cov.sites, mean.terms
        means, covs = self.outline.base[mean_name], self.outline.base[cov_name]
        size = covs.shape[-1]
        if means.shape != covs.shape[:-1] or mean.block != size or not {*terms} <= {*cov.terms}:
            return None
        indices = self._linear_indices(
            lambda x: {mean_name: x}, means, terms, "residual", "cov", size
        )
        assert indices is not None
        residuals = [
            self._at({mean_name: x}, terms, "residual") for x in (0 * means, 0 * means + 1, means)
        ]
        at_identity, at_covs = (
            self._at({cov_name: x}, terms, "cov") for x in (0 * covs + np.eye(size), covs)
        )
        for term, index in indices.items():
            at_zero, at_one, at_means = (each[term] for each in residuals)
            residual = multiply((at_one - at_zero)[..., :1], means.reshape(-1, size)[index])
            covariance = multiply(
                at_identity[term][..., :1, :1], covs.reshape(-1, size, size)[index]
            )
            holds = ((at_means - at_zero) % PRIME == residual).all(-1)
            if not np.all((index < 0) | holds & (at_covs[term] == covariance).all((-2, -1))):
                return None
        return Step("normal-inverse-wishart", (mean_name, cov_name), cov.terms, size)

    def _at(self, changes: Draw, terms: Sequence[str], parameter: str) -> Draw:
        return self.expression(changes, {x: self.expression.outputs[x][parameter] for x in terms})

    def _have(self, terms: Sequence[str], parameter: str) -> bool:
        return all(parameter in self.expression.outputs.get(term, ()) for term in terms)

    def _enters_as_probabilities(self, name: str, terms: Sequence[str], is_beta: bool) -> bool:
        """Whether each probability is a constant times at most one entry of the site."""
        if WEIGHTS_TOTAL in terms or not self._have(terms, "probs"):
            return False
        counts = (self._at({name: x}, terms, "counts") for x in self._off_the_simplex(name))
        return identical(*counts) and self._is_proportional(name, terms, "probs", is_beta)

    def _off_the_simplex(self, name: str) -> list[Residues]:
        """Return two values of a site. The sampler finds counts at values that do not sum to 1."""
        return [random_residues(self.outline.base[name].shape, seed) for seed in "ab"]

    def _is_proportional(
        self, name: str, terms: Sequence[str], parameter: str, is_beta: bool
    ) -> bool:
        old, new = self._off_the_simplex(name)
        allowed = [1, *divide(new, old).ravel()]
        allowed += [*divide(1 - new, (1 - old) % PRIME).ravel()] if is_beta else []
        before, after = (self._at({name: x}, terms, parameter) for x in (old, new))
        return all(
            np.all(np.isin(divide(after[x], before[x]), allowed) | (after[x] == before[x]))
            for x in terms
        )

    def _is_the_weights(self, name: str, terms: Sequence[str]) -> bool:
        """Whether the site is in the plate "image", and serves as the parts' weights alone."""
        if list(terms) != [WEIGHTS] or self.sites[name].facts.plates != ("image",):
            return False
        value = self.outline.random(name, "other")
        weights = self._at({name: value}, terms, "probs")[WEIGHTS]
        return weights.shape == value.shape and identical(weights, value)

    def _covariance_indices(self, name: str, terms: Sequence[str]) -> Indices | None:
        """Find which matrix Λ of the site enters each term as A Λ Aᵀ, or return None if that fails.

        By Frobenius's theorem, a linear map has this form if it scales the determinant by a
        constant, so that is what is tested.
        """
        old, new = self.outline.base[name], self.outline.random(name, "other")
        size = old.shape[-1]
        indices = self._linear_indices(lambda x: {name: x}, old, terms, "cov", "residual", size**2)
        for term, index in (indices or {}).items():
            before, after = (self._at({name: x}, [term], "cov")[term] for x in (old, new))
            growth = divide(determinant(new), determinant(old)).ravel()[index]
            holds = multiply(determinant(before), growth) == determinant(after)
            if before.shape[-1] != size or not np.all(holds | (index < 0)):
                return None
        return indices

    def _linear_indices(
        self,
        path: Callable[[Residues], Draw],
        point: Residues,
        terms: Sequence[str],
        varying: str,
        constant: str,
        block: int,
    ) -> Indices | None:
        """Find the block of the vector that each batch entry of the terms depends on.

        In every entry, the parameter named by `varying` must be affine in at most one block, and
        the one named by `constant` must not change. Otherwise the result is None.
        """
        if not self._have(terms, varying):
            return None
        count = point.size // block
        factors = _FIRST_FACTOR + np.arange(count).repeat(block).reshape(point.shape)
        other = multiply(point, point)
        if not identical(*(self._at(path(x), terms, constant) for x in (point, other))):
            return None
        points = 0 * point, point, other, (point + other) % PRIME, multiply(point, factors)
        found, indices = [self._at(path(x), terms, varying) for x in points], {}
        for term in terms:
            first, second, of_sum, scaled = ((x[term] - found[0][term]) % PRIME for x in found[1:])
            index = np.where(first == 0, -1, (divide(scaled, first) - _FIRST_FACTOR) % PRIME)
            cell = index.max(axis=(-2, -1) if varying == "cov" else -1, keepdims=True)
            is_linear = (first + second) % PRIME == of_sum
            if not np.all(is_linear & (index < count) & ((index == cell) | (index < 0))):
                return None
            indices[term] = cell.reshape(cell.shape[: -2 if varying == "cov" else -1]).astype(int)
        return indices
