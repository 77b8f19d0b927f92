"""Draw the mean or the covariance of Gaussian terms from its conditional.

The plan has shown that every term that involves the site is Gaussian, that a normal site enters
only the residuals and does so linearly, and that an inverse-Wishart site Λ enters only covariances
of the form A Λ Aᵀ. The conditional is then in the prior's family. Its parameters are sums over the
terms, and transposing the model's linear maps gathers those sums without knowing the indexing.
For the paper's model they are known in advance, which saves several passes over the statistics.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sharedparts.inference.conditionals import (
    e_step,
    gaussian_data,
    gaussians_of,
    sampled_references,
)
from sharedparts.inference.problem import Problem
from sharedparts.inference.sweep import Move, State
from sharedparts.inference.symmetries import category_shifted, origin_path
from sharedparts.model.call import Draw
from sharedparts.model.factors import Gaussians
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.matrices import cholesky, product, solve_lower
from sharedparts.model.numerics.variates import log_gammas
from sharedparts.model.structure import Step

# A shift of one category costs about as much per image and part as this many assignments.
_SHIFT_COST = 4


class NormalConditional(NamedTuple):
    """Independent normal blocks. The covariance of each is `root` times its transpose."""

    mean: Float[Array, "block entry"]
    root: Float[Array, "block entry entry"]

    @classmethod
    def along(
        cls, path: Callable[[Array], Draw], point: Array, step: Step, problem: Problem, state: State
    ) -> NormalConditional:
        """The conditional of a vector on which some sites depend linearly, as `path` says.

        The log density is quadratic, so one step of Newton's method from any `point` finds it.
        """

        def energy(blocks: Array) -> Array:
            forms = problem.forms(state.draw | path(blocks), state.statistics, step.terms)
            squares = (x.terms()[0].sum() for x in forms.values() if isinstance(x, Gaussians))
            return sum(squares, jnp.zeros(())) / 2

        point, identity = point.reshape(-1, step.block), jnp.eye(step.block)
        gradient, times_hessian = jax.linearize(jax.grad(energy), point)
        # The blocks are independent, so one product finds the same column of them all.
        precision = jax.vmap(
            lambda x: times_hessian(jnp.broadcast_to(x, point.shape)), out_axes=-1
        )(identity)
        root = solve_lower(_stable_cholesky(precision), identity).mT
        return cls(point - product(root, product(root.mT, gradient[..., None]))[..., 0], root)

    @classmethod
    def of_site(cls, step: Step, problem: Problem, state: State) -> NormalConditional:
        value = state.draw[name := step.sites[0]]
        if problem.conjugate_priors and name == problem.structure.roles.get(
            "reference"
        ):  # Eq. (9).
            gaussians = gaussians_of(problem.parameters(state.draw))
            mean, cov = e_step(problem, state.statistics.image_parts, gaussians)
            return cls(mean.array(), _stable_cholesky(cov.array()))
        return cls.along(lambda x: {name: x.reshape(value.shape)}, value, step, problem, state)

    def offset(self, key: PRNGKeyArray) -> Float[Array, "block entry"]:
        """A draw, less the mean."""
        return product(self.root, streams.normal(key, (*self.mean.shape, 1)))[..., 0]


class InverseWishartConditional(NamedTuple):
    dof: Float[Array, "*batch"]
    scale: Float[Array, "*batch size size"]

    @classmethod
    def of_site(
        cls, name: str, step: Step, problem: Problem, state: State
    ) -> InverseWishartConditional:
        """The other terms are −(tr(S Λ⁻¹) + n log |Λ|) / 2, whose derivatives at I give S and n."""
        others = [term for term in step.terms if term != name]
        identity = _identities(state.draw[name])

        def sums(cov: Array) -> tuple[Array, Array]:
            forms = problem.forms(state.draw | {name: cov}, state.statistics, others)
            pairs = [form.terms() for form in forms.values()]
            squares, volume = (sum((x[k].sum() for x in pairs), jnp.zeros(())) for k in (0, 1))
            return squares, volume

        of_squares, of_volume = jax.jacrev(sums)(identity)
        prior = problem.at(state.draw)(problem.program.sites[name].form)
        count = jnp.sum(of_volume * identity, axis=(-2, -1)) / identity.shape[-1]
        return cls(prior.dof + count, prior.scale - (of_squares + of_squares.mT) / 2)

    def draw_root(self, key: PRNGKeyArray, normals: Float[Array, "*batch size size"]) -> Array:
        """An R for which R Rᵀ is a draw, by Bartlett's decomposition of the Wishart precision."""
        size = self.scale.shape[-1]
        log_squares = log_gammas(key, (self.dof[..., None] - jnp.arange(size)) / 2) + jnp.log(2)
        bartlett = jnp.tril(normals, -1) + jnp.exp(log_squares / 2)[..., None] * jnp.eye(size)
        return solve_lower(bartlett, _stable_cholesky(self.scale).mT).mT

    def mode(self) -> Array:
        """In the plane, and with the mean's prior counted, this is the paper's Ψ / (n + ν + 3)."""
        return self.scale / (self.dof[..., None, None] + self.scale.shape[-1])


