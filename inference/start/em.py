"""Accelerated EM for a `Surrogate`, and the lower bound on its evidence that ranks the optima.

A fit is held as its *responsibilities*: the probability of each part for each feature. They have
room for a fixed number of parts, and the column of a part that is not in use is zero, so adding or
removing a part changes no shape. Arrays of features × parts are in single precision for speed. The
sums over them take the default precision, which the search sets to double.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import entr, gammaln, multigammaln
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from sharedparts.inference.start.surrogate import Conjugate, Surrogate
from sharedparts.model.numerics import matrices, streams
from sharedparts.model.numerics.loops import gather, tile_by_tile
from sharedparts.model.numerics.variates import capped_exp

Responsibilities = Float[Array, "feature part"]

_FEWEST_STEPS, _STEPS_ALONE = 5, 5
_VOTES_PER_IMAGE = 2
# Odds below exp(−this) are taken as 0, since products of them would be slow subnormal numbers.
_NEGLIGIBLE = 40.0


class Fit(NamedTuple):
    """The variational posterior of the features' parts and of the images' reference positions."""

    responsibilities: Responsibilities
    shifts: Float[Array, "image axis"]
    shift_covs: Float[Array, "image axis axis"]

    @property
    def active(self) -> Array:
        """Whether each part is in use."""
        return self.responsibilities.max(axis=0) > 0


class Sums(NamedTuple):
    """The expected sufficient statistics of a fit."""

    uses: Float[Array, "row part"]
    tallies: tuple[Float[Array, "level part"], ...]
    moments: tuple[Float[Array, "part size+1 size+1"], ...]


class Normals(NamedTuple):
    """The point estimates of a batch of Gaussians."""

    mean: Float[Array, "batch size"]
    precision: Float[Array, "batch size size"]
    log_determinant: Float[Array, " batch"]

    @classmethod
    def given(cls, prior: Conjugate, moments: Array) -> "Normals":
        mean, scale, dof = _posterior(prior, moments)
        return cls(mean, *_inverse(scale / (dof + mean.shape[-1] + 1)[:, None, None]))

    def expected_log_density(self, moments: Array, count: ArrayLike) -> Array:
        """Return the log density of points with these moments, without the factors of 2π."""
        centring = jnp.concatenate(
            [-self.mean[..., None], 0 * self.precision + jnp.eye(self.mean.shape[1])], axis=-1
        )
        scatter = matrices.product(matrices.product(centring, moments), centring.mT)
        return -(count * self.log_determinant + (self.precision * scatter).sum(axis=(1, 2))) / 2


class Estimates(NamedTuple):
    """The parameters at their mode given some `Sums`, and the log density of their priors."""

    log_weights: Float[Array, "row part"]
    log_probs: tuple[Float[Array, "level part"], ...]
    normals: tuple[Normals, ...]
    log_prior: Float[Array, ""]


def first_fit(data: Surrogate, capacity: int) -> Fit:
    """Return a fit with one part, in which each image is shifted to its centroid."""
    points, size = data.gaussian[0].points, data.gaussian[0].points.shape[1]
    lengths = _by_image(data, jnp.ones((len(points), 1)))
    shifts = _by_image(data, points) / jnp.maximum(lengths, 1) * (data.references is not None)
    shares = jnp.float32(data.used[:, None] * (jnp.arange(capacity) == 0))
    return Fit(shares, shifts, 1e-6 * jnp.tile(jnp.eye(size), (len(shifts), 1, 1)))


def climbed(
    key: PRNGKeyArray, data: Surrogate, fit: Fit, fewest_steps: Array, most_steps: Array
) -> Fit:
    """Run EM for `fewest_steps`, and then until it gains almost nothing or reaches `most_steps`.

    The statistics are extrapolated with Nesterov's momentum, which starts again whenever the
    objective falls. Overlapping parts would otherwise take thousands of steps to settle.
    """
    active, tolerance = fit.active, 0.005 + 2e-7 * len(data.used)

    def step(state: tuple) -> tuple:
        count, streak, fit, earlier, before, _ = state
        sums = sums_of(data, fit)
        momentum = jnp.maximum(streak - 1, 0) / (streak + 2)
        estimates = _estimates(data, _extrapolated(data, sums, earlier, momentum), active)
        value = estimates.log_prior
        if data.references is not None:
            fit, of_shifts = _shifted(key, data, fit, estimates, count == 0)
            value += of_shifts
        shares, log_likelihoods = _expected(data, fit, estimates)
        value += log_likelihoods.sum(dtype=float)
        # The origin is not identified, so it is kept at the mean shift.
        counted = data.members.sum(axis=1)
        fit = Fit(shares, fit.shifts - counted @ fit.shifts / counted.sum(), fit.shift_covs)
        return count + 1, jnp.where(value > before, streak + 1, 0), fit, sums, value, value - before

    def goes_on(state: tuple) -> Array:
        count, *_, gain = state
        is_moving = (count < _FEWEST_STEPS) | (jnp.abs(gain) > tolerance)
        return (count < fewest_steps) | ((count < most_steps) & is_moving)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sums_of, data, fit))
    return jax.lax.while_loop(goes_on, step, (0, 0, fit, zeros, -jnp.inf, jnp.inf))[2]


def tried_alone(data: Surrogate, fit: Fit, newcomers: Responsibilities) -> Responsibilities:
    """Improve several possible new parts, each as the only addition to a fit that stays fixed.

    This is the partial EM of Verbeek and others (2003). A step for all of them costs as much as one
    ordinary step, so many more can be tried than the fit has room for.
    """
    lengths = jnp.bincount(data.rows, data.used, length=len(data.alpha))[:, None]

    def step(index: Array, state: tuple[Responsibilities, Array]) -> tuple[Responsibilities, Array]:
        """Step 0 only finds the fit's own likelihoods, so that the E-step is compiled once."""
        is_own, (shares, rest) = index == 0, state
        trial = fit._replace(responsibilities=jnp.where(is_own, fit.responsibilities, shares))
        estimates = _estimates(data, sums := sums_of(data, trial), trial.active)
        weights = (sums.uses + 20 * sums.uses.sum(axis=0) / lengths.sum()) / (lengths + 20)
        log_weights = jnp.where(is_own, estimates.log_weights, jnp.log(weights))
        found, own = _expected(
            data, fit, estimates._replace(log_weights=log_weights), (is_own, rest)
        )
        return jnp.where(is_own, shares, found), jnp.where(is_own, own, rest)

    return jax.lax.fori_loop(0, 1 + _STEPS_ALONE, step, (newcomers, 0 * newcomers[:, 0]))[0]


