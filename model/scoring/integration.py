"""The likelihood of a new image under any model, with the image's own sites integrated out.

Discrete sites are summed over. For the others, Newton's method climbs from the best of many draws
of their prior, and importance sampling around the modes corrects Laplace's approximation. The
random numbers are fixed, so that scores repeat and their errors partly cancel between categories.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use, which a short command may never make.
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus, seen_at
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.plane import Tree, stacked, take
from sharedparts.model.numerics.precision import (
    float64_is_on,
    in_present_precision,
    needs_float64,
    precision,
)
from sharedparts.model.program import Program
from sharedparts.model.scoring.new_images import for_image, one_image_program
from sharedparts.model.scoring.placement import Tiles, for_each_image

_NUM_STARTS, _NUM_MODES, _MOST_STEPS = 128, 4, 40
_NUM_SAMPLES, _FROM_PRIOR = 256, 64  # Those from the prior catch modes that no climb found.
_TAIL_DOF = 12
_CONVERGED_GAIN = 0.01

Point = Float[Array, " coordinate"]


def integrate_states(
    call: ModelCall, corpus: Corpus, states: Draw, categories: Int[np.ndarray, "image choice"]
) -> tuple[Float[np.ndarray, "image state choice"], Draw]:
    """Each image's log likelihood under each state and chosen category, and its best own sites.

    Args:
        call: The model, with its training corpus.
        corpus: The new images.
        states: The sites that images share, with a leading axis. Any others are ignored.
        categories: For each image, the categories to try.
    """
    train = call.corpus
    sizes = [(x.num_words, x.num_entries, x.num_axes) for x in (corpus, train)]
    if sizes[0] != sizes[1]:
        text = "{} words, descriptors of length {} and {} axes".format
        raise ValueError(f"The corpus has {text(*sizes[0])}, but the model has {text(*sizes[1])}.")
    for name, rows in train.covariates.items():
        if np.shape(corpus.covariates.get(name, ())) != (len(corpus), *rows.shape[1:]):
            raise ValueError(
                f"The new images need the covariate {name!r}, shaped as in training. "
                "Add it with Corpus.with_covariates."
            )
    float64 = float64_is_on() or needs_float64(corpus.positions, train.spread)
    with precision(float64):
        single = jax.device_put(one_image_program(call))
        shared = {name: states[name] for name in single.latent if name not in single.image_sites}
        count = len(next(iter(states.values())))
        each_state = [in_present_precision(take(shared, state)) for state in range(count)]
    tiles_of = Tiles.of_each(corpus, seen_at(corpus, single.mixture.appearance.site), 128)
    work = corpus.num_features * count * categories.shape[1] * single.mixture.width

    def score(image: int) -> tuple[Array, Draw]:
        covariates = {name: corpus.covariates[name][image] for name in train.covariates}
        with precision(float64):
            given = jax.device_put((tiles_of(image), covariates, categories[image]))
            return stacked([_score_image(single, x, *given, size=work) for x in each_state])

    scores, best = for_each_image(score, len(corpus))
    return np.asarray(scores, float), best


@compiled
def _score_image(
    single: Program, state: Draw, tiles: Tiles, covariates: Draw, categories: Array
) -> tuple[Array, Draw]:
    own = {name: site for name, site in single.latent.items() if name in single.image_sites}
    discrete = {name: site for name, site in own.items() if site.facts.kind == "discrete"}
    # Each entry of each discrete site takes each of its values in turn.
    entries = [range(x.options.size) for x in discrete.values() for _ in range(x.value.size)]
    combinations = np.array([*itertools.product(*entries)], int)
    ends = np.cumsum([site.value.size for site in discrete.values()])

    def score(category: Array) -> tuple[Array, Draw]:
        program = for_image(single, category, tiles.length, covariates)

        def given(choice: Array) -> tuple[Array, Draw]:
            chosen = {
                name: program.at(state)(site.options)[part].reshape(site.value.shape)
                for (name, site), part in zip(
                    discrete.items(), jnp.split(choice, ends), strict=False
                )
            }
            log_mass, best = _Integrand(program, state | chosen, tiles).integral()
            return log_mass, {name: best[name] for name in own}

        log_masses, best = jax.lax.map(given, combinations)
        return jax.nn.logsumexp(log_masses), read(best, log_masses.argmax())

    return jax.lax.map(score, categories)


class _Mode(NamedTuple):
    log_mass: Array
    point: Point
    scales: Point  # Standard deviations along the `axes`.
    axes: Float[Array, "coordinate coordinate"]

    def distance(self, point: Point) -> Array:
        return jnp.sum(((point - self.point) @ self.axes / self.scales) ** 2)


# Steps so far, the best point, its log density, the next step, and what that should gain.
_Climb = tuple[Array, _Mode, Array, Point, Array]


class _Integrand:
    """One image's joint density, over the unconstrained coordinates of its continuous sites."""

    def __init__(self, program: Program, fixed: Draw, tiles: Tiles) -> None:
        self.program, self.fixed, self.tiles = program, fixed, tiles
        self.centre, self.unravel = ravel_pytree(self._coordinates(fixed))
        self.terms = jax.jit(self._terms)  # Traced once for its many uses.

    def integral(self) -> tuple[Array, Draw]:
        """Its logarithm, and the model's sites at the highest mode."""
        size = len(self.centre)
        if size == 0:
            return self._summed(partial(self.terms, self.centre))[0], self._values(self.centre)
        keys = np.random.default_rng(0).integers(2**32, size=(_NUM_STARTS, 2), dtype=np.uint32)
        starts = jax.vmap(self._from_prior)(keys)
        modes = self._modes(starts.at[-1].set(starts.mean(axis=0)))

        shares = jax.nn.softmax(modes.log_mass)
        levels = (np.arange(_NUM_SAMPLES) + 0.5) / _NUM_SAMPLES
        homes = jax.tree.map(lambda x: x[(shares.cumsum()[:-1] < levels[:, None]).sum(1)], modes)
        steps = jnp.einsum("nij,nj->ni", homes.axes, homes.scales * _student_noise(size))
        points = jnp.vstack([homes.point + steps, starts[:_FROM_PRIOR]])

        def log_student(mode: _Mode, point: Point) -> Array:
            log_peak = scipy.stats.multivariate_t(np.zeros(size), df=_TAIL_DOF).logpdf(
                np.zeros(size)
            )
            tail = (_TAIL_DOF + size) / 2 * jnp.log1p(mode.distance(point) / _TAIL_DOF)
            return float(log_peak) - jnp.log(mode.scales).sum() - tail

        def log_weight(point: Point) -> Array:
            log_joint, log_prior = self._summed(partial(self.terms, point))
            near = jax.nn.logsumexp(jax.vmap(log_student, (0, None))(modes, point), b=shares)
            proposed = jnp.logaddexp(
                near + math.log(_NUM_SAMPLES), log_prior + math.log(_FROM_PRIOR)
            )
            return _finite(log_joint - proposed)

        log_mass = jax.nn.logsumexp(jax.lax.map(log_weight, points, batch_size=32))
        return log_mass, self._values(modes.point[modes.log_mass.argmax()])

    def _modes(self, starts: Float[Array, "start coordinate"]) -> _Mode:
        """Climb from the best start that is not near a mode already found, a few times over."""
        length, size = jnp.maximum(self.tiles.length, 1), len(self.centre)
        first_tile = jax.lax.map(lambda x: self.terms(x, jnp.int32(0))[0], starts, batch_size=32)
        values = _finite(first_tile)
        margin = 15 + 1.5 * jnp.sqrt(jnp.minimum(length, self.tiles.size))
        values = jnp.where(values >= values.max() - margin, values, -jnp.inf)

        def visit(state: tuple[Array, _Mode, Array]) -> tuple[Array, _Mode, Array]:
            count, modes, values = state
            mode = self._climb(starts[values.argmax()])
            known = jax.vmap(_Mode.distance, (0, None))(modes, mode.point) < 1
            repeated = (known & (modes.log_mass > -jnp.inf)).any()
            # A start within a part's width of a known mode would lead there.
            near = jax.vmap(mode.distance)(starts) < 2 * length
            values = jnp.where(near, -jnp.inf, values).at[values.argmax()].set(-jnp.inf)
            mode = mode._replace(log_mass=jnp.where(repeated, -jnp.inf, mode.log_mass))
            return count + 1, write(modes, count, mode), values

        none = _Mode(jnp.array(-jnp.inf, float), self.centre, jnp.ones(size), jnp.eye(size))
        state = jnp.int32(0), jax.tree.map(lambda x: jnp.stack([x] * _NUM_MODES), none), values
        return jax.lax.while_loop(
            lambda state: (state[0] < _NUM_MODES) & (state[2].max() > -jnp.inf), visit, state
        )[1]

    def _climb(self, start: Point) -> _Mode:
        """Newton's method on the size of the curvature, with shorter steps after a failure."""

        def expansion(point: Point, tile: Array) -> tuple[Array, Point, Array]:
            def slope(point: Point) -> tuple[Point, tuple[Array, Point]]:
                value, gradient = jax.value_and_grad(lambda x: self.terms(x, tile)[0])(point)
                return gradient, (value, gradient)

            hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(point)
            return value, gradient, hessian

        def advance(state: _Climb) -> _Climb:
            count, mode, value, step, gain = state
            point = mode.point + step
            there, gradient, hessian = self._summed(partial(expansion, point))
            curvatures, axes = jnp.linalg.eigh(-hessian)
            scales = jax.lax.rsqrt(
                jnp.maximum(jnp.abs(curvatures), 1e-7 * jnp.abs(curvatures).max())
            )
            pull = gradient @ axes * scales
            found = _Mode(there + jnp.log(scales).sum(), point, scales, axes)
            better = (there >= value) & jnp.isfinite(pull).all()
            mode, value, step, gain = jax.tree.map(
                partial(jnp.where, better),
                (found, there, axes @ (pull * scales), pull @ pull / 2),
                (mode, value, step / 4, gain / 4),
            )
            return count + 1, mode, value, step, gain

        size, low = len(start), jnp.array(-jnp.inf, float)
        state = jnp.int32(0), _Mode(low, start, jnp.ones(size), jnp.eye(size)), low, 0 * start, -low
        return jax.lax.while_loop(
            lambda state: (state[0] < _MOST_STEPS) & (state[-1] > _CONVERGED_GAIN), advance, state
        )[1]

    def _terms(self, point: Point, tile: Array) -> tuple[Array, Array]:
        """One tile's share of the log joint, and of the prior that `_from_prior` draws from."""
        program, free = self.program, self.unravel(point)
        values_of = program.at(self.fixed, free)
        jacobians = sum(x.sum() for x in program.log_jacobians(values_of, free).values())
        every, drawn = (
            sum(values_of(program.sites[name].log_prob).sum() for name in names) + jacobians
            for names in (program.image_sites, free)
        )
        seen, axes, real = self.tiles.tile(tile)
        log_joints = jax.vmap(values_of(program.mixture).log_joints(), (0, 0, None))
        terms = jax.nn.logsumexp(log_joints(seen, jnp.stack(axes, axis=-1), jnp.int32(0)), axis=-1)
        return jnp.where(real, terms, 0).sum() + (tile == 0) * every, (tile == 0) * drawn * 1.0

    def _summed(self, of_tile: Callable[[Array], Tree]) -> Tree:
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, jnp.int32(0)))
        return jax.lax.fori_loop(
            jnp.int32(0),
            jnp.maximum(self.tiles.num_used, 1),
            lambda tile, total: jax.tree.map(jnp.add, total, of_tile(tile)),
            zero,
        )

    def _from_prior(self, key: Any) -> Point:
        drawn = self.program.at(self.fixed, key=key)(
            {n: x.value for n, x in self.program.latent.items()}
        )
        point = ravel_pytree(self._coordinates(drawn))[0]
        return jnp.where(jnp.isfinite(point), point, 0)

    def _values(self, point: Point) -> Draw:
        return self.program.values(self.fixed, self.unravel(point))

    def _coordinates(self, draw: Draw) -> Draw:
        own = self.program.image_sites
        return {name: x for name, x in self.program.coordinates(draw).items() if name in own}


def _finite(log_values: Array) -> Array:
    return jnp.where(jnp.isfinite(log_values), log_values, -jnp.inf)


def _student_noise(size: int) -> Float[np.ndarray, "sample coordinate"]:
    """Evenly spread draws of the standard multivariate t, in opposite pairs."""
    uniforms = scipy.stats.qmc.Sobol(size + 1, seed=0).random(_NUM_SAMPLES // 2)
    radii = np.sqrt(_TAIL_DOF / scipy.stats.chi2(_TAIL_DOF).ppf(uniforms[:, :1]))
    noise = scipy.stats.norm.ppf(uniforms[:, 1:]) * radii
    return np.stack([noise, -noise], axis=1).reshape(_NUM_SAMPLES, size)
