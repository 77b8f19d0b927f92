"""The loop that reassigns each feature in turn, for both collapsed samplers.

The part weights θ and the word probabilities φ are integrated out. With a feature removed from all
counts, the conditional distribution of its part z is eq. (7) of Sudderth et al. (2005)::

    p(z = j | rest) ∝ (n_oj + α) (n_jw + β) / (n_j + Fβ) p_j(x)

Here n_oj counts the features of group o in part j, n_jw counts the occurrences of the feature's
word w in part j, and n_j counts all features in part j. F is the number of words, and α and β are
the Dirichlet concentrations. p_j(x) is part j's predictive density at the feature's position. The
two samplers differ in p_j, so each supplies it through a `Tracker`.

A *group* is the set of images that share part weights: a category, or a single image in LDA. A
*bank* is one set of parts: the shared model has one, and the unshared model one per category.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from sharedparts.inference.conditionals import weight_counts
from sharedparts.inference.gibbs.moves.shortlists import Shortlists, listed
from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import State
from sharedparts.model.numerics.families import StudentT
from sharedparts.model.numerics.loops import (
    as_one_kernel,
    gather,
    increment,
    kernel_loop,
    read,
    unsigned,
    write,
)
from sharedparts.model.numerics.moments import Moments, powers
from sharedparts.model.numerics.plane import Gaussian, Vector
from sharedparts.model.numerics.variates import pick, relative_weights

# Up to this many parts, the whole pass is compiled as one fused loop. With more, XLA calls library
# code for the sums over parts, and the overhead of separate calls hardly matters.
_MOST_PARTS_IN_ONE_KERNEL = 2048
# With many parts, a category takes hundreds of sweeps to empty the parts that it does not need. To
# speed that up, α is multiplied by this factor during the warm-up when shortlists are in use. The
# last sweeps of the warm-up use the model's own α, so that the chain has settled before its first
# draw.
_WARM_UP_ALPHA, _SETTLING_SWEEPS = 0.1, 25


class _Counts(NamedTuple):
    """The counts in the conditional of z, while one image's features are being reassigned.

    Attributes:
        words: n_jw, the count of each word in each part, as one flat array.
        in_group: n_oj, the number of features of this image's group in each part.
        in_part: n_j, the total number of features in each part.
        shares: (n_oj + α) / (n_j + Fβ), which is cached because a reassignment changes it for only
            two parts. With shortlists, it is stored in the category's order of the parts.
    """

    words: Array
    in_group: Float[Array, " part"]
    in_part: Float[Array, " part"]
    shares: Float[Array, " part"]


class Tracker:
    """The interface through which a sampler maintains the position densities p_j(x).

    For each image, the pass calls `open`, then `remove`, `weights` and `add` for each feature, and
    finally `close`. `shared` is the tracker's cache for the whole corpus, and `local` is its cache
    for the current image. This base class does nothing, which suits a model without positions.
    """

    def open(self, shared: Any, image: Array) -> Any:
        """Return the local cache with which to begin an image."""

    def remove(self, local: Any, point: Vector, part: Array) -> Any:
        """Return the local cache after a feature at `point` has left `part`."""
        return local

    def weights(self, local: Any, point: Vector, current: Array, block: Array | None) -> ArrayLike:
        """Return p_j(x) up to a constant factor, for every part j.

        If `block` is given, return it only for the parts on the shortlist with that block.
        """
        return 1.0

    def add(self, local: Any, point: Vector, part: Array) -> Any:
        """Return the local cache after a feature at `point` has joined `part`."""
        return local

    def close(self, shared: Any, local: Any, image: Array, image_parts: Moments) -> Any:
        """Return the shared cache, updated with the image's new moments `image_parts`."""


def density_weights(
    densities: Gaussian | StudentT, point: Vector, current: Array, on_list: Gaussian | None = None
) -> Float[Array, " part"]:
    """Return each part's density at the point, relative to that of the `current` part.

    If `on_list` holds the distributions of a shortlist, only those are evaluated.
    """
    own = read(densities, current).log_density(point)
    return relative_weights((on_list or densities).log_density(point), own)


