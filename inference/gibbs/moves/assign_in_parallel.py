"""The assignment move of `BlockedGibbs`, which draws the parts of all features at once.

Given the sites, the assignments are independent. A feature chooses each part with a probability
proportional to the part's weight times the feature's density under that part. With many parts, it
chooses only among a shortlist of them (see shortlists.py).

The features are processed in *tiles*, or consecutive slices, so that the whole features × parts
table is never stored. In this file, a *kernel* is one fused piece of code that XLA compiles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.gibbs.moves.shortlists import Shortlists, categories_of, listed
from sharedparts.inference.problem import Problem
from sharedparts.inference.shards import Shard
from sharedparts.inference.sweep import Move, State
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import overrelaxation, streams
from sharedparts.model.numerics.compilation import SMALL
from sharedparts.model.numerics.loops import as_one_kernel, gather, read, write
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.variates import (
    capped_exp,
    log_ratios,
    pick,
    pick_by_totals,
    pick_each,
)
from sharedparts.model.rows import Rows
from sharedparts.model.tabulation import Tabulated

# The most feature × part entries per tile, on an accelerator and on a CPU.
_TILE_ENTRIES, _CPU_TILE_ENTRIES = 2**25, 2**15
_KERNEL_TILE, _MOST_UNROLLED_PARTS, _MOST_OVERRELAXED_PARTS = 64, 256, 64
# If the number of choices per feature is in this range, the log weights are exponentiated for a
# whole tile at once. Doing it feature by feature lengthens a chain of dependent instructions that
# the processor must wait for. Outside the range, feature by feature is the faster way.
_EXPONENTIATED_BY_TILE = range(16, 65)


class Feature(NamedTuple):
    """The inputs for reassigning one feature, or many if the fields have a leading axis.

    Attributes:
        appearance: The feature's word or descriptor.
        point: Its position, followed by any marks.
        image: The index of its image.
        part: Its current part.
        uniform: The uniform random number that determines its choice.
        block: The block on its shortlist, if features choose from shortlists.
    """

    appearance: Array
    point: Array
    image: Array
    part: Array
    uniform: Array
    block: Any = None


LogWeights = Callable[[Feature], Float[Array, " choice"]]


def is_current_likely(problem: Problem) -> bool:
    """Whether weights may be taken relative to the current part's, to save finding the largest.

    That is unsafe after a discrete site such as a flip has been drawn with z summed out, because
    the current part may then have a negligible probability.
    """
    return all(step.kind != "discrete" for step in problem.structure.steps)


def _update(
    overrelaxes: bool, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    mixture, lists = problem.mixture(state.draw), Shortlists.of(problem, state.draw)
    current_is_likely = is_current_likely(problem)

    def assign(shard: Shard) -> Int[Array, " feature"]:
        parts = shard.own(state.assignments)
        uniforms = streams.uniform(key, parts.shape, first=shard.first)
        features = Feature(*mixture.features(shard.corpus), parts, uniforms)
        if lists is None:
            chosen = _from_all(mixture, current_is_likely, overrelaxes, features)
        else:
            categories = categories_of(mixture.categories, features.image)
            blocks = lists.blocks(key, categories, parts, shard.first)
            entries = _from_shortlists(mixture, lists, features._replace(block=blocks))
            chosen = lists.part(categories, blocks, entries)
        return shard.joined(chosen, below=mixture.num_parts)

    assignments = problem.shards.map(assign)
    statistics = problem.statistics(state.draw, assignments)
    return state._replace(assignments=assignments, statistics=statistics), 1.0


assign_in_parallel = Move("assign in parallel", ("assignments",), partial(_update, False))
assign_overrelaxed = Move("overrelaxed assignment", ("assignments",), partial(_update, True))


def _from_all(
    mixture: Mixture, current_is_likely: bool, overrelaxes: bool, features: Feature
) -> Array:
    """Draw each feature's part from among all parts."""
    log_joints = mixture.log_joints()

    def log_weights(feature: Feature) -> Float[Array, " part"]:
        logs = log_joints(*feature[:3])
        return log_ratios(logs, read(logs, feature.part) if current_is_likely else logs.max())

    is_small = mixture.is_arithmetic and mixture.num_parts <= _MOST_UNROLLED_PARTS
    overrelaxes &= mixture.num_parts <= _MOST_OVERRELAXED_PARTS
    return _choose(log_weights, mixture.width, is_small, features, overrelaxes)


def _from_shortlists(mixture: Mixture, lists: Shortlists, features: Feature) -> Array:
    """Draw one entry of each feature's shortlist."""
    _, num_blocks, size = lists.factors.shape
    log_joints, of_listed = mixture.log_joints(), _listed_log_joints(mixture, lists)
    log_factors = jnp.log(lists.factors).reshape(-1, size)

    def log_weights(feature: Feature) -> Float[Array, " entry"]:
        category = read(mixture.categories, feature.image)
        logs = of_listed(feature) + read(log_factors, category * num_blocks + feature.block)
        return log_ratios(logs, read(log_joints(*feature[:3]), feature.part))

    is_small = mixture.is_arithmetic
    width = size if is_small else mixture.width
    return _choose(log_weights, width, is_small, features)


