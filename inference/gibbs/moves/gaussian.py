"""Conjugate updates of the means and covariances of Gaussian terms.

These moves are used only if reading the model has established three things. Every term that
involves the site is Gaussian. A normal site enters only the residuals, and does so linearly. An
inverse-Wishart site Λ enters only covariances of the form A Λ Aᵀ.

The full conditional is then in the prior's family, and its parameters are sums over the terms.
Automatic differentiation collects those sums, so this code need not know how the model indexes the
site. For the paper's model the sums are known in closed form, which saves several passes over the
statistics.

Below, μ is a part's mean, r is an image's reference position, ζ is the mean of r in a category, and
z is the assignment of features to parts.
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
from sharedparts.model.numerics import overrelaxation, streams
from sharedparts.model.numerics.matrices import cholesky, product, solve_lower
from sharedparts.model.numerics.variates import log_gammas
from sharedparts.model.structure import Step

# Per image and part, `category_shift` costs about as much as assigning this many features.
_SHIFT_COST = 4
_LEAST_OVERRELAXED_DOF = 8


class NormalConditional(NamedTuple):
    """A normal full conditional that factorises into independent blocks of equal size.

    Attributes:
        mean: The mean of each block.
        root: A square root of each block's covariance, which is `root` times its transpose.
    """

    mean: Float[Array, "block entry"]
    root: Float[Array, "block entry entry"]

    @classmethod
    def along(
        cls, path: Callable[[Array], Draw], point: Array, step: Step, problem: Problem, state: State
    ) -> NormalConditional:
        """Find the conditional of a vector on which some sites depend linearly.

        `path` maps the vector to the values of those sites. The log density is quadratic in the
        vector, so one Newton step from any `point` gives the mean, and the Hessian gives the
        precision.
        """

        def energy(blocks: Array) -> Array:
            forms = problem.forms(state.draw | path(blocks), state.statistics, step.terms)
            squares = (x.terms()[0].sum() for x in forms.values() if isinstance(x, Gaussians))
            return sum(squares, jnp.zeros(())) / 2

        point, identity = point.reshape(-1, step.block), jnp.eye(step.block)
        gradient, times_hessian = jax.linearize(jax.grad(energy), point)
        # The blocks are independent, so one Hessian-vector product gives the same column of every
        # block's precision.
        precision = jax.vmap(
            lambda x: times_hessian(jnp.broadcast_to(x, point.shape)), out_axes=-1
        )(identity)
        root = solve_lower(_stable_cholesky(precision), identity).mT
        return cls(point - product(root, product(root.mT, gradient[..., None]))[..., 0], root)

    @classmethod
    def of_site(cls, step: Step, problem: Problem, state: State) -> NormalConditional:
        """Find the full conditional of the step's first site."""
        value = state.draw[name := step.sites[0]]
        # In the paper's model, the conditional of r is the Gaussian of the E-step, eq. (9).
        if problem.conjugate_priors and name == problem.structure.roles.get("reference"):
            gaussians = gaussians_of(problem.parameters(state.draw))
            mean, cov = e_step(problem, state.statistics.image_parts, gaussians)
            return cls(mean.array(), _stable_cholesky(cov.array()))
        return cls.along(lambda x: {name: x.reshape(value.shape)}, value, step, problem, state)

    def offset(self, key: PRNGKeyArray) -> Float[Array, "block entry"]:
        """Draw from the conditional, and return the draw minus the mean."""
        return product(self.root, streams.normal(key, (*self.mean.shape, 1)))[..., 0]


class InverseWishartConditional(NamedTuple):
    """An inverse-Wishart full conditional, with its degrees of freedom and scale matrix."""

    dof: Float[Array, "*batch"]
    scale: Float[Array, "*batch size size"]

    @classmethod
    def of_site(
        cls, name: str, step: Step, problem: Problem, state: State
    ) -> InverseWishartConditional:
        """Find the full conditional of the covariance site Λ that is called `name`.

        Apart from the prior, its terms are −(tr(S Λ⁻¹) + n log det Λ) / 2. Their derivatives at Λ =
        I give the scatter S and the count n, which are added to the prior's scale and degrees of
        freedom.
        """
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

    def shapes(self) -> Float[Array, "*batch size"]:
        """Return the shapes of the gamma variates in Bartlett's decomposition of the precision."""
        return (self.dof[..., None] - jnp.arange(self.scale.shape[-1])) / 2

    def root(self, logs: Float[Array, "*batch size"], normals: Array) -> Array:
        """Return an R such that R Rᵀ is a draw, given the logs of those variates, and normals."""
        diagonal = jnp.exp((logs + jnp.log(2)) / 2)[..., None] * jnp.eye(logs.shape[-1])
        return solve_lower(jnp.tril(normals, -1) + diagonal, _stable_cholesky(self.scale).mT).mT

    def variates_of(self, cov: Array, offset: Float[Array, "*batch size"]) -> tuple[Array, Array]:
        """Invert `root`. The normals on the diagonal are those that R turns into `offset`."""
        scale_root, identity = _stable_cholesky(self.scale), _identities(cov)
        half = solve_lower(_stable_cholesky(cov), scale_root)
        bartlett = _stable_cholesky(product(half.mT, half))
        of_offset = product(bartlett.mT, solve_lower(scale_root, offset[..., None]))
        logs = jnp.log(jnp.sum(bartlett * identity, axis=-1) ** 2 / 2)
        return logs, jnp.tril(bartlett, -1) + of_offset * identity

    def mode(self) -> Array:
        """Return the point estimate of the covariance, scale / (dof + dimension).

        In two dimensions, with the prior of the mean counted as one observation, this is the
        paper's Ψ / (n + ν + 3). Ψ is the posterior scale, n the count and ν the prior's degrees of
        freedom.
        """
        return self.scale / (self.dof[..., None, None] + self.scale.shape[-1])