def collapsed_pass(
    uniforms: Float[Array, " feature"],
    problem: Problem,
    state: State,
    tracker: Tracker,
    shared: Any,
    shortlists: Shortlists | None = None,
    blocks: Int[Array, " feature"] | None = None,
) -> tuple[State, Any]:
    """Redraw the part of each feature in turn, from its collapsed conditional.

    Shortlists are made from a draw of θ, so integrating θ out while using them would bias the
    chain. It is integrated out only during the warm-up, because that halves the warm-up needed.
    Afterwards, the drawn θ takes the place of n_oj + α.

    Args:
        uniforms: One uniform random number per feature, which chooses its part.
        problem: The model and its data.
        state: The chain's current state.
        tracker: The source of the position densities.
        shared: The tracker's initial cache for the whole corpus.
        shortlists: The lists of candidate parts, or None to consider all parts.
        blocks: With shortlists, the block on each feature's list.

    Returns:
        The state with new assignments and statistics, and the tracker's final cache.
    """
    corpus, num_parts = problem.corpus, problem.num_parts
    assignments, statistics = state.assignments, state.statistics
    parameters = problem.parameters(state.draw)
    alphas, betas = problem.priors.concentrations(parameters)
    # If the model fixes θ or φ, its value replaces the concentration and the counts are ignored.
    # That is the limit of an infinitely strong prior.
    free_weights, free_words = map(problem.structure.samples, ("part_weights", "word_probs"))
    alphas = alphas if free_weights else parameters.part_weights
    betas = betas if free_words else parameters.word_probs.mT
    # Whether the counts n_oj enter the conditional.
    counts_weights: Any = free_weights
    if shortlists is None:  # A loop over all parts is quicker with a full table.
        betas = jnp.broadcast_to(betas, statistics.word_counts.shape)
    else:
        alphas *= jnp.where(jnp.less(state.iteration, -_SETTLING_SWEEPS), _WARM_UP_ALPHA, 1)
        alphas = jnp.where(state.adapting, alphas, parameters.part_weights)
        counts_weights &= state.adapting
    beta_rows, beta_sums = betas.reshape(-1, betas.shape[-1]), betas.sum(axis=1)
    anchors = Vector.of(statistics.anchors)
    image_bank, image_group = problem.image_bank, problem.image_group
    small = num_parts <= _MOST_PARTS_IN_ONE_KERNEL
    loop: Any = kernel_loop if small else jax.lax.fori_loop

    def visit_image(image: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        updated, word_counts, group_counts, bank_counts, all_sums, shared = state
        bank, group = read(image_bank, image), read(image_group, image)
        alpha, beta_sum, anchor = read(alphas, group), read(beta_sums, bank), read(anchors, image)
        lists = shortlists and read(shortlists, group)

        def share(in_group: Array, in_part: Array, alpha: Array, beta_sum: Array) -> Array:
            """Return (n_oj + α) / (n_j + Fβ), which depends on neither word nor position."""
            return (counts_weights * in_group + alpha) / (in_part + beta_sum if free_words else 1)

        def visit_feature(feature: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            updated, counts, sums, local = state
            word = bank * corpus.num_words + read(corpus.words, feature)
            row = word * num_parts
            point, old = Vector.of(read(corpus.positions, feature)), read(assignments, feature)

            def counted(counts: _Counts, part: Array, change: int) -> _Counts:
                in_group, in_part = (increment(x, part, change) for x in counts[1:3])
                rank = part if lists is None else read(lists.ranks, part)
                new = share(*read((in_group, in_part, alpha, beta_sum), part))
                words = increment(counts.words, row + part, change)
                return _Counts(words, in_group, in_part, write(counts.shares, rank, new))

            counts, local = counted(counts, old, -1), tracker.remove(local, point, old)
            of_word = read(beta_rows, word)
            if free_words:
                of_word += jax.lax.dynamic_slice_in_dim(counts.words, unsigned(row), num_parts)
            block, uniform = read((blocks, uniforms), feature)
            of_position = tracker.weights(local, point, old, block)
            if lists is None or block is None:
                choice = pick(counts.shares * of_word * of_position, uniform)
            else:
                parts, shares = listed((lists.order, counts.shares), block)
                weights = read(lists.factors, block) * shares * gather(of_word, parts) * of_position
                choice = read(parts, pick(weights, uniform))
            updated = write(updated, feature, choice)
            # Read the choice back from the array. Otherwise XLA would recompute it in every
            # operation that uses it.
            new = read(updated, feature)
            sums = increment(sums, new, powers(point - read(anchor, new)))
            return updated, counted(counts, new, 1), sums, tracker.add(local, point, new)

        totals = read(group_counts, group), read(bank_counts, bank)
        shares = share(*totals, alpha, beta_sum)
        counts = _Counts(word_counts, *totals, shares if lists is None else shares[lists.order])
        updated, (word_counts, in_group, in_part, _), sums, local = loop(
            read(corpus.offsets, image),
            read(corpus.offsets, image + 1),
            visit_feature,
            (updated, counts, jnp.zeros((num_parts, 6)), tracker.open(shared, image)),
        )
        return (
            updated,
            word_counts,
            write(group_counts, group, in_group),
            write(bank_counts, bank, in_part),
            write(all_sums, image, sums),
            tracker.close(shared, local, image, Moments.of_sums(sums, anchor)),
        )

    start = (
        jnp.zeros_like(assignments),
        statistics.word_counts.ravel(),
        weight_counts(problem, statistics),
        statistics.word_counts.sum(axis=1),
        jnp.zeros((corpus.num_images, num_parts, 6)),
        shared,
    )

    def run() -> tuple[Any, ...]:
        return loop(jnp.int32(0), jnp.int32(corpus.num_images), visit_image, start)

    updated, word_counts, _, _, sums, shared = as_one_kernel(run) if small else run()
    word_counts = word_counts.reshape(statistics.word_counts.shape)
    statistics = Statistics(word_counts, sums, statistics.anchors)
    return state._replace(assignments=updated, statistics=statistics), shared