def normal_draw(step: Step) -> Move:
    (name,) = step.sites

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        found = NormalConditional.of_site(step, problem, state)
        value = (found.mean + found.offset(key)).reshape(state.draw[name].shape)
        return state.with_values({name: value}), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        mean = NormalConditional.of_site(step, problem, state).mean
        return {name: mean.reshape(state.draw[name].shape)}

    return Move("normal draw", step.sites, update, mode=mode)


def covariance_draw(step: Step) -> Move:
    """Draw an inverse-Wishart site Λ, and jointly with it any mean μ whose covariances are all cΛ.

    The conditional mean of such a μ does not depend on Λ. Integrating μ out therefore amounts to
    setting it to that mean and giving up one degree of freedom.
    """
    *means, name = step.sites

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        centres, roots, found = covariance_conditional(step, problem, state)
        normals = streams.normal(key, found.scale.shape)
        root = found._replace(dof=found.dof - len(means)).draw_root(key, normals)
        # Bartlett's factor has no use for the normals on the diagonal.
        offset = product(root, jnp.sum(normals * _identities(normals), -1, keepdims=True))[..., 0]
        values = {mean: centres[mean] + roots[mean] * offset for mean in means}
        return state.with_values(values | {name: product(root, root.mT)}), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        centres, _, found = covariance_conditional(step, problem, state)
        return centres | {name: found.mode()}

    return Move("normal-" * len(means) + "inverse-Wishart draw", step.sites, update, mode=mode)


def covariance_conditional(
    step: Step, problem: Problem, state: State
) -> tuple[Draw, Draw, InverseWishartConditional]:
    """The conditional mean of any μ, the root of its c, and the conditional of Λ at that mean."""
    (*means, name), centres, roots = step.sites, {}, {}
    if means and problem.conjugate_priors:  # The paper's model has these sums already.
        owner = "part" if name == problem.structure.roles["part_cov"] else "reference"
        references, shape = sampled_references(problem, state.draw), state.draw[means[0]].shape
        prior, seen = gaussian_data(problem, state.statistics.image_parts, references)[owner]
        centre, strength, dof, scale, *_ = jax.tree.map(
            lambda x: x.reshape(shape[:-1]), prior.given(seen)
        )
        root, of_cov = (
            jax.lax.rsqrt(strength)[..., None],
            InverseWishartConditional(dof + 1, scale.array()),
        )
        return {means[0]: centre.array()}, {means[0]: root}, of_cov
    state = state.with_values({name: _identities(state.draw[name])})
    for mean in means:
        normal = NormalConditional.of_site(step, problem, state)
        centres[mean] = normal.mean.reshape(state.draw[mean].shape)
        roots[mean] = normal.root[:, 0, :1].reshape(*state.draw[mean].shape[:-1], 1)
    given = state.with_values(centres)
    return centres, roots, InverseWishartConditional.of_site(name, step, problem, given)


def origin_draw(step: Step) -> Move:
    """Add c to every μ and take it from every r and ζ, with c drawn from its normal conditional.

    The likelihood does not depend on c, so updates of one site at a time hardly move it.
    """

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        path, zero = origin_path(problem, state.draw), jnp.zeros((problem.num_banks, step.block))
        found = NormalConditional.along(path, zero, step, problem, state)
        return state.with_values(path(found.mean + found.offset(key))), 1.0

    return Move("shift of the origin", step.sites, update)


def category_shift(step: Step) -> Move:
    """Shift the reference positions of one random category against the parts that it uses.

    If a category has parts nearly to itself, as goalkeepers do in football, then little but the
    prior says where its own origin is. Given z, the direction of the move is fixed and the density
    along it is normal, so this is a Gibbs step. It is skipped at random to bound its cost.
    """

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        corpus, (choice, level) = problem.corpus, streams.uniform(key, (2,), stream=1)

        def shifted() -> Draw:
            path = category_path(problem, state, (choice * corpus.num_categories).astype(int))
            found = NormalConditional.along(path, jnp.zeros(step.block), step, problem, state)
            return path(found.mean + found.offset(key))

        is_due = level < problem.shards.num_features / (_SHIFT_COST * state.statistics.counts.size)
        unchanged = {name: state.draw[name] for name in step.sites}
        return state.with_values(jax.lax.cond(is_due, shifted, lambda: unchanged)), 1.0

    return Move("shift of one category", step.sites, update)


def category_path(problem: Problem, state: State, category: Array) -> Callable[[Array], Draw]:
    """Each part follows the shift by the share of its features that belong to the category."""
    structure, categories = problem.structure, problem.corpus.category_index
    counts, origin = state.statistics.counts[:, structure.part_span], structure.origin
    assert origin is not None
    chosen = 1.0 * (jnp.arange(problem.corpus.num_categories) == category)
    shares = chosen[categories] @ counts / jnp.maximum(counts.sum(axis=0), 1)
    return lambda shift: category_shifted(state.draw, origin, shift, shares, chosen, categories)


def _identities(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(like.shape[-1]), like.shape)


def _stable_cholesky(matrix: Array) -> Array:
    """Rounding can make a nearly singular matrix indefinite, so its diagonal is rounded upwards."""
    return cholesky(matrix * (1 + 4 * jnp.finfo(matrix.dtype).eps * jnp.eye(matrix.shape[-1])))
