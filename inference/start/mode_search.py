"""A split-and-merge search for the best mode of a small problem, so that chains start in it.

Gibbs sweeps cannot escape from some local modes. They cannot separate two merged parts while a
third is split in two, nor move an image whose features are all assigned to the wrong parts.

This search runs EM on a sample of the features, in rounds. Each round splits every part in two,
runs some EM steps, and then merges the most similar pairs until the right number of parts is left.
At every step, each image also tries another reference position r. The search restarts every few
rounds, and keeps the best fit at the end of any round.

In this file, `shares` are EM's responsibilities: the probability of each part for each feature. A
*slot* holds one sampled feature of an image. A *bank* is one set of parts. The unshared model has
one bank per category, and each is searched separately.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sharedparts.inference.conditionals import ReferencePosterior, reference_conditional
from sharedparts.inference.problem import ConjugatePriors
from sharedparts.model.corpus import Corpus
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.families import NormalInverseWishart
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.trees import Tree, take
from sharedparts.model.scoring.placement import CategoryDensity

# With more parts, there are too many good modes for separate searches to find the same one.
_MOST_PARTS = 10
_SAMPLED_FEATURES, _FEWEST_PER_IMAGE = 4000, 30
_STEPS_AFTER_SPLIT, _STEPS_AFTER_MERGES = 10, 3
_FEWEST_ROUNDS, _ROUNDS_PER_RESTART, _MOST_ROUNDS = 3, 6, 18
# The work allowed, in evaluations of one feature under one part. It takes about two seconds on one
# core.
_BUDGET = 2e8


class _Sample(NamedTuple):
    """A sample of the features, with the same number of slots per image, and the priors.

    Attributes:
        words: The word in each slot.
        points: The position in each slot.
        used: Whether each slot holds a feature that counts towards the fit.
        members: Each image's category, as a one-hot vector.
        alpha: The Dirichlet concentration of the part weights.
        beta: The Dirichlet concentration of the word probabilities.
        parts: The prior of a part's mean and covariance, which is the same for all parts.
        references: The prior of the mean and covariance of r, or None if the model has no r.
    """

    words: Int[Array, "image slot"]
    points: Vector
    used: Bool[Array, "image slot"]
    members: Float[Array, "image category"]
    alpha: Float[Array, ""]
    beta: Float[Array, "word 1"]
    parts: Any
    references: NormalInverseWishart | None


class _Fit(NamedTuple):
    """The state of EM. Its arrays have room for twice the number of parts, to allow splitting.

    Attributes:
        mixture: The parts' word and position distributions. Its own weights are not used.
        log_weights: The log part weights of each image, which are −∞ for inactive parts.
        reference_posterior: The Gaussian posterior of each image's r.
        reference_prior: The estimated distribution of r, which all categories share here.
        moments: The expected moments of each part's positions, relative to r.
        word_counts: The expected count of each word in each part.
        category_counts: The expected number of features per category and part.
        score: The log density of the sample. It is filled in only for the best fit.
    """

    mixture: CategoryDensity
    log_weights: Float[Array, "image part"]
    reference_posterior: ReferencePosterior
    reference_prior: Gaussian
    moments: Moments
    word_counts: Float[Array, "word part"]
    category_counts: Float[Array, "category part"]
    score: Float[Array, ""]


def num_rounds(corpus: Corpus, num_parts: int, unshared: bool) -> int:
    """Return how many rounds the budget allows. It is 0 for a large corpus or many parts."""
    if not 2 <= num_parts <= min(_MOST_PARTS, corpus.num_features):
        return 0
    of_steps = _round_length(num_parts) * 4 * len(corpus) * _num_slots(corpus) * num_parts
    of_merges = 4 * num_parts**3 * corpus.num_words
    left = (
        _BUDGET / (corpus.num_categories if unshared else 1) - 20 * corpus.num_features * num_parts
    )
    affordable = int(left / (of_steps + of_merges))
    return min(affordable, _MOST_ROUNDS) if affordable >= _FEWEST_ROUNDS else 0


def search(
    key: PRNGKeyArray,
    corpus: Corpus,
    priors: ConjugatePriors,
    references: Float[Array, "image 2"],
    num_parts: int,
    unshared: bool,
) -> tuple[Int[Array, " feature"], Float[Array, "image 2"]]:
    """Return each feature's most likely part and each image's r, under the best fit found.

    The search treats the parts as exchangeable, so `priors` are those of one part and one category.
    `references` are the values of r from which each restart begins.
    """
    num_slots, rounds = _num_slots(corpus), num_rounds(corpus, num_parts, unshared)
    slots, lengths = jnp.arange(num_slots), corpus.lengths[:, None]
    # If an image has more features than slots, sample them at golden-ratio steps, so that no
    # ordering of the features biases the sample.
    spread_out = (slots * 0.618034 % 1 * lengths).astype(slots.dtype)
    chosen = corpus.offsets[:-1, None] + jnp.where(lengths > num_slots, spread_out, slots)
    words, points = take((corpus.words, Vector.of(corpus.positions)), chosen)

    def of_bank(bank: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        member = corpus.category_index * unshared == bank
        members = jax.nn.one_hot(corpus.category_index, corpus.num_categories)
        sample = _Sample(words, points, (slots < lengths) & member[:, None], members, *priors)
        fit = _best_fit(key, sample, Vector.of(references), num_parts, rounds)
        offsets = Vector.of(corpus.positions) - take(
            fit.reference_posterior.mean, corpus.image_index
        )
        logits = fit.mixture.log_joints(corpus.words, offsets) + fit.log_weights[corpus.image_index]
        parts = logits[:, :num_parts].argmax(-1)
        return (
            jnp.where(member[corpus.image_index], parts.astype(jnp.int32), found[0]),
            jnp.where(member[:, None], fit.reference_posterior.mean.array(), found[1]),
        )

    nothing = jnp.zeros(corpus.num_features, jnp.int32), references
    return jax.lax.fori_loop(0, corpus.num_categories if unshared else 1, of_bank, nothing)


def _num_slots(corpus: Corpus) -> int:
    """Return the number of features to sample per image."""
    wanted = max(_SAMPLED_FEATURES // len(corpus), _FEWEST_PER_IMAGE)
    return min(wanted, -(-corpus.num_features // len(corpus)))


def _round_length(num_parts: int) -> int:
    """Return the number of EM steps per round, which includes one step per merge."""
    return _STEPS_AFTER_SPLIT + num_parts + _STEPS_AFTER_MERGES


def _best_fit(
    key: PRNGKeyArray, sample: _Sample, references: Vector, num_parts: int, rounds: int
) -> _Fit:
    """Run all rounds of the search on one sample, and return the best fit.

    The rounds are flattened into one loop, in which `phase` is the step's index within its round.
    Nested loops would repeat the EM step in the code, and each copy would be compiled separately.
    """
    round_length, room = _round_length(num_parts), jnp.arange(2 * num_parts)
    restart_length, num_steps = round_length * _ROUNDS_PER_RESTART, round_length * rounds
    # The steps read overlapping windows of one random vector, which is random enough for a search.
    sizes = len(sample.words), (3 + len(sample.beta) + sample.members.shape[1]) * num_parts
    uniforms = streams.uniform(key, (num_steps + max(sizes),))

    def step(index: Array, fits: tuple[_Fit, _Fit]) -> tuple[_Fit, _Fit]:
        fit, best = fits
        levels, noise = (jax.lax.dynamic_slice_in_dim(uniforms, index, size) for size in sizes)
        phase, restart = index % round_length, index % restart_length == 0
        active = jnp.clip(2 * num_parts + _STEPS_AFTER_SPLIT - 1 - phase, num_parts, len(room))
        reference_posterior, shares, score = _place(sample, fit, index, levels)
        reference_posterior = _either(
            restart, ReferencePosterior.exactly(references), reference_posterior
        )
        offsets = sample.points - take(reference_posterior.mean, (..., None))
        shares = jnp.where(restart, (room < num_parts) / num_parts, shares)
        merging = (phase >= _STEPS_AFTER_SPLIT) & (phase < _STEPS_AFTER_SPLIT + num_parts)
        shares = jax.lax.switch(
            jnp.where(phase == 0, 1, 2 * merging),
            [
                lambda: shares,
                lambda: _split(sample, fit, shares, offsets, noise, restart),
                lambda: shares @ _merger(sample, fit, active + 1),
            ],
        )
        better = (phase == round_length - 1) & (score > best.score)
        best = jax.lax.cond(better, lambda: fit._replace(score=score), lambda: best)
        return _maximise(
            sample, shares * sample.used[..., None], reference_posterior, room < active
        ), best

    shares = jnp.zeros((*sample.words.shape, len(room)))
    shapes = jax.eval_shape(
        partial(_maximise, sample), shares, ReferencePosterior.exactly(references), room
    )
    blank = jax.tree.map(jnp.ones_like, shapes)._replace(score=jnp.array(-jnp.inf, float))
    return jax.lax.fori_loop(0, num_steps, step, (blank, blank))[1]


def _either(condition: Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), chosen, other)


def _place(
    sample: _Sample, fit: _Fit, index: Array, levels: Array
) -> tuple[ReferencePosterior, Array, Array]:
    """Try another reference position for each image, and compute the responsibilities.

    One feature per image draws a part given its word alone. The candidate r is the one that puts
    that part's mean on the feature, and it is kept if it gives the image a higher density.

    Returns:
        The posterior of r with its new means, each feature's responsibilities, and the log density
        of the whole sample.
    """
    mixture, reference_posterior = fit.mixture, fit.reference_posterior
    candidates = take(reference_posterior.mean, None)
    if sample.references is not None:
        voter = jnp.arange(len(levels)), index % jnp.maximum(sample.used.sum(axis=1), 1)
        odds = jnp.exp(mixture.log_words[sample.words[voter]] + fit.log_weights).cumsum(-1)
        parts = jnp.sum(odds < levels[:, None] * odds[:, -1:], axis=-1)
        votes = take(sample.points, voter) - take(mixture.mean, parts)
        candidates = jax.tree.map(lambda *pair: jnp.stack(pair), reference_posterior.mean, votes)
    logits = mixture.log_joints(sample.words, sample.points - take(candidates, (..., None)))
    logits += fit.log_weights[:, None]
    totals = jax.nn.logsumexp(logits, axis=-1)
    scores = jnp.where(sample.used, totals, 0).sum(axis=-1)
    if sample.references is not None:
        scores += fit.reference_prior.log_density(candidates)
    moved = scores[-1] > scores[0]
    mean = _either(moved, take(candidates, -1), reference_posterior.mean)
    logits -= totals[..., None]
    shares = jnp.exp(jnp.where(moved[:, None, None], logits[-1], logits[0]))
    return (
        ReferencePosterior(mean, reference_posterior.cov),
        shares,
        jnp.where(sample.used[:, 0], scores.max(0), 0).sum(),
    )


def _maximise(
    sample: _Sample, shares: Array, reference_posterior: ReferencePosterior, active: Array
) -> _Fit:
    """Estimate the parts from the responsibilities, and then the posterior of r from the parts."""
    anchors = take(sample.points, (slice(None), slice(1)))
    sums = jnp.einsum("msp,msk->mpk", shares, powers(sample.points - anchors), precision="highest")
    image_parts = _soft_moments(sums, anchors)
    moments = take(_pooled(reference_posterior.relative(image_parts)), 0)
    parts = sample.parts.given(moments).point_estimate()
    word_counts = jnp.zeros((len(sample.beta), len(active))).at[sample.words].add(shares)
    word_probs = (word_counts + sample.beta) / (moments.count + sample.beta.sum())
    category_counts = sample.members.T @ image_parts.count
    weights = sample.members @ (category_counts + sample.alpha) * active
    log_weights = jnp.log(weights / weights.sum(axis=1, keepdims=True))
    prior = take(parts, 0)
    if sample.references is not None:
        count = sample.used[:, 0] * 1.0
        of_images = take(
            _pooled(Moments(count, reference_posterior.mean, reference_posterior.cov * count)), 0
        )
        prior = sample.references.given(of_images).point_estimate()
        reference_posterior = reference_conditional(image_parts, parts, prior)
    mixture = CategoryDensity(jnp.zeros(len(active)), jnp.log(word_probs), *parts)
    counts = moments, word_counts, category_counts
    return _Fit(
        mixture, log_weights, reference_posterior, Gaussian.of(*prior), *counts, jnp.zeros(())
    )


def _soft_moments(sums: Array, anchors: Vector) -> Moments:
    """Convert sums to moments, like `Moments.of_sums`, for counts that may be below one."""
    count = sums[..., 0]
    _, mean, cov = Moments.of_sums(sums / (count[..., None] + 1e-20), anchors)
    return Moments(count, mean, cov * count)


def _pooled(moments: Moments) -> Moments:
    return moments.pooled(jnp.zeros(len(moments.count), int), 1)


def _split(
    sample: _Sample, fit: _Fit, shares: Array, offsets: Vector, noise: Array, restart: Array
) -> Array:
    """Divide each part's responsibilities between two parts, by a random soft rule.

    The rule depends on a feature's word, and on either its position or its image's category. At a
    restart it depends on the word alone.
    """
    half = shares.shape[-1] // 2
    noise = (2 * noise - 1).reshape(-1, half)
    mean, cov = take((fit.mixture.mean, fit.mixture.cov), slice(half))
    # Multiplying by the covariance turns the direction towards the part's long axis.
    direction = cov * (1 / (cov.xx + cov.yy)) @ Vector(*noise[:2])
    along = (take(offsets, (..., None)) - mean).dot(direction) / jnp.sqrt(cov.quadratic(direction))
    by_word, by_category = jnp.split(noise[3:], [len(sample.beta)])
    score = jnp.where(noise[2] > -0.3, 3 * along, 4 * (sample.members @ by_category)[:, None])
    side = jax.nn.sigmoid(jnp.where(restart, 0, score) + 2 * by_word[sample.words])
    return jnp.concatenate([shares[..., :half] * side, shares[..., :half] * (1 - side)], axis=-1)


def _merger(sample: _Sample, fit: _Fit, active: Array) -> Float[Array, "part part"]:
    """Return the matrix that merges the best pair of parts in the responsibilities.

    The best pair is the one whose merger gives the highest marginal likelihood. The last active
    part moves into the index that the merger frees.
    """

    def log_evidence(moments: Moments, word_counts: Array, uses: Array) -> Array:
        of_words = gammaln(word_counts + sample.beta[:, 0]).sum(axis=-1)
        of_words -= gammaln(moments.count + sample.beta.sum())
        return sample.parts.log_evidence(moments) + of_words + gammaln(uses + sample.alpha).sum(-1)

    # Append an empty part. Merging with it gives each part's own marginal likelihood.
    own = fit.moments, fit.word_counts.T, fit.category_counts.T
    partners = jax.tree.map(lambda leaf: jnp.concatenate([leaf, 0 * leaf[:1]]), own)
    moments, word_counts, uses = take(own, (slice(None), None))
    joined = log_evidence(moments.plus(partners[0]), word_counts + partners[1], uses + partners[2])
    gains = joined[:, :-1] - joined[:, -1:] - joined[:, -1]
    parts = jnp.arange(len(gains))
    allowed = (parts[:, None] < parts) & (parts < active)
    kept, gone = jnp.divmod(jnp.where(allowed, gains, -jnp.inf).argmax(), len(parts))
    targets = jnp.where(parts == gone, kept, jnp.where(parts == active - 1, gone, parts))
    return jax.nn.one_hot(targets, len(parts))