def normal_draw(step: Step) -> Move:
    """Make the move that draws a normal site from its full conditional."""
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
    """Make the move that draws an inverse-Wishart site Λ, jointly with its mean μ if any.

    The step includes μ if every Gaussian term that involves μ has a covariance proportional to Λ.
    The conditional of μ is then Normal(m, cΛ), where m and c do not depend on Λ. Integrating μ out
    therefore amounts to setting it to m and subtracting one degree of freedom. The move draws Λ in
    that way, and then draws μ given Λ.
    """
    *means, name = step.sites

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        centres, roots, found = covariance_conditional(step, problem, state)
        normals = streams.normal(key, found.scale.shape)
        found = found._replace(dof=found.dof - len(means))
        logs = log_gammas(key, shapes := found.shapes())
        if step.overrelaxed:
            gaps = ((state.draw[mean] - centres[mean]) / roots[mean] for mean in means)
            old_logs, old_normals = found.variates_of(state.draw[name], sum(gaps, 0 * shapes))
            # The covariance of a part with few features may be too nearly singular to invert.
            is_known = (found.dof > _LEAST_OVERRELAXED_DOF)[..., None]
            logs = jnp.where(is_known, overrelaxation.gammas(key, shapes, old_logs, logs), logs)
            normals = jnp.where(
                is_known[..., None], overrelaxation.normals(old_normals, normals), normals
            )
        root = found.root(logs, normals)
        # Bartlett's factor does not use the normals on the diagonal, so they can serve for μ.
        offset = product(root, jnp.sum(normals * _identities(normals), -1, keepdims=True))[..., 0]
        values = {mean: centres[mean] + roots[mean] * offset for mean in means}
        return state.with_values(values | {name: product(root, root.mT)}), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        centres, _, found = covariance_conditional(step, problem, state)
        return centres | {name: found.mode()}

    kind = "overrelaxed " * step.overrelaxed + "normal-" * len(means) + "inverse-Wishart draw"
    return Move(kind, step.sites, update, mode=mode)


def covariance_conditional(
    step: Step, problem: Problem, state: State
) -> tuple[Draw, Draw, InverseWishartConditional]:
    """Compute the conditionals that `covariance_draw` needs.

    Returns:
        The conditional mean m of μ, the square root of its factor c, and the conditional of Λ given
        μ = m. The first two are keyed by site name, and are empty if the step has no μ.
    """
    (*means, name), centres, roots = step.sites, {}, {}
    # The paper's model has a closed form, so no differentiation is needed.
    if means and problem.conjugate_priors:
        owner = "part" if name == problem.structure.roles["part_cov"] else "reference"
        references, shape = sampled_references(problem, state.draw), state.draw[means[0]].shape
        prior, moments = gaussian_data(problem, state.statistics.image_parts, references)[owner]
        centre, strength, dof, scale, *_ = jax.tree.map(
            lambda x: x.reshape(shape[:-1]), prior.given(moments)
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
    """Make the move that adds a vector c to every μ, and subtracts it from every r and ζ.

    The likelihood does not depend on c, so updates of one site at a time hardly move it. This move
    draws c from its conditional, which is normal.
    """

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        path, zero = origin_path(problem, state.draw), jnp.zeros((problem.num_banks, step.block))
        found = NormalConditional.along(path, zero, step, problem, state)
        return state.with_values(path(found.mean + found.offset(key))), 1.0

    return Move("shift of the origin", step.sites, update)


def category_shift(step: Step) -> Move:
    """Make the move that shifts one random category's reference positions against its parts.

    A category may have some parts almost to itself, as goalkeepers do in football. Little but the
    prior then determines that category's origin, and other moves change it slowly. Given z, the
    direction of this move is fixed and the density along it is normal, so it is a Gibbs step. It is
    skipped at random, to bound its average cost.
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
    """Return a function from a shift of one category to the new values of the sites.

    Each part's mean moves by the shift times the fraction of its features that are in the category.
    """
    structure, categories = problem.structure, problem.corpus.category_index
    counts, origin = state.statistics.counts[:, structure.part_span], structure.origin
    assert origin is not None
    chosen = 1.0 * (jnp.arange(problem.corpus.num_categories) == category)
    shares = chosen[categories] @ counts / jnp.maximum(counts.sum(axis=0), 1)
    return lambda shift: category_shifted(state.draw, origin, shift, shares, chosen, categories)


def _identities(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(like.shape[-1]), like.shape)


def _stable_cholesky(matrix: Array) -> Array:
    """Return the Cholesky factor of a matrix, after inflating its diagonal very slightly.

    Rounding could otherwise make a nearly singular matrix indefinite.
    """
    return cholesky(matrix * (1 + 4 * jnp.finfo(matrix.dtype).eps * jnp.eye(matrix.shape[-1])))
