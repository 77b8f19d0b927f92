"""The likelihood of a new image under any model, with the image's own sites integrated out.

An image's own sites are those in the plate "image". Each kind is handled differently:

- Discrete sites are summed over by enumeration.
- Dirichlet weights are integrated by the particle filter in `urn.py`.
- Other continuous sites are integrated by importance sampling. Newton's method finds the modes,
  starting from the best of many prior draws. The proposal is a mixture of the prior and of
  Student-t distributions that are fitted to the modes by Laplace's method.

The random numbers are seeded by the image's data. Its scores are therefore reproducible, and their
errors partly cancel when categories are compared.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.corpus import Corpus
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.compilation import compiled
from sharedparts.model.numerics.loops import read, write
from sharedparts.model.numerics.precision import float64_is_on, in_current_precision, precision
from sharedparts.model.numerics.trees import Tree, take
from sharedparts.model.program import Program
from sharedparts.model.scoring.new_images import check_new_images, for_image, one_image_program
from sharedparts.model.scoring.placement import Tiles, for_each_image
from sharedparts.model.scoring.replicates import NUM_REPLICATES, errors_by_state, log_mean_exp
from sharedparts.model.scoring.urn import likelihood_ratios, particle_filter, urn_site

_NUM_STARTS, _NUM_MODES, _MOST_STEPS = 128, 4, 40
# The numbers of samples per replicate. The samples from the prior cover any modes that were missed.
_NEAR_MODES, _FROM_PRIOR, _NUM_PARTICLES = 16, 4, 16
# A state whose error exceeds a value here is scored again, with the number of samples multiplied by
# the corresponding key, its effort.
_EFFORTS = {8: 0.1, 40: 0.25}
# The limit on features × parts × effort for one image and state, which takes a second or two.
_MOST_WORK = 600_000
# Where no mode has to be found, this many pairs of a state and a category are scored side by side.
_PAIRS, _MOST_CHOICES = 16, 4
_TAIL_DOF = 12
_CONVERGED_GAIN = 0.01

Point = Float[Array, " coordinate"]


def integrate_states(
    call: ModelCall,
    corpus: Corpus,
    states: Draw,
    categories: Int[np.ndarray, "image choice"],
    thorough: bool = True,
) -> tuple[Float[np.ndarray, "image state choice replicate"], Draw]:
    """Estimate each image's log likelihood under each state and each chosen category.

    Args:
        call: The model, with its training corpus.
        corpus: The new images.
        states: The sites that images share, with a leading axis. Any other sites are ignored.
        categories: For each image, the categories to try. An entry of −1 is skipped.
        thorough: Whether to take more samples for images whose Monte Carlo errors are large.

    Returns:
        Independent replicates of each log likelihood, and the best values of the images' own sites.
    """
    train, urn = call.corpus, urn_site(call)
    float64 = float64_is_on() or corpus.needs_float64(train.spread)
    with precision(float64):
        check_new_images(call, corpus)
        single = jax.device_put(one_image_program(call))
        shared = {name: states[name] for name in single.latent if name not in single.image_sites}
        shared = jax.device_get(in_current_precision(shared))
    count = len(next(iter(states.values())))
    marks = [mark.name for mark in single.mixture.marks]
    # The particle filter looks ahead only within a tile, so longer tiles reduce its variance.
    size_for = partial(_tile_size, urn is not None, _has_modes(single, urn))
    tiles_of = Tiles.of_each(corpus, single.mixture.appearance.site, size_for, marks)
    width = min(categories.shape[1], _MOST_CHOICES)
    block = (1, 1) if _has_modes(single, urn) else (min(_PAIRS // width, count), width)

    def of_image(image: int) -> tuple[np.ndarray, Draw]:
        tiles, columns = tiles_of(image), np.flatnonzero(categories[image] >= 0)
        covariates = {name: corpus.covariates[name][image] for name in train.covariates}
        case = _Image(single, urn, shared, tiles, covariates, block, float64)
        scores, best = case.scored(np.arange(count), categories[image, columns])
        if thorough:
            scores = case.improved(scores, categories[image, columns])
        places = np.searchsorted(columns, np.arange(categories.shape[1])).clip(max=len(columns) - 1)
        return take((scores, best), np.s_[:, places])

    return for_each_image(of_image, len(corpus))


class _Image(NamedTuple):
    """One image, which is scored in blocks of fixed numbers of states and categories."""

    single: Program
    urn: str | None
    states: Draw
    tiles: Tiles
    covariates: Draw
    block: tuple[int, int]
    float64: bool

    def scored(
        self, states: np.ndarray, categories: np.ndarray, effort: int = 1, repeat: int = 0
    ) -> tuple[Float[np.ndarray, "state choice replicate"], Draw]:
        """Score each of these states with each category, whose random numbers are the same."""
        size = _NUM_STARTS + NUM_REPLICATES * _FROM_PRIOR * effort
        size = size if _has_modes(self.single, self.urn) else 1
        strips, seed = [], self.tiles.seed()
        for rows in _in_blocks(states, self.block[0]):
            generators = (np.random.default_rng([effort, repeat, row, seed]) for row in rows)
            keys = np.array([x.integers(2**32, size=(size, 2)) for x in generators], np.uint32)
            given = self.single, take(self.states, rows), self.tiles, self.covariates
            with precision(self.float64):
                blocks = _in_blocks(categories, self.block[1])
                found = [_score_block(*given, x, keys, self.urn, effort) for x in blocks]
            strips.append(_joined(found, axis=1))
        scores, best = take(_joined(strips, axis=0), np.s_[: len(states), : len(categories)])
        return scores.astype(float), best

    def improved(self, scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
        """Score again, with more samples, wherever an error matters to the mean over the states."""
        for effort, limit in _EFFORTS.items():
            if self.tiles.length * self.single.mixture.num_parts * effort > _MOST_WORK:
                break
            is_rough = errors_by_state(scores[None])[0] > limit
            # Repeating a small particle filter saves compiling a larger one, and is nearly as good.
            repeats = effort == min(_EFFORTS) and not _has_modes(self.single, self.urn)
            runs = [(1, 1 + number) for number in range(effort)] if repeats else [(effort, 0)]
            rough_states = np.flatnonzero(is_rough.any(axis=1))
            for rows in _in_blocks(rough_states, self.block[0]):
                columns = np.flatnonzero(is_rough[rows].any(axis=0))
                again = [self.scored(rows, categories[columns], *run)[0] for run in runs]
                scores[np.ix_(rows, columns)] = log_mean_exp(np.array(again), axis=0)
        return scores


def _in_blocks(values: np.ndarray, size: int) -> np.ndarray:
    """Cut the values into rows of this size, filling the last with copies of the last value."""
    return values[np.arange(len(values) + -len(values) % size).clip(max=len(values) - 1)].reshape(
        -1, size
    )


def _has_modes(single: Program, urn: str | None) -> bool:
    """Whether an image has continuous sites besides its urn, whose modes must be found."""
    return bool(single.image_sites.keys() & single.of_kind("continuous").keys() - {urn})


def _tile_size(has_urn: bool, has_modes: bool, length: int) -> int:
    return 512 if has_urn and length > 256 else 32 if has_modes and length <= 64 else 128


def _joined(trees: list[Tree], axis: int) -> Tree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)


@partial(compiled, static=(6, 7), small=0)
def _score_block(
    single: Program,
    states: Draw,
    tiles: Tiles,
    covariates: Draw,
    categories: Array,
    keys: Array,
    urn: str | None,
    effort: int,
) -> tuple[Float[Array, "state choice replicate"], Draw]:
    def score(state: Draw, keys: Array, category: Array) -> tuple[Array, Draw]:
        program = for_image(single, category, tiles.length, covariates)
        return _summed_over_discrete(program, state, tiles, keys, urn, effort)

    if len(keys) == len(categories) == 1:  # Newton's loops would be slower under vmap.
        found = score(*take((states, keys, categories), 0))
        return take(found, (None, None))
    return jax.vmap(jax.vmap(score, (None, None, 0)), (0, 0, None))(states, keys, categories)


def _summed_over_discrete(
    single: Program, state: Draw, tiles: Tiles, keys: Array, urn: str | None, effort: int
) -> tuple[Array, Draw]:
    own = {name: site for name, site in single.latent.items() if name in single.image_sites}
    discrete = {name: site for name, site in own.items() if site.facts.kind == "discrete"}
    # Enumerate every combination of values of the discrete sites' entries.
    entries = [range(x.options.size) for x in discrete.values() for _ in range(x.value.size)]
    combinations = np.array([*itertools.product(*entries)], int)
    ends = np.cumsum([site.value.size for site in discrete.values()])

    def given(choice: Array) -> tuple[Array, Draw]:
        indices = dict(zip(discrete, jnp.split(choice, ends), strict=False))
        chosen = {
            name: single.at(state)(site.options)[indices[name]].reshape(site.value.shape)
            for name, site in discrete.items()
        }
        log_masses, best = _Integrand(single, state | chosen, tiles, urn).integral(keys, effort)
        return log_masses, {name: best[name] for name in own}

    if not discrete:
        return given(jnp.zeros(0, int))
    log_masses, best = jax.lax.map(given, combinations)
    return jax.nn.logsumexp(log_masses, axis=0), read(best, log_masses[:, 0].argmax())


class _Mode(NamedTuple):
    """A normal approximation at a mode.

    `root` is a square root of the covariance, which maps standard normal noise to offsets from
    `point`. `whitener` is the inverse map.
    """

    log_mass: Array
    point: Point
    root: Float[Array, "coordinate coordinate"]
    whitener: Float[Array, "coordinate coordinate"]
    log_volume: Array

    @classmethod
    def none(cls, point: Point) -> "_Mode":
        identity = jnp.eye(len(point))
        return cls(jnp.array(-jnp.inf, float), point, identity, identity, jnp.zeros(()))

    @classmethod
    def at(cls, point: Point, value: Array, hessian: Array) -> "_Mode":
        """Build the approximation from the absolute eigenvalues of the Hessian.

        The Hessian is first scaled to a unit diagonal, since the coordinates have different units.
        """
        diagonal = jnp.abs(hessian.diagonal())
        units = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
        curvatures, axes = jnp.linalg.eigh(-hessian * units * units[:, None])
        scales = jax.lax.rsqrt(jnp.maximum(jnp.abs(curvatures), 1e-6))
        log_volume = jnp.log(units * scales).sum()
        root, whitener = units[:, None] * axes * scales, axes / units[:, None] / scales
        return cls(value + log_volume, point, root, whitener, log_volume)

    def distance(self, point: Point) -> Array:
        return jnp.sum(((point - self.point) @ self.whitener) ** 2)

    def log_student(self, point: Point) -> Array:
        """The density of the multivariate t that has this centre and scale."""
        power = (_TAIL_DOF + len(point)) / 2
        log_peak = (
            math.lgamma(power)
            - math.lgamma(_TAIL_DOF / 2)
            - len(point) / 2 * math.log(_TAIL_DOF * math.pi)
        )
        return log_peak - self.log_volume - power * jnp.log1p(self.distance(point) / _TAIL_DOF)


# The state of Newton's method: the number of steps, the best point, its log density, the next step,
# and the predicted gain from that step.
_Climb = tuple[Array, _Mode, Array, Point, Array]


class _Integrand:
    """One image's joint density, as a function of its continuous sites in unconstrained form.

    The Dirichlet site named by `urn` is excluded. It is held at a fixed value, and the particle
    filter then corrects for this.
    """

    def __init__(self, program: Program, fixed: Draw, tiles: Tiles, urn: str | None) -> None:
        self.program, self.fixed, self.tiles, self.urn = program, fixed, tiles, urn
        self.centre, self.unravel = ravel_pytree(self._coordinates(fixed))
        self.terms = jax.jit(self._terms)  # Traced once for its many uses.

    def integral(self, keys: Array, effort: int) -> tuple[Float[Array, " replicate"], Draw]:
        """Return replicates of the log integral, and the sites' values at the highest mode."""
        if len(self.centre):
            points, log_weights, best = self._importance_sample(
                keys, min(effort, 4) if self.urn else effort
            )
        else:
            count = NUM_REPLICATES // 2 if self.urn else 1
            points, best = jnp.zeros((count, 1, 0)), self.centre
            log_weights = jnp.full((count, 1), self._summed(partial(self.terms, best))[0])
        log_masses = jax.nn.logsumexp(log_weights, axis=1)
        if (urn := self.urn) is None:
            return log_masses, self._values(best)

        def at_points(function: Callable[[Point], Array]) -> Array:
            return jax.vmap(jax.vmap(function))(points)

        def ratios(tile: Array, point: Point) -> Array:
            appearances, axes, _ = self.tiles.tile(tile)
            return likelihood_ratios(
                self.program, urn, self._values(point), appearances, jnp.stack(axes, axis=-1)
            )

        gains, mean = particle_filter(
            at_points(lambda point: self._concentration(self.unravel(point)).ravel()),
            log_weights,
            lambda tile: at_points(partial(ratios, tile)),
            self.tiles,
            keys[0],
            effort * _NUM_PARTICLES,
        )
        values = self._values(best)
        values[urn] = mean.reshape(values[urn].shape)
        return jnp.where(log_masses == -jnp.inf, log_masses, log_masses + gains), values

    def _importance_sample(self, keys: Array, effort: int) -> tuple[Array, Array, Point]:
        """Each replicate's points and their log weights, and the highest mode."""
        size, num_pairs = len(self.centre), _NEAR_MODES * effort // 2
        can_draw = all(self.program.sites[x].prior_draw for x in self.unravel(self.centre))
        num_drawn = _FROM_PRIOR * effort * can_draw
        drawn = jax.vmap(self._from_prior)(keys[: _NUM_STARTS + NUM_REPLICATES * num_drawn])
        starts = jnp.where(jnp.isfinite(drawn), drawn, self.centre)[:_NUM_STARTS]
        modes = self._modes(starts.at[-1].set(starts.mean(axis=0)))
        shares = jax.nn.softmax(modes.log_mass)

        # Student-t draws come in antithetic pairs. The chi-squared variate that each needs is
        # formed as a sum of exponentials.
        shape = NUM_REPLICATES, num_pairs, size + _TAIL_DOF // 2 + 1
        normals, tails, levels = jnp.split(
            streams.uniform(keys[0], shape, stream=1), [size, shape[-1] - 1], axis=-1
        )
        noise = streams.normal_quantile(normals) * jax.lax.rsqrt(
            -jnp.log(tails).mean(-1, keepdims=True)
        )
        homes = take(modes, jnp.sum(shares.cumsum()[:-1] < levels, axis=-1))
        steps = jnp.sum(homes.root * noise[..., None, :], axis=-1)
        others = drawn[_NUM_STARTS:].reshape(NUM_REPLICATES, num_drawn, size)
        points = jnp.hstack([homes.point + steps, homes.point - steps, others])

        def log_weight(point: Point) -> Array:
            log_joint, log_prior = self._summed(partial(self.terms, point))
            near = jax.vmap(_Mode.log_student, (0, None))(modes, point)
            counts = jnp.append(2 * num_pairs * jnp.nan_to_num(shares), num_drawn)
            return _finite(log_joint - jax.nn.logsumexp(jnp.append(near, log_prior), b=counts))

        log_weights = jax.lax.map(log_weight, points.reshape(-1, size), batch_size=32)
        return points, log_weights.reshape(points.shape[:2]), modes.point[modes.log_mass.argmax()]

    def _modes(self, starts: Float[Array, "start coordinate"]) -> _Mode:
        """Find a few modes, each time optimising from the best start not near a known mode."""
        length = jnp.maximum(self.tiles.length, 1)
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

        none = _Mode.none(self.centre)
        state = jnp.int32(0), jax.tree.map(lambda x: jnp.stack([x] * _NUM_MODES), none), values
        return jax.lax.while_loop(
            lambda state: (state[0] < _NUM_MODES) & (state[2].max() > -jnp.inf), visit, state
        )[1]

    def _climb(self, start: Point) -> _Mode:
        """Maximise by Newton's method with absolute curvatures, shortening any step that fails."""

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
            found = _Mode.at(point, there, hessian)
            pull = gradient @ found.root
            better = (there >= value) & jnp.isfinite(pull).all()
            mode, value, step, gain = jax.tree.map(
                partial(jnp.where, better),
                (found, there, found.root @ pull, pull @ pull / 2),
                (mode, value, step / 4, gain / 4),
            )
            return count + 1, mode, value, step, gain

        low = jnp.array(-jnp.inf, float)
        state = jnp.int32(0), _Mode.none(start), low, 0 * start, -low
        return jax.lax.while_loop(
            lambda state: (state[0] < _MOST_STEPS) & (state[-1] > _CONVERGED_GAIN), advance, state
        )[1]

    def _terms(self, point: Point, tile: Array) -> tuple[Array, Array]:
        """One tile's share of the log joint, and of the prior that `_from_prior` draws from."""
        program, free = self.program, self.unravel(point)
        values_of = program.at(self.fixed | self._urn_stand_in(free), free)
        jacobians = sum(x.sum() for x in program.log_jacobians(values_of, free).values())
        every, drawn = (
            sum(values_of(program.sites[name].log_prob).sum() for name in names) + jacobians
            for names in ([x for x in program.image_sites if x != self.urn], free)
        )
        appearances, axes, real = self.tiles.tile(tile)
        log_joints = jax.vmap(values_of(program.mixture).log_joints(), (0, 0, None))
        terms = jax.nn.logsumexp(
            log_joints(appearances, jnp.stack(axes, axis=-1), jnp.int32(0)), axis=-1
        )
        return jnp.where(real, terms, 0).sum() + (tile == 0) * every, (tile == 0) * drawn * 1.0

    def _summed(self, of_tile: Callable[[Array], Tree]) -> Tree:
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_tile, jnp.int32(0)))
        return jax.lax.fori_loop(
            jnp.int32(0),
            jnp.maximum(self.tiles.num_used, 1),
            lambda tile, total: jax.tree.map(jnp.add, total, of_tile(tile)),
            zero,
        )

    def _from_prior(self, key: Array) -> Point:
        latent = {name: site.value for name, site in self.program.latent.items()}
        return ravel_pytree(self._coordinates(self.program.at(self.fixed, key=key)(latent)))[0]

    def _concentration(self, free: Draw) -> Array:
        site = self.program.sites[self.urn or ""]
        return jnp.broadcast_to(
            self.program.at(self.fixed, free)(site.form).concentration, site.value.shape
        )

    def _urn_stand_in(self, free: Draw) -> Draw:
        """Choose the value at which the Dirichlet site is held.

        It lies halfway between the prior mean and equal weights, because an image may favour a part
        that is rare under the prior.
        """
        if self.urn is None:
            return {}
        concentration = self._concentration(free)
        return {self.urn: (concentration / concentration.sum() + 1 / concentration.size) / 2}

    def _values(self, point: Point) -> Draw:
        return self.program.values(
            self.fixed | self._urn_stand_in(free := self.unravel(point)), free
        )

    def _coordinates(self, draw: Draw) -> Draw:
        own = self.program.image_sites.keys() - {self.urn}
        return {name: x for name, x in self.program.coordinates(draw).items() if name in own}


def _finite(log_values: Array) -> Array:
    return jnp.where(jnp.isfinite(log_values), log_values, -jnp.inf)