def _listed_log_joints(mixture: Mixture, lists: Shortlists) -> LogWeights:
    """Return a function from a feature to the log joint density of each part on its list.

    Picking entries out of an array costs more than the arithmetic. So the tables of the weights
    and of the positions are first put in each category's order, in which a list is two slices.
    """

    def in_order(table: Rows) -> Rows:
        by_image = table.owner == "image"
        order = lists.order[mixture.categories] if by_image else lists.order

        def ordered(values: Array) -> Array:
            return jax.vmap(gather)(
                jnp.broadcast_to(values, (len(order), *values.shape[1:])), order
            )

        return Rows(jax.tree.map(ordered, table.values), "image" if by_image else "category")

    log_weights = in_order(jax.tree.map(safe_log, mixture.shares()))
    of_words, of_marks = mixture.appearance.density(), mixture.mark_log_densities()
    densities = [family.density() for family in mixture.position_families]
    # The positions' tables can be reordered only if a single family covers all the parts.
    tabulated = (
        densities[0] if len(densities) == 1 and isinstance(densities[0], Tabulated) else None
    )
    tables = [in_order(table) for table in tabulated.tables] if tabulated else []

    def log_joints(feature: Feature) -> Float[Array, " entry"]:
        image, category = feature.image, read(mixture.categories, feature.image)
        position = feature.point[: len(feature.point) - len(mixture.marks)]
        rows = [table.at(image, category) for table in (log_weights, *tables)]
        parts, found, *entries = listed([read(lists.order, category), *rows], feature.block)
        # XLA merges the lookup with this arithmetic, so that it computes only the listed entries.
        others = sum(of_marks(feature.point, image), of_words(feature.appearance, image, category))
        if tabulated:
            found += tabulated.of_parts(position, entries, len(parts))
        else:
            others += jnp.concatenate([each(position, image, category, None) for each in densities])
        return found + gather(others, parts)

    return log_joints


def _choose(
    log_weights: LogWeights,
    width: int,
    fits_one_kernel: bool,
    features: Feature,
    overrelaxes: bool = False,
) -> Array:
    """Draw one index per feature in proportion to its weights, by the best loop for the device."""
    on_cpu = partial(in_tiles, log_weights, overrelaxes, _CPU_TILE_ENTRIES // width)
    return jax.lax.platform_dependent(
        features,
        cpu=partial(_in_one_kernel, log_weights, overrelaxes) if fits_one_kernel else on_cpu,
        default=partial(in_tiles, log_weights, overrelaxes, _TILE_ENTRIES // width),
    )


def in_tiles(log_weights: LogWeights, overrelaxes: bool, size: int, features: Feature) -> Array:
    """Draw one index per feature in proportion to its weights, vectorised over `size` features."""

    def choose(feature: Feature) -> Array:
        weights = capped_exp(log_weights(feature))
        if overrelaxes:
            return overrelaxation.choices(weights[None], feature.part, feature.uniform)[0]
        way = pick if len(weights) <= _MOST_UNROLLED_PARTS else pick_by_totals
        return way(weights, feature.uniform)

    return jax.lax.map(choose, features, batch_size=max(size, 1))


def _in_one_kernel(log_weights: LogWeights, overrelaxes: bool, features: Feature) -> Array:
    """Do the work of `in_tiles` in one fused loop, for a CPU.

    Within a tile, the weights are vectorised over parts and the choices are vectorised over
    features.
    """
    uniforms, like = features.uniform, jax.eval_shape(lambda: log_weights(read(features, 0)))
    size, by_tile = min(_KERNEL_TILE, len(uniforms)), like.size in _EXPONENTIATED_BY_TILE

    def visit_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        assignments, table = state
        # The last tile overlaps the one before, and repeats some of its choices.
        first = jnp.minimum(index * size, len(uniforms) - size)

        def fill(row: Array, rows: Array) -> Array:
            logs = log_weights(read(features, first + row))
            return write(rows, row, logs if by_tile else capped_exp(logs))

        # Unrolling saves 5% of a sweep, which repays the extra compilation on a large corpus.
        table = jax.lax.fori_loop(0, size, fill, table, unroll=2 if len(uniforms) > SMALL else 1)
        table = capped_exp(table) if by_tile else table
        levels = jax.lax.dynamic_slice_in_dim(uniforms, first, size)
        if overrelaxes:
            current = jax.lax.dynamic_slice_in_dim(features.part, first, size)
            chosen = overrelaxation.choices(table, current, levels)
        else:
            chosen = pick_each(table, levels)
        return jax.lax.dynamic_update_slice_in_dim(assignments, chosen, first, 0), table

    table = jnp.zeros((size, *like.shape), like.dtype)
    empty, num_tiles = (jnp.zeros(len(uniforms), jnp.int32), table), -(-len(uniforms) // size)
    return as_one_kernel(lambda: jax.lax.fori_loop(0, num_tiles, visit_tile, empty)[0])