def usefulness(shares: Responsibilities) -> Float[Array, " part"]:
    """Return about how many nats of log likelihood each part adds, if the others stay fixed."""
    return -jnp.sum(jnp.log(jnp.maximum(1 - shares, 1e-5)) + shares, axis=0)


def log_evidence_bound(data: Surrogate, fit: Fit) -> Float[Array, ""]:
    """Return a lower bound on the log marginal likelihood of the data near this fit.

    It is the marginal likelihood of the expected statistics, with the parameters integrated out,
    plus the entropy of the fit. This is the variational bound, in the form of Cheeseman and Stutz
    (1996). Terms that depend on nothing but the number of parts are left to the caller.
    """
    sums, active = sums_of(data, fit), fit.active
    alpha = weights_prior(data, sums.uses, active)
    found = tile_by_tile(lambda x: entr(x).sum(axis=1), fit.responsibilities, len(active)).sum(
        dtype=float
    )
    found += jnp.sum(gammaln(sums.uses + alpha) - gammaln(alpha))
    for levels, tally in zip(data.categorical, sums.tallies, strict=True):
        beta = levels.concentration[:, None]
        found += jnp.sum(gammaln(tally + beta) - gammaln(beta))
        found -= jnp.sum(gammaln(tally.sum(axis=0) + beta.sum()) - gammaln(beta.sum()))
    for measurements, moments in zip(data.gaussian, sums.moments, strict=True):
        found += _log_evidence(measurements.prior, moments)
    if data.references is not None:
        found += _log_evidence(data.references, _shift_moments(data, fit))
        found += data.members.sum(axis=1) @ _inverse(fit.shift_covs)[1] / 2
    return found


def points_of(data: Surrogate, fit: Fit) -> list[Float[Array, "feature size"]]:
    """Return each Gaussian observation, with the positions relative to their images' shifts."""
    positions, *marks = (each.points for each in data.gaussian)
    return [positions if data.references is None else positions - fit.shifts[data.images], *marks]


def sums_of(data: Surrogate, fit: Fit) -> Sums:
    shares = fit.responsibilities

    def tally(codes: Int[Array, " feature"], count: int) -> Array:
        return jax.ops.segment_sum(shares, codes, count).astype(float)

    products = [_products(x) for x in points_of(data, fit)]
    if data.references is not None:
        products[0] += _padded(fit.shift_covs)[data.images]
    return Sums(
        tally(data.rows, len(data.alpha)),
        tuple(tally(x.codes, len(x.concentration)) for x in data.categorical),
        tuple(
            _weighted_sums(shares, each * x.known[:, None, None])
            for each, x in zip(products, data.gaussian, strict=True)
        ),
    )


