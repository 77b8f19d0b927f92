"""The unconstrained coordinates in which NUTS and SVI move.

The likelihood is flat along a ridge: add c to every μ and take it from every r and ζ. Here c is
a coordinate of its own, so a diagonal mass matrix or a mean-field guide can fit the posterior.
The change is linear with a unit Jacobian, which makes it valid for edited models too.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer.util import constrain_fn, potential_energy

from sharedparts.inference.gradient.preliminary_run import preliminary_run
from sharedparts.model.call import Draw, ModelCall, coordinates_of, latent_values
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.structure import Structure


def potential(call: ModelCall, structure: Structure, coordinates: Draw) -> Array:
    values = _moved(call, structure, coordinates, to_sites=True)
    return potential_energy(call.model, call.args, call.kwargs, values)


def sites_at(call: ModelCall, structure: Structure, coordinates: Draw) -> Draw:
    values = _moved(call, structure, coordinates, to_sites=True)
    return constrain_fn(call.model, call.args, call.kwargs, values, return_deterministic=True)


def start(call: ModelCall, structure: Structure, key: PRNGKeyArray) -> tuple[Draw, Draw]:
    """A preliminary run's Θ̂ in these coordinates, and a rough posterior variance for each."""
    return _as_coordinates(call, structure, *preliminary_run(call, structure, key))


@jax.jit
def _as_coordinates(
    call: ModelCall, structure: Structure, point: Draw, draws: Draw
) -> tuple[Draw, Draw]:
    centre = latent_values(call)

    def converted(values: Draw) -> Draw:
        return _moved(call, structure, coordinates_of(call.trace(centre | values)), to_sites=False)

    position = jax.tree.map(
        lambda value: jnp.where(jnp.isfinite(value), value, 0), converted(point)
    )
    spread = jax.vmap(converted)(draws) if draws else jax.tree.map(lambda x: x[None], position)
    variances = jax.tree.map(lambda values: values.var(axis=0), spread)
    # A draw can underflow to the edge of the simplex, and a new site has no draws at all.
    return position, jax.tree.map(lambda v: jnp.where((v > 1e-20) & (v < jnp.inf), v, 1), variances)


def _moved(call: ModelCall, structure: Structure, values: Draw, *, to_sites: bool) -> Draw:
    """Reflect r so that one image's slot holds the mean of all, and measure μ and ζ from that."""
    corpus = jax.tree.map(jnp.asarray, call.corpus)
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
