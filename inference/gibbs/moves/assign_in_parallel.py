"""Draw every feature's part at once, given all the sites."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.conditionals import gaussians_of
from sharedparts.inference.gibbs.moves.shortlists import Shortlists, gather
from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import Move, State
from sharedparts.model.call import Draw
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.plane import Gaussian, Vector, take
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.numerics.variates import pick, pick_by_totals, relative_weights
from sharedparts.model.places import Elliptical

# An accelerator takes the features in tiles of at most this many feature × part entries.
_TILE_ENTRIES, _CPU_TILE_ENTRIES = 2**25, 2**15
_KERNEL_TILE, _MOST_UNROLLED_PARTS = 32, 256


class Chances(NamedTuple):
    """Of one feature or many: what decides the next part. `block` names its shortlist."""

    seen: Array
    position: Array
    image: Array
    part: Array
    uniform: Array
    block: Array | None


Weights = Callable[[Chances], Float[Array, " choice"]]
Assigned = tuple[Int[Array, " feature"], Statistics]


def assign_in_parallel(mesh: Mesh | None = None) -> Move:
    """`mesh` has the devices among which to share out the features."""
    return Move("assign in parallel", ("assignments",), partial(_update, mesh))


def _update(
    mesh: Mesh | None, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    shortlists = Shortlists.draw(key, problem, state)
    uniforms = streams.uniform(key, state.assignments.shape)
    mixture = problem.mixture(state.draw)
    blocks = shortlists and shortlists.blocks
    features = Chances(*mixture.features(problem.corpus), state.assignments, uniforms, blocks)
    if shortlists is None:
        choose = partial(_from_all, mixture, problem.structure.conjugate)
    else:
        choose = partial(_from_shortlists, problem, state.draw, shortlists)

    def assign(features: Chances) -> Assigned:
        assignments = choose(features)
        return assignments, Statistics.of(mixture, *features[:3], assignments)

    assignments, statistics = (
        assign(features) if mesh is None else _on_mesh(mesh, assign, features, len(problem.corpus))
    )
    return state._replace(assignments=assignments, statistics=statistics), 1.0


def _from_all(mixture: Mixture, current_is_likely: bool, features: Chances) -> Array:
    log_joints = mixture.log_joints()

    def weights(feature: Chances) -> Float[Array, " part"]:
        logs = log_joints(*feature[:3])
        # After a flip, say, the current part may be hopeless, and so no yardstick for the others.
        return relative_weights(logs, read(logs, feature.part) if current_is_likely else logs.max())

    families = *mixture.places, *(x for mark in mixture.marks for x in mark.families)
    is_plain = all(isinstance(x, Elliptical) or x.is_elementwise for x in families)
    is_small = is_plain and not mixture.looks and mixture.num_parts <= _MOST_UNROLLED_PARTS
    return _choose(weights, mixture.width, is_small, features)


def _from_shortlists(problem: Problem, draw: Draw, lists: Shortlists, features: Chances) -> Array:
    """All but φ is first laid out list by list, so that a feature reads its own as vectors."""
    parameters, categories = problem.parameters(draw), problem.corpus.category_index
    log_words = safe_log(parameters.word_probs[0]).T
    places = Gaussian.of(*take(gaussians_of(parameters)["part"], 0))
    _, num_blocks, size = lists.parts.shape
    table = lists.parts, lists.weights(parameters.part_weights), take(places, lists.parts)
    table = jax.tree.map(lambda x: x.reshape(-1, size), table)
    if (references := parameters.reference) is not None:
        features = features._replace(position=features.position - references[features.image])

    def weights(feature: Chances) -> Float[Array, " entry"]:
        category, point = read(categories, feature.image), Vector.of(feature.position)
        of_word = read(log_words, feature.seen)
        parts, shares, listed = read(table, category * num_blocks + feature.block)
        own = read(places, feature.part).log_density(point) + read(of_word, feature.part)
        return shares * relative_weights(listed.log_density(point) + gather(of_word, parts), own)

    entries = _choose(weights, size, True, features)
    return lists.parts[categories[features.image], features.block, entries]


def _choose(weights: Weights, width: int, fits_one_kernel: bool, features: Chances) -> Array:
    on_cpu = partial(in_tiles, weights, _CPU_TILE_ENTRIES // width)
    return jax.lax.platform_dependent(
        features,
        cpu=partial(_in_one_kernel, weights) if fits_one_kernel else on_cpu,
        default=partial(in_tiles, weights, _TILE_ENTRIES // width),
    )


def in_tiles(weights: Weights, size: int, features: Chances) -> Int[Array, " feature"]:
    def choose(feature: Chances) -> Array:
        found = weights(feature)
        way = pick if len(found) <= _MOST_UNROLLED_PARTS else pick_by_totals
        return way(found, feature.uniform)

    return jax.lax.map(choose, features, batch_size=max(size, 1))


def _in_one_kernel(weights: Weights, features: Chances) -> Array:
    """A tile's weights are computed in vectors of parts, and its choices in vectors of features."""
    uniforms, like = features.uniform, jax.eval_shape(lambda: weights(read(features, 0)))
    size = min(_KERNEL_TILE, len(uniforms))

    def visit_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        assignments, table = state
        # The last tile overlaps the one before, and repeats some of its choices.
        first = jnp.minimum(index * size, len(uniforms) - size)
        table = jax.lax.fori_loop(
            0, size, lambda row, rows: write(rows, row, weights(read(features, first + row))), table
        )
        levels = jax.lax.dynamic_slice_in_dim(uniforms, first, size)
        chosen = jax.vmap(pick)(table, levels)
        return jax.lax.dynamic_update_slice_in_dim(assignments, chosen, first, 0), table

    table = jnp.zeros((size, *like.shape), like.dtype)
    empty, num_tiles = (jnp.zeros(len(uniforms), jnp.int32), table), -(-len(uniforms) // size)
    return as_one_kernel(lambda: jax.lax.fori_loop(0, num_tiles, visit_tile, empty)[0])


def _on_mesh(
    mesh: Mesh, assign: Callable[[Chances], Assigned], features: Chances, num_images: int
) -> Assigned:
    """Each device takes an equal stretch of the corpus, and their statistics are summed."""
    axes, count = mesh.axis_names, len(features[0])
    # Without explicit axis types, the rest of the sweep need not know about the mesh.
    mesh = Mesh(mesh.devices, axes)
    padded = jax.tree.map(
        lambda x: jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)), features
    )
    features = padded._replace(image=padded.image.at[count:].set(num_images))

    def on_device(features: Chances) -> Assigned:
        mine = read(
            jax.tree.map(lambda x: x.reshape(mesh.size, -1, *x.shape[1:]), features),
            jax.lax.axis_index(axes),
        )
        assignments, own = assign(mine)
        statistics = own.map_sums(lambda sums: jax.lax.psum(sums, axes))
        return jax.lax.all_gather(assignments, axes, tiled=True), statistics

    # Sharded inputs would make XLA shard the kernels that produce them too, which it cannot.
    whole = PartitionSpec()
    assignments, statistics = jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(features)
    return assignments[:count], statistics
