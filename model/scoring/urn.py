"""Integrating out an image's Dirichlet weights, by a particle filter over its features.

Sparse weights have their mode on the boundary of the simplex, where Laplace's approximation fails.
With the weights integrated out, however, the features choose their parts as in a Pólya urn::

    p(feature i | earlier ones) = Σ_k (a_k + n_k) ℓ_ik / (Σ a + i − 1)

Here a is the concentration, n counts the earlier choices, and ℓ_ik is the feature's likelihood if
entry k of the Dirichlet site had all the weight. Each particle keeps its own counts. Averaging this
prediction over the particles, and multiplying over the features, gives an unbiased estimate of the
likelihood (Wallach et al., 2009).

That filter has a high variance, because early features choose without regard to later ones. Here
the proposal therefore adds pseudocounts for the later features to the urn, and the importance
weights correct for them. This is a twisted particle filter (Guarniero et al., 2017).
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.factors import Dirichlet
from sharedparts.model.numerics import identities, streams
from sharedparts.model.numerics.loops import read
from sharedparts.model.program import Program
from sharedparts.model.rows import Rows
from sharedparts.model.scoring.new_images import one_image_program
from sharedparts.model.scoring.placement import Tiles

_STRIDE = 8  # Resampling costs more than a step, so it is done once per this many features.
_LOOK_AHEAD_ITERATIONS = 12
# An entry that the look-ahead overlooks is rarely tried, which gives the estimate a heavy tail and
# makes its error look small. This pseudocount keeps every plausible entry in play.
_DEFENSIVE = 0.2


class _Particles(NamedTuple):
    """The state of the particle filters, of which there is one per replicate.

    Attributes:
        counts: The concentration plus the counts of the choices so far.
        points: For each particle, the index of its sampled value of the image's other sites.
        log_twists: The log factor by which the last resampling favoured each particle on account of
            the later features.
    """

    counts: Float[Array, "replicate particle entry"]
    points: Int[Array, "replicate particle"]
    log_twists: Float[Array, "replicate particle"]


def urn_site(call: ModelCall) -> str | None:
    """Return the name of the site that the particle filter can integrate out, or None.

    This is the largest of an image's Dirichlet sites that affect only the parts' normalised
    weights, and do so linearly.
    """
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
    if name in single.sources(
        [mixture.appearance, mixture.position_families, mixture.marks, others]
    ):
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
    program: Program, name: str, values: Draw, appearances: Array, positions: Array
) -> Float[Array, "feature entry"]:
    """Return each ℓ_ik divided by the feature's likelihood at `values`.

    `values` must include the Dirichlet site `name`.
    """
    size, mixture = values[name].size, program.at(values)(program.mixture)

    def shares(corner: Array) -> Array:
        at_corner = program.at(values | {name: corner.reshape(values[name].shape)})
        weights = Rows(at_corner(program.mixture.weights.values), mixture.weights.owner)
        return (row := weights.at(0, mixture.categories[0])) / row.sum()

    at_corners = jax.vmap(shares)(jnp.eye(size))
    overall = at_corners.mean(axis=0)
    log_joints = dataclasses.replace(mixture, weights=Rows(overall[None], "all")).log_joints()
    responsibilities = jax.nn.softmax(
        jax.vmap(log_joints, (0, 0, None))(appearances, positions, jnp.int32(0))
    )
    found = jnp.matmul(
        responsibilities, jnp.nan_to_num(at_corners / overall).T, precision="highest"
    )
    return found / jnp.sum(found * values[name].ravel(), axis=-1, keepdims=True)


def particle_filter(
    concentrations: Float[Array, "replicate point entry"],
    log_weights: Float[Array, "replicate point"],
    ratios_of: Callable[[Array], Float[Array, "replicate point feature entry"]],
    tiles: Tiles,
    key: PRNGKeyArray,
    num_particles: int,
) -> tuple[Float[Array, " replicate"], Float[Array, " entry"]]:
    """Run one independent particle filter per replicate.

    Args:
        concentrations: The Dirichlet site's concentration at each point, where a point is a sampled
            value of the image's other sites.
        log_weights: The points' log importance weights, with the Dirichlet site held fixed.
        ratios_of: A function that returns the `likelihood_ratios` of a tile of features.
        tiles: The image's features.
        key: A random key, of which the filter uses the streams from 2 onwards.
        num_particles: The number of particles per filter.

    Returns:
        For each replicate, the log ratio of the marginal likelihood to the likelihood with the site
        held fixed. The second result is the site's posterior mean.
    """
    count, num_points, _ = concentrations.shape

    def uniforms(stream: Array | int, rows: int) -> Array:
        return streams.uniform(key, (rows, count, num_particles), stream=2 + stream)

    def visit_tile(tile: Array, state: tuple[_Particles, Array]) -> tuple[_Particles, Array]:
        ratios, real = ratios_of(tile), tiles.tile(tile)[2]
        later = _pseudocounts(ratios.mean(axis=(0, 1)), real, state[0].counts.mean(axis=(0, 1)))
        strides = jax.tree.map(
            lambda x: x.reshape(-1, _STRIDE, *x.shape[1:]),
            (jnp.moveaxis(ratios, 2, 0), later, real),
        )

        def visit(step: Array, state: tuple[_Particles, Array]) -> tuple[_Particles, Array]:
            (particles, gains), (ratios, later, real) = state, read(strides, step)
            levels = uniforms(1 + tile * (tiles.size // _STRIDE) + step, _STRIDE + 1)
            if num_points > 1:
                ratios = jax.vmap(_rows, (0, None))(ratios, particles.points)
            particles, log_weights = _extended(particles, ratios, later, real, levels)
            parents = _resampled(log_weights, levels[-1])
            gains += jax.nn.logsumexp(log_weights, axis=1, b=1 / num_particles)
            return jax.tree.map(lambda x: _rows(x, parents), particles), gains

        return jax.lax.fori_loop(0, -(-real.sum() // _STRIDE), visit, state)

    points = _resampled(log_weights, uniforms(0, 1)[0])
    counts = jnp.maximum(_rows(concentrations, points), 1e-30)
    start = _Particles(counts, points, jnp.zeros(points.shape))
    last, gains = jax.lax.fori_loop(
        jnp.int32(0), tiles.num_used, visit_tile, (start, jnp.zeros(count))
    )
    return gains, jnp.mean(last.counts / last.counts.sum(axis=-1, keepdims=True), axis=(0, 1))


def _extended(
    particles: _Particles,
    ratios: Float[Array, "feature replicate #particle entry"],
    later: Float[Array, "feature entry"],
    real: Array,
    uniforms: Array,
) -> tuple[_Particles, Float[Array, "replicate particle"]]:
    """Sample the choices of a few more features, and return the particles and their log weights."""
    size = later.shape[-1]
    # With the particles last, the arithmetic vectorises.
    counts, ratios = jnp.moveaxis(particles.counts, -1, 0), jnp.moveaxis(ratios, -1, 1)

    def choose(state: tuple[Array, Array], feature: tuple[Array, ...]) -> tuple[tuple, None]:
        (counts, log_weights), (ratio, ahead, is_real, uniform) = state, feature
        twisted = counts + ahead[:, None, None]
        running = jnp.tensordot(jnp.tri(size), twisted * ratio, 1, precision="highest")
        entry = jnp.sum(running < uniform * running[-1], axis=0, dtype=jnp.int32)
        chosen = is_real & (jnp.arange(size)[:, None, None] == entry)
        correction = jnp.where(chosen, counts / twisted, 0).sum(axis=0)
        gain = jnp.log(running[-1] * correction / counts.sum(axis=0))
        return (counts + chosen, log_weights + jnp.where(is_real, gain, 0)), None

    features = ratios, later, real, uniforms[: len(real)]
    (counts, log_weights), _ = jax.lax.scan(choose, (counts, -particles.log_twists), features)
    log_twists = _rough_log_rising(counts, later[-1, :, None, None]).sum(axis=0)
    moved = _Particles(jnp.moveaxis(counts, 0, -1), particles.points, log_twists)
    return moved, log_weights + log_twists


def _pseudocounts(
    ratios: Float[Array, "feature entry"], real: Array, counts: Float[Array, " entry"]
) -> Float[Array, "feature entry"]:
    """Return, for each feature, the pseudocounts that the later features add to each entry.

    The later features' assignment probabilities come from the collapsed variational method CVB0
    (Asuncion et al., 2009). They are squared, which discounts features whose entry is uncertain.
    """
    ratios = jnp.where(real[:, None], jnp.nan_to_num(ratios), 0)

    def improved(_: Array, shares: Array) -> Array:
        odds = ratios * (counts + _DEFENSIVE + jnp.maximum(shares.sum(axis=0) - shares, 0))
        return odds / (odds.sum(axis=1, keepdims=True) + 1e-30)

    equal = real[:, None] * jnp.ones_like(ratios) / len(counts)
    shares = jax.lax.fori_loop(0, _LOOK_AHEAD_ITERATIONS, improved, equal)[1:]
    later, squares = (jax.lax.cumsum(x, reverse=True) for x in (shares, shares**2))
    return jnp.pad(squares + _DEFENSIVE * later / (1 + later), [(0, 1), (0, 0)])


def _rough_log_rising(start: Array, steps: Array) -> Array:
    """Approximate log Γ(start + steps) − log Γ(start), by Stirling's formula at start + 1.

    The approximation adds no bias. The filter is unbiased for any twist whose logarithm is zero
    once no features remain, as this one's is.
    """
    of_steps = steps * (jnp.log(start + steps + 1) - 1)
    return of_steps + (start + 0.5) * jnp.log1p(steps / (start + 1)) - jnp.log1p(steps / start)


def _resampled(
    log_weights: Float[Array, "replicate parent"], uniforms: Float[Array, "replicate particle"]
) -> Int[Array, "replicate particle"]:
    """Each particle's parent, by systematic resampling."""
    count, totals = uniforms.shape[1], jax.nn.softmax(log_weights).cumsum(axis=1)
    levels = (jnp.arange(count) + uniforms[:, :1]) / count * totals[:, -1:]
    search = partial(jnp.searchsorted, method="compare_all" if count <= 64 else "scan_unrolled")
    return jax.vmap(search)(totals[:, :-1], levels)


def _rows(tables: Array, indices: Int[Array, "replicate particle"]) -> Array:
    """These rows of each replicate's table."""
    firsts = jnp.arange(len(tables))[:, None] * tables.shape[1]
    return jnp.take(tables.reshape(-1, *tables.shape[2:]), firsts + indices, axis=0, mode="clip")
