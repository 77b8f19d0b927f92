"""Draw every feature's part at once, given all the sites."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.gibbs.moves.neighbours import Neighbours, Window
from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import Move, State
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.variates import pick, pick_by_totals, relative_weights
from sharedparts.model.places import Elliptical

# An accelerator takes the features in tiles of at most this many feature × part entries.
_TILE_ENTRIES, _CPU_TILE_ENTRIES = 2**25, 2**15
_KERNEL_TILE, _MOST_UNROLLED_PARTS = 32, 256


class Chances(NamedTuple):
    """Of one feature or many: what decides the next part. `start` is that of its `Neighbours`."""

    seen: Array
    position: Array
    image: Array
    part: Array
    uniform: Array
    start: Array | None


Weights = Callable[[Chances], tuple[Float[Array, " part"], Array]]  # And the first of these parts.
Assigned = tuple[Int[Array, " feature"], Statistics]


def assign_in_parallel(mesh: Mesh | None = None) -> Move:
    """`mesh` has the devices among which to share out the features."""
    return Move("assign in parallel", ("assignments",), partial(_update, mesh))


def _update(
    mesh: Mesh | None, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    near = Neighbours.of(key, problem, state)
    uniforms = streams.uniform(key, state.assignments.shape)
    problem, inside = near.enter(problem, state) if near else (problem, state)
    mixture = problem.mixture(inside.draw)
    features = Chances(
        *mixture.features(problem.corpus), inside.assignments, uniforms, near and near.starts
    )
    assign = partial(_assign_and_count, problem.structure.conjugate)
    assignments, statistics = (
        assign(mixture, features) if mesh is None else _on_mesh(mesh, assign, mixture, features)
    )
    inside = inside._replace(assignments=assignments, statistics=statistics)
    return near.leave(inside, state) if near else inside, 1.0


def _assign_and_count(current_is_likely: bool, mixture: Mixture, features: Chances) -> Assigned:
    log_joints = mixture.log_joints()

    def weights(feature: Chances) -> tuple[Float[Array, " part"], Array]:
        window = Window.at(feature.start, mixture.num_parts)
        logs = log_joints(*feature[:3], None if feature.start is None else window.cut)
        # After a flip, say, the current part may be hopeless, and so no yardstick for the others.
        yardstick = read(logs, feature.part - window.first) if current_is_likely else logs.max()
        found = jnp.where(window.allowed, relative_weights(logs, yardstick), 0)
        return found, jnp.int32(window.first)

    is_plain = all(isinstance(x, Elliptical) or x.is_elementwise for x in mixture.places)
    is_short = features.start is not None or mixture.num_parts <= _MOST_UNROLLED_PARTS
    on_cpu = partial(_in_one_kernel, weights)
    if mixture.looks or not (is_plain and is_short):
        on_cpu = partial(in_tiles, weights, _CPU_TILE_ENTRIES // mixture.width)
    assignments = jax.lax.platform_dependent(
        features, cpu=on_cpu, default=partial(in_tiles, weights, _TILE_ENTRIES // mixture.width)
    )
    return assignments, Statistics.of(mixture, *features[:3], assignments)


def in_tiles(weights: Weights, size: int, features: Chances) -> Int[Array, " feature"]:
    def choose(feature: Chances) -> Array:
        found, first = weights(feature)
        way = pick if len(found) <= _MOST_UNROLLED_PARTS else pick_by_totals
        return first + way(found, feature.uniform)

    return jax.lax.map(choose, features, batch_size=max(size, 1))


def _in_one_kernel(weights: Weights, features: Chances) -> Array:
    """A tile's weights are computed in vectors of parts, and its choices in vectors of features."""
    uniforms, like = features.uniform, jax.eval_shape(lambda: weights(read(features, 0)))
    size = min(_KERNEL_TILE, len(uniforms))

    def visit_tile(index: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        assignments, table = state
        # The last tile overlaps the one before, and repeats some of its choices.
        first = jnp.minimum(index * size, len(uniforms) - size)
        table = jax.lax.fori_loop(
            0, size, lambda row, rows: write(rows, row, weights(read(features, first + row))), table
        )
        levels = jax.lax.dynamic_slice_in_dim(uniforms, first, size)
        chosen = jax.vmap(pick)(table[0], levels) + table[1]
        return jax.lax.dynamic_update_slice_in_dim(assignments, chosen, first, 0), table

    table = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), like)
    empty, num_tiles = (jnp.zeros(len(uniforms), jnp.int32), table), -(-len(uniforms) // size)
    return as_one_kernel(lambda: jax.lax.fori_loop(0, num_tiles, visit_tile, empty)[0])


def _on_mesh(
    mesh: Mesh,
    assign: Callable[[Mixture, Chances], Assigned],
    mixture: Mixture,
    features: Chances,
) -> Assigned:
    """Each device takes an equal stretch of the corpus, and their statistics are summed."""
    axes, count = mesh.axis_names, len(features[0])
    # Without explicit axis types, the rest of the sweep need not know about the mesh.
    mesh = Mesh(mesh.devices, axes)
    padded = jax.tree.map(
        lambda x: jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1)), features
    )
    features = padded._replace(image=padded.image.at[count:].set(len(mixture.categories)))

    def on_device(mixture: Mixture, features: Chances) -> Assigned:
        mine = read(
            jax.tree.map(lambda x: x.reshape(mesh.size, -1, *x.shape[1:]), features),
            jax.lax.axis_index(axes),
        )
        assignments, own = assign(mixture, mine)
        summed = jax.lax.psum(own, axes)
        statistics = summed._replace(anchors=own.anchors, look_anchors=own.look_anchors)
        return jax.lax.all_gather(assignments, axes, tiled=True), statistics

    # Sharded inputs would make XLA shard the kernels that produce them too, which it cannot.
    whole = PartitionSpec()
    assignments, statistics = jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(mixture, features)
    return assignments[:count], statistics
