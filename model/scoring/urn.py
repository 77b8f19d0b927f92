"""Integrating out an image's Dirichlet weights, by a particle filter over its features.

Sparse weights have their mode on the boundary of the simplex, where Laplace's approximation is of
no use. But with the weights integrated out, the features choose their parts as from a Pólya urn:

    p(feature i | earlier ones) = Σ_k (a_k + n_k) ℓ_ik / (Σ a + i − 1)

Here a is the concentration, n counts the earlier choices, and ℓ_ik is the feature's likelihood if
entry k had all the weight. Each particle keeps its own counts, and the product of the particles'
mean predictions is an unbiased estimate of the likelihood (Wallach et al., 2009).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.factors import Dirichlet
from sharedparts.model.numerics import identities, streams
from sharedparts.model.numerics.loops import read
from sharedparts.model.program import Program
from sharedparts.model.rows import Rows
from sharedparts.model.scoring.new_images import one_image_program
from sharedparts.model.scoring.placement import Tiles

_STRIDE = 4  # Resampling costs more than a step, so it is done once per this many features.
_LARGEST_PSEUDOCOUNT = 0.4  # The most that looking ahead adds to an unused entry's concentration.


def urn_site(call: ModelCall) -> str | None:
    """The largest of an image's Dirichlet sites that affects only the parts' shares, linearly."""
    if "urn" not in call.cache:
        with call.reading():
            single = one_image_program(call)
            found = [name for name in single.image_sites if _acts_as_urn(single, name)]
        call.cache["urn"] = max(found, key=lambda x: single.sites[x].value.size, default=None)
    return call.cache["urn"]


def _acts_as_urn(single: Program, name: str) -> bool:
    site, mixture = single.sites[name], single.mixture
    is_dirichlet = isinstance(site.form, Dirichlet) and site.facts.support == "simplex"
    if not (is_dirichlet and name in single.latent and site.value.size == site.value.shape[-1]):
        return False
    others = [x.log_prob for other, x in single.priors.items() if other != name]
    if name in single.sources([mixture.appearance, mixture.places, others]):
        return False

    def mixed_before_and_after(values: Draw) -> tuple[Array, Array]:
        def shares(point: Array) -> Array:
            weights = single.at(values | {name: point})(mixture.weights.values)
            return weights / weights.sum()

        first, second = (values[x] / values[x].sum() for x in (name, "<other>"))
        return shares(first / 4 + 0.75 * second), shares(first) / 4 + 0.75 * shares(second)

    like = {other: x.value for other, x in single.latent.items()} | {"<other>": site.value}
    return identities.identical(*identities.Expression(mixed_before_and_after, like)())


def likelihood_ratios(
    program: Program, name: str, values: Draw, seen: Array, positions: Array
) -> Float[Array, "feature entry"]:
    """Each ℓ_ik, over the feature's likelihood at the `values`, which include the site `name`."""
    size, mixture = values[name].size, program.at(values)(program.mixture)

    def shares(corner: Array) -> Array:
        at_corner = program.at(values | {name: corner.reshape(values[name].shape)})
        weights = Rows(at_corner(program.mixture.weights.values), mixture.weights.owner)
        return (row := weights.at(0, mixture.categories[0])) / row.sum()

    at_corners = jax.vmap(shares)(jnp.eye(size))
    overall = at_corners.mean(axis=0)
    log_joints = dataclasses.replace(mixture, weights=Rows(overall[None], "all")).log_joints()
    chances = jax.nn.softmax(jax.vmap(log_joints, (0, 0, None))(seen, positions, jnp.int32(0)))
    found = jnp.matmul(chances, jnp.nan_to_num(at_corners / overall).T, precision="highest")
    return found / jnp.sum(found * values[name].ravel(), axis=-1, keepdims=True)


