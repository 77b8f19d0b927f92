"""Draw every feature's part at once, given all the sites."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.problem import Problem
from sharedparts.inference.statistics import Statistics
from sharedparts.inference.sweep import Move, State
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.variates import pick, relative_weights
from sharedparts.model.places import Elliptical

# An accelerator takes the features in tiles of at most this many feature × part entries.
_TILE_ENTRIES, _CPU_TILE_ENTRIES = 2**25, 2**15
_KERNEL_TILE = 32

Features = tuple[Array, ...]  # The mixture's, and then current parts and uniform numbers.
Weights = Callable[[Features], Float[Array, " part"]]
Assigned = tuple[Int[Array, " feature"], Statistics]


def assign_in_parallel(mesh: Mesh | None = None) -> Move:
    """`mesh` has the devices among which to share out the features."""
    return Move("assign in parallel", ("assignments",), partial(_update, mesh))


def _update(
    mesh: Mesh | None, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    corpus, uniforms = problem.corpus, streams.uniform(key, state.assignments.shape)
    mixture = problem.mixture(state.draw)
    features = *mixture.features(corpus), state.assignments, uniforms
    assign = partial(_assign_and_count, problem.structure.conjugate)
    assignments, statistics = (
        assign(mixture, features) if mesh is None else _on_mesh(mesh, assign, mixture, features)
    )
    return state._replace(assignments=assignments, statistics=statistics), 1.0


def _assign_and_count(current_is_likely: bool, mixture: Mixture, features: Features) -> Assigned:
    log_joints, num_parts = mixture.log_joints(), mixture.num_parts

    def weights(feature: Features) -> Float[Array, " part"]:
        seen, position, image, current, _ = feature
        logs = log_joints(seen, position, image)
        # After a flip, say, the current part may be hopeless, and so no yardstick for the others.
        return relative_weights(logs, read(logs, current) if current_is_likely else logs.max())

    on_cpu = partial(_in_one_kernel, weights, num_parts)
    if mixture.looks or not all(
        isinstance(x, Elliptical) or x.is_elementwise for x in mixture.places
    ):
        on_cpu = partial(in_tiles, weights, _CPU_TILE_ENTRIES // mixture.width)
    assignments = jax.lax.platform_dependent(
        features, cpu=on_cpu, default=partial(in_tiles, weights, _TILE_ENTRIES // mixture.width)
    )
    seen, positions, images, _, _ = features
    return assignments, Statistics.of(mixture, seen, positions, images, assignments)


def in_tiles(weights: Weights, size: int, features: Features) -> Int[Array, " feature"]:
    return jax.lax.map(lambda one: pick(weights(one), one[-1]), features, batch_size=max(size, 1))


def _in_one_kernel(weights: Weights, num_parts: int, features: Features) -> Array:
    """A tile's weights are computed in vectors of parts, and its choices in vectors of features."""
    uniforms = features[-1]
    size = min(_KERNEL_TILE, len(uniforms))

    def visit_tile(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        assignments, table = state
        # The last tile overlaps the one before, and repeats some of its choices.
        first = jnp.minimum(index * size, len(uniforms) - size)
        table = jax.lax.fori_loop(
            0, size, lambda row, rows: write(rows, row, weights(read(features, first + row))), table
        )
        chosen = jax.vmap(pick)(table, jax.lax.dynamic_slice_in_dim(uniforms, first, size))
        return jax.lax.dynamic_update_slice_in_dim(assignments, chosen, first, 0), table

    empty = jnp.zeros(len(uniforms), jnp.int32), jnp.zeros((size, num_parts))
    num_tiles = -(-len(uniforms) // size)
    return as_one_kernel(lambda: jax.lax.fori_loop(0, num_tiles, visit_tile, empty)[0])


def _on_mesh(
    mesh: Mesh,
    assign: Callable[[Mixture, Features], Assigned],
    mixture: Mixture,
    features: Features,
) -> Assigned:
    """Each device takes an equal stretch of the corpus, and their statistics are summed."""
    axes, count = mesh.axis_names, len(features[0])
    # Without explicit axis types, the rest of the sweep need not know about the mesh.
    mesh = Mesh(mesh.devices, axes)
    fills = 0, 0, len(mixture.categories), 0, 0
    features = tuple(
        jnp.concatenate(
            [array, jnp.full((-count % mesh.size, *array.shape[1:]), fill, array.dtype)]
        )
        for array, fill in zip(features, fills, strict=True)
    )

    def on_device(mixture: Mixture, features: Features) -> Assigned:
        mine = read(
            tuple(array.reshape(mesh.size, -1, *array.shape[1:]) for array in features),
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
