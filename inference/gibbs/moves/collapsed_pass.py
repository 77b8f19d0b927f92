"""One pass over the features with θ and φ collapsed, for both collapsed samplers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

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

# With more parts, XLA's library code takes over the sums across parts. Dispatch is minor by then.
_MOST_PARTS_IN_ONE_KERNEL = 2048
# With many parts, categories take hundreds of sweeps to let go of those that they do not need.
# The warm-up multiplies α by this, to hasten that.
_WARM_UP_ALPHA = 0.1


class _Counts(NamedTuple):
    """The counts of eq. (7) while one image is visited.

    Attributes:
        words: n_jw, as one flat array.
        in_group: n_oj.
        in_part: n_j.
        shares: (n_oj + α) / (n_j + Fβ), which a move changes for only two parts. With shortlists,
            they are in the category's order.
    """

    words: Array
    in_group: Float[Array, " part"]
    in_part: Float[Array, " part"]
    shares: Float[Array, " part"]


class Tracker:
    """How a sampler keeps each part's position density up to date. This one has no positions.

    `shared` is its cache for the whole corpus, and `local` its cache while one image is visited.
    """

    def open(self, shared: Any, image: Array) -> Any:
        """The local cache."""

    def remove(self, local: Any, point: Vector, part: Array) -> Any:
        return local

    def weights(self, local: Any, point: Vector, current: Array, block: Array | None) -> ArrayLike:
        """p_j(x) for every part j, or those of the shortlist with this block, up to a factor."""
        return 1.0

    def add(self, local: Any, point: Vector, part: Array) -> Any:
        return local

    def close(self, shared: Any, local: Any, image: Array, image_parts: Moments) -> Any:
        """The shared cache, given the image's new statistics."""


def density_weights(
    densities: Gaussian | StudentT, point: Vector, current: Array, on_list: Gaussian | None = None
) -> Float[Array, " part"]:
    """Relative to the current part's. Given the densities of a shortlist, only of those."""
    own = read(densities, current).log_density(point)
    return relative_weights((on_list or densities).log_density(point), own)


def collapsed_pass(
    uniforms: Float[Array, " feature"],
    problem: Problem,
    state: State,
    tracker: Tracker,
    shared: Any,
    shortlists: Shortlists | None = None,
    levels: Float[Array, " feature"] | None = None,
) -> tuple[State, Any]:
    """Resample each z in turn ∝ (n_oj + α) (n_jw + β) / (n_j + Fβ) p_j(x), eq. (7).

    Returns the state with new assignments and statistics, and the tracker's shared cache.

    `shortlists` are made from a draw of θ, so integrating θ out would bias the chain. That is done
    only in the warm-up, which it halves. Afterwards the draw takes the place of n_oj + α.
    The uniform `levels` choose each feature's list.
    """
    corpus, num_parts = problem.corpus, problem.num_parts
    assignments, statistics = state.assignments, state.statistics
    parameters = problem.parameters(state.draw)
    alphas, betas = problem.priors.concentrations(parameters)
    # A held θ or φ is the limit of a prior so strong that the counts do not matter.
    free_weights, free_words = map(problem.structure.samples, ("part_weights", "word_probs"))
    alphas = alphas if free_weights else parameters.part_weights
    betas = betas if free_words else parameters.word_probs.mT
    counts_weights: Any = free_weights  # Whether n_oj counts.
    if shortlists is None:  # A loop over all parts is quicker with a full table.
        betas = jnp.broadcast_to(betas, statistics.word_counts.shape)
    else:
        alphas = jnp.where(state.adapting, _WARM_UP_ALPHA * alphas, parameters.part_weights)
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
            """The factors of eq. (7) that depend on neither the word nor the position."""
            return (counts_weights * in_group + alpha) / (in_part + beta_sum if free_words else 1)

        def visit_feature(feature: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            updated, counts, sums, local = state
            word = bank * corpus.num_words + read(corpus.words, feature)
            row = word * num_parts
            point, old = Vector.of(read(corpus.positions, feature)), read(assignments, feature)

            def counted(counts: _Counts, part: Array, change: int) -> _Counts:
                in_group, in_part = (increment(x, part, change) for x in counts[1:3])
                place = part if lists is None else read(lists.ranks, part)
                new = share(*read((in_group, in_part, alpha, beta_sum), part))
                words = increment(counts.words, row + part, change)
                return _Counts(words, in_group, in_part, write(counts.shares, place, new))

            counts, local = counted(counts, old, -1), tracker.remove(local, point, old)
            of_word = read(beta_rows, word)
            if free_words:
                of_word += jax.lax.dynamic_slice_in_dim(counts.words, unsigned(row), num_parts)
            level, uniform = read((levels, uniforms), feature)
            block = (
                None if shortlists is None or level is None else shortlists.block(group, old, level)
            )
            of_place = tracker.weights(local, point, old, block)
            if lists is None or block is None:
                choice = pick(counts.shares * of_word * of_place, uniform)
            else:
                parts, shares = listed((lists.order, counts.shares), block)
                weights = read(lists.factors, block) * shares * gather(of_word, parts) * of_place
                choice = read(parts, pick(weights, uniform))
            updated = write(updated, feature, choice)
            # Read back, or XLA repeats the choice in every operation that uses it.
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