def particle_filter(
    concentrations: Float[Array, "replicate point entry"],
    log_weights: Float[Array, "replicate point"],
    ratios_of: Callable[[Array], Float[Array, "replicate point feature entry"]],
    tiles: Tiles,
    key: PRNGKeyArray,
    num_particles: int,
) -> tuple[Float[Array, " replicate"], Float[Array, " entry"]]:
    """Run an independent filter per replicate.

    Args:
        concentrations: The site's prior at some points: values of the image's other sites.
        log_weights: The points' importance weights, with the site held at some value.
        ratios_of: Gives the `likelihood_ratios` of a tile of features.
        tiles: The image's features.
        key: The filter uses its streams from 2 onwards.
        num_particles: The size of each filter.

    Returns:
        Per replicate, the log ratio of the marginal likelihood to the likelihood with the site
        held at that value. Also the site's posterior mean.
    """
    (count, num_points, size), particles = concentrations.shape, jnp.arange(num_particles)
    search = "compare_all" if num_particles <= 64 else "scan_unrolled"

    def uniforms(stream: Array | int, rows: int) -> Array:
        return streams.uniform(key, (rows, count, num_particles), stream=2 + stream)

    def resampled(weights: Array, uniform: Array) -> Int[Array, " particle"]:
        """Each particle's parent, by systematic resampling."""
        totals = weights.cumsum()
        levels = (particles + uniform) / num_particles * totals[-1]
        return jnp.searchsorted(totals[:-1], levels, method=search)

    def chosen(rows: Array, indices: Array) -> Array:
        """These rows of each replicate's table."""
        firsts = jnp.arange(count)[:, None] * rows.shape[1]
        return jnp.take(rows.reshape(-1, *rows.shape[2:]), firsts + indices, axis=0, mode="clip")

    def visit_tile(tile: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        ratios, real = ratios_of(tile), tiles.tile(tile)[2]
        # Clear features go first. They open the entries that doubtful ones may then join.
        clarity = jnp.mean(ratios.max(axis=-1) / ratios.sum(axis=-1), axis=(0, 1))
        order = jnp.argsort(jnp.where(real, -jnp.nan_to_num(clarity), 1)).reshape(-1, _STRIDE)
        ratios = jnp.moveaxis(ratios[:, :, order], 2, 0)
        usual = jnp.where(real.reshape(*order.shape, 1), ratios.mean(axis=(1, 2)), 0)
        boosts = _look_ahead(jnp.nan_to_num(usual), concentrations.mean(axis=(0, 1)))[
            ..., None, None
        ]
        changes = jnp.diff(jnp.log(boosts), axis=0, prepend=0)

        def visit(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (counts, points, gains), (boost, change) = state, read((boosts, changes), step)
            levels = uniforms(1 + tile * len(order) + step, _STRIDE + 1)
            own = read(ratios, step) if num_points == 1 else chosen(read(ratios, step), points)
            # With the particles last, the arithmetic vectorises.
            own, counts = own.transpose(2, 3, 0, 1), counts.transpose(2, 0, 1)
            log_weights = jnp.where(counts < 1, 0, change).sum(axis=0)
            weights = jnp.exp(log_weights - (peaks := log_weights.max(axis=1))[:, None])
            for place in range(_STRIDE):
                odds = jnp.where(counts < 1, boost, 1) * counts * own[place]
                running = jnp.tensordot(jnp.tri(size), odds, 1, precision="highest")
                is_real = read(real, step * _STRIDE + place)
                weights *= jnp.where(is_real, running[-1] / counts.sum(axis=0), 1)
                entry = jnp.sum(running < levels[place] * running[-1], axis=0, dtype=jnp.int32)
                counts += jnp.arange(size)[:, None, None] == jnp.where(is_real, entry, -1)
            parents = jax.vmap(resampled)(weights, levels[-1, :, 0])
            counts, points = chosen(counts.transpose(1, 2, 0), parents), chosen(points, parents)
            return counts, points, gains + peaks + jnp.log(weights.mean(axis=1))

        return jax.lax.fori_loop(0, -(-real.sum() // _STRIDE), visit, state)

    points = jax.vmap(resampled)(jax.nn.softmax(log_weights), uniforms(0, 1)[0, :, 0])
    start = chosen(concentrations, points), points, jnp.zeros(count)
    counts, _, gains = jax.lax.fori_loop(jnp.int32(0), tiles.num_used, visit_tile, start)
    return gains, jnp.mean(counts / counts.sum(axis=-1, keepdims=True), axis=(0, 1))


def _look_ahead(
    ratios: Float[Array, "step feature entry"], concentration: Float[Array, " entry"]
) -> Float[Array, "step entry"]:
    """How much to favour, at each step, a particle that has used an entry.

    An entry with a tiny concentration is seldom tried, although later features may gain much from
    it. A few steps of EM show which entries those features will use. The favour ends with the last
    feature, so the estimate stays unbiased. This is a twisted filter (Guarniero et al., 2017).
    """

    def shares(weights: Array) -> Array:
        return (odds := ratios * weights) / (odds.sum(axis=-1, keepdims=True) + 1e-30)

    weights = jax.lax.fori_loop(
        0, 10, lambda _, x: shares(x).sum(axis=(0, 1)) + concentration, 1 + 0 * concentration
    )
    steps = np.arange(len(ratios))
    later = jnp.asarray(steps[:, None] < steps, float) @ shares(weights).sum(axis=1)
    return 1 + _LARGEST_PSEUDOCOUNT * (later / (1 + later)) ** 2 / jnp.maximum(concentration, 1e-4)