def _extrapolated(data: Surrogate, sums: Sums, earlier: Sums, momentum: Array) -> Sums:
    """Move the statistics further along their last step, as far as they stay valid."""
    further = jax.tree.map(lambda now, before: now + momentum * (now - before), sums, earlier)
    uses, tallies = jax.tree.map(lambda x, now: jnp.maximum(x, now / 4), further[:2], sums[:2])

    def valid(prior: Conjugate, moved: Array, now: Array) -> Array:
        is_definite = jnp.isfinite(matrices.cholesky(prior.sums + moved - now / 4)).all(axis=(1, 2))
        return jnp.where(is_definite[:, None, None], moved, now)

    priors = (each.prior for each in data.gaussian)
    return Sums(uses, tallies, tuple(map(valid, priors, further.moments, sums.moments)))


def weights_prior(data: Surrogate, uses: Array, active: Array) -> Float[Array, "row #part"]:
    """Return the Dirichlet concentration of each row of weights."""
    if data.likeness is None:
        return data.alpha
    members = data.members[: len(uses)]
    typical = members.T @ (uses / (uses.sum(axis=1, keepdims=True) + 1)) + 0.1 * active + 1e-9
    return data.likeness * members @ (typical / typical.sum(axis=1, keepdims=True)) + 1e-9


def _estimates(data: Surrogate, sums: Sums, active: Array) -> Estimates:
    """The M-step, which gives the paper's point estimates Θ̂."""
    alpha = weights_prior(data, sums.uses, active) * active
    weights = (sums.uses + alpha) / (sums.uses + alpha).sum(axis=1, keepdims=True)
    terms = [alpha * jnp.log(weights * alpha.sum(axis=1, keepdims=True) / alpha)]
    log_probs, normals = [], []
    for levels, tally in zip(data.categorical, sums.tallies, strict=True):
        counts = tally + levels.concentration[:, None]
        log_probs.append(jnp.log(counts / counts.sum(axis=0)))
        terms.append(levels.concentration @ log_probs[-1])
    for (*_, prior), moments in zip(data.gaussian, sums.moments, strict=True):
        normals.append(Normals.given(prior, moments))
        terms.append(normals[-1].expected_log_density(prior.sums, prior.dof + len(prior.sums)))
    log_prior = sum((jnp.where(active, x, 0).sum() for x in terms), jnp.zeros(()))
    return Estimates(jnp.log(weights), tuple(log_probs), tuple(normals), log_prior)


def _expected(
    data: Surrogate, fit: Fit, estimates: Estimates, rivalry: tuple[Array, Array] | None = None
) -> tuple[Responsibilities, Array]:
    """The E-step, which returns the responsibilities and each feature's log likelihood.

    `rivalry` may hold a flag and the features' log likelihoods under another mixture. Unless the
    flag is set, each part then competes only with that mixture, and not with the other parts.
    """
    tables = [estimates.log_weights, *(jnp.pad(x, [(0, 1), (0, 0)]) for x in estimates.log_probs)]
    codes = [data.rows, *(each.codes for each in data.categorical)]
    if data.references is not None:
        tables += [jnp.einsum("mij,pij->mp", fit.shift_covs, estimates.normals[0].precision) / -2]
        codes += [data.images]
    measured = [*zip(points_of(data, fit), (each.known for each in data.gaussian), strict=True)]
    # The part becomes the last axis of every parameter, along which the arithmetic is vectorised.
    normals = jax.tree.map(lambda x: x.T, estimates.normals)
    tables, normals, measured, used = jax.tree.map(
        jnp.float32, (tables, normals, measured, data.used)
    )

    def of_tile(features: tuple) -> tuple[Responsibilities, Array]:
        codes, measured, used, rest = features
        logs = sum(map(gather, tables, codes), jnp.float32(0))
        for (points, known), (mean, precision, log_det) in zip(measured, normals, strict=True):
            gaps = [points[:, axis, None] - each for axis, each in enumerate(mean)]
            logs -= known[:, None] / 2 * (matrices.quadratic(precision, gaps) + log_det)
        peaks = logs.max(axis=1, keepdims=True)
        odds = jnp.where(logs > peaks - _NEGLIGIBLE, capped_exp(logs - peaks), 0)
        totals = odds.sum(axis=1, keepdims=True)
        shares = odds * (1 / totals)
        if rivalry:
            shares = jnp.where(rivalry[0], shares, 1 / (1 + capped_exp(rest[:, None] - logs)))
        return shares * used[:, None], used * (peaks + jnp.log(totals))[:, 0]

    return tile_by_tile(
        of_tile, (codes, measured, used, rivalry and rivalry[1]), len(estimates.log_weights.T)
    )


