"""The unconstrained coordinates in which NUTS and SVI work.

The likelihood is flat along a ridge. It does not change if a vector c is added to every part's mean
μ, and subtracted from every reference position r and from their category means ζ. A diagonal mass
matrix or a mean-field guide cannot follow such a ridge, so these coordinates make c a coordinate of
its own. The change of variables is linear and has a unit Jacobian, so it is also valid for edited
models.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, PRNGKeyArray

from sharedparts.inference.adapter import ProgramKernel
from sharedparts.inference.gradient.preliminary_run import preliminary_run
from sharedparts.inference.problem import Problem
from sharedparts.inference.reading import UnsupportedModelError
from sharedparts.model.call import Draw
from sharedparts.model.distributions import StickBreaking
from sharedparts.model.factors import Dirichlet
from sharedparts.model.numerics.compilation import run_rarely
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.structure import Structure


class GradientKernel(ProgramKernel):
    """The base class of NUTS and SVI, whose states hold these coordinates in the field `z`.

    The name `z` is NumPyro's. It does not refer to the assignments, which are summed out.
    """

    sample_field = "z"
    needs_float64 = True

    def check(self, structure: Structure) -> None:
        if discrete := [name for name, site in structure.sites.items() if site.kind == "discrete"]:
            raise UnsupportedModelError(
                f"NUTS and SVI cannot sample this model: site {discrete[0]!r} is discrete. "
                'Use BlockedGibbs, or inference="blocked".'
            )

    def sites(self, problem: Problem, sample: Draw) -> Draw:
        weights, free, _ = _unpacked(problem, sample)
        return problem.program.values(weights, free, "continuous", "deterministic")


def potential(problem: Problem, coordinates: Draw) -> Array:
    """Return the negative log density at the coordinates, with the assignments summed out."""
    program, (weights, free, logs) = problem.program, _unpacked(problem, coordinates)
    values_of = program.at(weights, free)
    others = [x for name, x in program.sites.items() if x.log_prob and name not in logs]
    pairs = values_of([(x.log_prob, x.scale) for x in others])
    terms = [log_prob if scale is None else log_prob * scale for log_prob, scale in pairs]
    terms += program.log_jacobians(values_of, free).values()
    for name, own in logs.items():  # The log Jacobian is the sum of these logarithms.
        alpha = jnp.broadcast_to(values_of(program.sites[name].form).concentration, own.shape)
        terms += [alpha * own - gammaln(alpha), gammaln(alpha.sum(axis=-1))]
    return -sum((term.sum() for term in terms), jnp.zeros(()))


def _unpacked(problem: Problem, coordinates: Draw) -> tuple[Draw, Draw, Draw]:
    """Return the Dirichlet sites' values, the other sites' coordinates, and the values' logarithms.

    Sparse weights underflow, and without their logarithms the density would be flat from there on.
    """
    free = dict(_moved(problem, coordinates, to_sites=True))
    logs = {name: StickBreaking.logarithms(free.pop(name)) for name in _dirichlet_sites(problem)}
    weights = {name: StickBreaking.floored(jnp.exp(x)) for name, x in logs.items()}
    return weights, free, logs


def _dirichlet_sites(problem: Problem) -> list[str]:
    sites = problem.program.of_kind("continuous").items()
    return [n for n, x in sites if isinstance(x.form, Dirichlet) and x.facts.support == "simplex"]


def is_from_search(problem: Problem, given: Draw) -> bool:
    """Whether `given` holds only what a search finds: assignments, and any reference positions."""
    others = given.keys() - {"assignments", problem.structure.roles.get("reference")}
    return "assignments" in given and not others


def start(problem: Problem, key: PRNGKeyArray, given: Draw) -> tuple[Draw, Draw]:
    """Return a starting point in these coordinates, and a rough posterior variance for each.

    If `given` covers every site, the variances are 1. Otherwise the point estimate and the
    variances come from a short preliminary Gibbs run, which begins at any given assignments.
    """
    missing = [name for name in problem.program.latent if name not in given]
    if given and missing and not is_from_search(problem, given):
        raise ValueError(
            f"init_params needs a value for every latent site, but has none for {missing[0]!r}. "
            "Add one, or leave out init_params to let the sampler choose its own starting point."
        )
    point, draws = preliminary_run(problem, key, given) if missing else (given, {})
    return _as_coordinates(problem, point, draws)


@run_rarely
def _as_coordinates(problem: Problem, point: Draw, draws: Draw) -> tuple[Draw, Draw]:
    """Convert a point to these coordinates, and estimate their variances from the draws."""

    weights, float_type = point.keys() & _dirichlet_sites(problem), jnp.result_type(float)

    def converted(values: Draw) -> Draw:
        # A weight that has underflowed would put the start far out in a tail.
        raised = {name: values[name] + 64 * jnp.finfo(float_type).eps for name in weights}
        values = values | {name: x / x.sum(axis=-1, keepdims=True) for name, x in raised.items()}
        return _moved(problem, problem.program.coordinates(values), to_sites=False)

    position = jax.tree.map(
        lambda value: jnp.where(jnp.isfinite(value), value, 0), converted(point)
    )
    spread = jax.vmap(converted)(draws) if draws else jax.tree.map(lambda x: x[None], position)
    variances = jax.tree.map(lambda values: values.var(axis=0), spread)
    # Fall back on a variance of 1. A draw can underflow to the edge of the simplex, and a site that
    # the preliminary run lacked has no draws at all.
    return position, jax.tree.map(lambda v: jnp.where((v > 1e-20) & (v < jnp.inf), v, 1), variances)


def _moved(problem: Problem, values: Draw, *, to_sites: bool) -> Draw:
    """Convert the sites' own unconstrained values to these coordinates, or back if `to_sites`.

    A Householder reflection of the reference positions puts a multiple of their mean in the first
    image's entry, and contrasts between images in the other entries. μ and ζ are then expressed
    relative to that mean, so moving along the ridge changes only the first entry. This is done
    separately for each *bank*, or set of parts: the unshared model has one per category.
    """
    corpus, structure = jax.tree.map(jnp.asarray, problem.corpus), problem.structure
    origin, unshared = structure.origin, structure.unshared
    if origin is None or origin.categories is None or origin.images is None:
        return values
    num_banks, banks = (corpus.num_categories if unshared else 1), corpus.category_index * unshared

    sizes = jnp.maximum(sum_by(jnp.ones((len(corpus), 1)), banks, num_banks), 1)
    first = jax.ops.segment_min(jnp.arange(len(corpus)), banks, num_banks)
    mirror = (jnp.arange(len(corpus)) == first[banks])[:, None] + sizes[banks] ** -0.5
    along = sum_by(mirror * values[origin.images], banks, num_banks) / (1 + sizes**-0.5)
    reflected = values[origin.images] - mirror * along[banks]

    shift = sum_by(reflected if to_sites else values[origin.images], banks, num_banks) / sizes
    shift = -shift if to_sites else shift
    return values | {
        origin.images: reflected,
        origin.parts: values[origin.parts] + (shift[:, None] if unshared else shift),
        origin.categories: values[origin.categories] - shift,
    }
