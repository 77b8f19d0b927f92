"""The unconstrained coordinates in which NUTS and SVI move.

The likelihood is flat along a ridge: add c to every μ and take it from every r and ζ. Here c is
a coordinate of its own, so a diagonal mass matrix or a mean-field guide can fit the posterior.
The change is linear with a unit Jacobian, which makes it valid for edited models too.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy

from sharedparts.inference.conjugate.families import sum_by
from sharedparts.inference.gradient.preliminary_run import warm_start
from sharedparts.model.call import Draw, ModelCall, latent_sites, latent_values


def potential(call: ModelCall, coordinates: Draw) -> Array:
    values = _moved(call, coordinates, to_sites=True)
    return potential_energy(call.model, call.args, call.kwargs, values)


def sites_at(call: ModelCall, coordinates: Draw) -> Draw:
    values = _moved(call, coordinates, to_sites=True)
    return constrain_fn(call.model, call.args, call.kwargs, values, return_deterministic=True)


def start(call: ModelCall, key: PRNGKeyArray) -> tuple[Draw, Draw]:
    """The warm start's Θ̂ in these coordinates, and a rough posterior variance for each."""
    return _as_coordinates(call, *warm_start(call, key))


@jax.jit
def _as_coordinates(call: ModelCall, point: Draw, draws: Draw) -> tuple[Draw, Draw]:
    centre = latent_values(call)

    def coordinates_of(values: Draw) -> Draw:
        sites = latent_sites(call.trace(centre | values))
        free = {
            name: biject_to(site["fn"].support).inv(site["value"]) for name, site in sites.items()
        }
        return _moved(call, free, to_sites=False)

    position = jax.tree.map(
        lambda value: jnp.where(jnp.isfinite(value), value, 0), coordinates_of(point)
    )
    spread = jax.vmap(coordinates_of)(draws) if draws else jax.tree.map(lambda x: x[None], position)
    variances = jax.tree.map(lambda values: values.var(axis=0), spread)
    # A draw can underflow to the edge of the simplex, and a new site has no draws at all.
    return position, jax.tree.map(lambda v: jnp.where((v > 1e-20) & (v < jnp.inf), v, 1), variances)


def _moved(call: ModelCall, values: Draw, *, to_sites: bool) -> Draw:
    """Reflect r so that one image's slot holds the mean of all, and measure μ and ζ from that."""
    corpus = jax.tree.map(jnp.asarray, call.corpus)
    shapes = [jnp.shape(values.get(name, ())) for name in ("reference", "reference_mean")]
    if "part_mean" not in values or shapes != [(len(corpus), 2), (corpus.num_categories, 2)]:
        return values
    unshared = values["part_mean"].ndim == 3
    num_banks, banks = (corpus.num_categories if unshared else 1), corpus.category_index * unshared

    sizes = jnp.maximum(sum_by(jnp.ones((len(corpus), 1)), banks, num_banks), 1)
    first = jax.ops.segment_min(jnp.arange(len(corpus)), banks, num_banks)
    mirror = (jnp.arange(len(corpus)) == first[banks])[:, None] + sizes[banks] ** -0.5
    along = sum_by(mirror * values["reference"], banks, num_banks) / (1 + sizes**-0.5)
    reflected = values["reference"] - mirror * along[banks]

    shift = sum_by(reflected if to_sites else values["reference"], banks, num_banks) / sizes
    shift = -shift if to_sites else shift
    return values | {
        "reference": reflected,
        "part_mean": values["part_mean"] + (shift[:, None] if unshared else shift),
        "reference_mean": values["reference_mean"] - shift,
    }