def _shifted(
    key: PRNGKeyArray, data: Surrogate, fit: Fit, estimates: Estimates, tries_others: Array
) -> tuple[Fit, Array]:
    """Update each image's reference position, by eq. (9). Also return their objective's terms."""
    assert data.references is not None
    parts, positions = estimates.normals[0], data.gaussian[0].points
    of_categories = Normals.given(data.references, _shift_moments(data, fit))
    prior = jax.tree.map(lambda x: x[data.members.argmax(axis=1)], of_categories)

    def times(matrix: Array, vector: Array) -> Array:
        return (matrix * vector[:, None]).sum(axis=-1)

    pulls = _weighted_sums(fit.responsibilities.T, parts.precision)
    targets = _weighted_sums(fit.responsibilities.T, times(parts.precision, parts.mean))
    covs, log_determinants = _inverse(prior.precision + _by_image(data, pulls))
    sums = times(prior.precision, prior.mean) + _by_image(data, times(pulls, positions) - targets)
    fit = fit._replace(shifts=times(covs, sums), shift_covs=covs)

    def try_another(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """EM cannot move an image whose features are all in the wrong parts, but a jump can.

        A random feature draws a part given its word, and proposes the shift that would put that
        part on it. The first try scores the current shifts.
        """
        levels = streams.uniform(key, (2, len(covs)), stream=index)
        lengths = jnp.bincount(data.images, data.used, length=len(covs))
        voters = (jnp.cumsum(lengths) - lengths * levels[0]).astype(int)
        of_words = estimates.log_probs[0][data.categorical[0].codes[voters]]
        odds = jnp.exp(estimates.log_weights[data.rows[voters]] + of_words).cumsum(axis=1)
        chosen = jnp.sum(odds < levels[1, :, None] * odds[:, -1:], axis=1)
        shifts = jnp.where(index == 0, fit.shifts, positions[voters] - parts.mean[chosen])
        scores = _by_image(
            data, _expected(data, fit._replace(shifts=shifts), estimates)[1][:, None]
        )
        scores += prior.expected_log_density(_products(shifts), 1)[:, None]
        return jnp.where(scores > state[1], shifts, state[0]), jnp.fmax(scores, state[1])

    unscored = fit.shifts, jnp.full((len(covs), 1), -jnp.inf)
    shifts, _ = jax.lax.fori_loop(0, tries_others * (1 + _VOTES_PER_IMAGE), try_another, unscored)
    terms = prior.expected_log_density(_products(shifts) + _padded(covs), 1) - log_determinants / 2
    sums, dof = data.references
    of_priors = of_categories.expected_log_density(sums, dof + len(sums)).sum()
    return fit._replace(shifts=shifts), data.members.sum(axis=1) @ terms + of_priors


def _shift_moments(data: Surrogate, fit: Fit) -> Float[Array, "category size+1 size+1"]:
    return _weighted_sums(data.members, _products(fit.shifts) + _padded(fit.shift_covs))


def _posterior(prior: Conjugate, moments: Array) -> tuple[Array, Array, Array]:
    """Return the centre, scale matrix and degrees of freedom of each posterior."""
    sums = prior.sums + moments
    mean = sums[:, 0, 1:] / sums[:, 0, :1]
    return mean, sums[:, 1:, 1:] - sums[:, 1:, :1] * mean[:, None], prior.dof + moments[:, 0, 0]


def _log_evidence(prior: Conjugate, moments: Array) -> Array:
    """Sum the log marginal likelihoods of sets of Gaussian points, without the factors of π."""

    def log_normaliser(moments: Array) -> Array:
        (mean, scale, dof), strength = _posterior(prior, moments), (prior.sums + moments)[:, 0, 0]
        size = mean.shape[1]
        return (
            multigammaln(dof / 2, size) - (dof * _inverse(scale)[1] + size * jnp.log(strength)) / 2
        )

    return jnp.sum(log_normaliser(moments) - log_normaliser(0 * moments[:1]))


def _inverse(matrix: Array) -> tuple[Array, Array]:
    """Return the inverses of positive definite matrices, and their log determinants."""
    root = matrices.cholesky(matrix)
    half = matrices.solve_lower(root, jnp.eye(matrix.shape[-1]))
    return matrices.product(half.mT, half), 2 * jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(axis=-1)


def _products(points: Array) -> Float[Array, "point size+1 size+1"]:
    padded = jnp.pad(points, [(0, 0), (1, 0)], constant_values=1)
    return padded[:, :, None] * padded[:, None]


def _padded(covs: Array) -> Array:
    return jnp.pad(covs, [(0, 0), (1, 0), (1, 0)])


def _weighted_sums(weights: Float[Array, "term sum"], terms: Array) -> Array:
    return jnp.tensordot(weights.astype(terms.dtype), terms, (0, 0), precision="highest")


def _by_image(data: Surrogate, values: Array) -> Array:
    used = data.used.reshape(-1, *[1] * (values.ndim - 1))
    return jax.ops.segment_sum(values * used, data.images, len(data.members))
