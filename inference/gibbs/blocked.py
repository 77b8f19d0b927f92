"""The exact blocked sampler: every z at once given the parameters, then the rest given z."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from sharedparts.inference.adapter import GibbsKernel
from sharedparts.inference.conjugate.conditionals import exact_update
from sharedparts.inference.conjugate.families import Moments
from sharedparts.inference.conjugate.problem import Problem
from sharedparts.inference.conjugate.statistics import (
    Statistics,
    expected_places,
    feature_sums,
    summarise,
)
from sharedparts.inference.gibbs.state import GibbsState
from sharedparts.model.call import Draw, Model
from sharedparts.model.mixture import feature_log_joints
from sharedparts.model.numerics import streams
from sharedparts.model.numerics.loops import as_one_kernel, read, write
from sharedparts.model.numerics.variates import pick, relative_weights

# An accelerator takes the features in tiles of at most this many feature × part entries.
_TILE_ENTRIES = 2**25
_CPU_TILE = 32

Features = tuple[Array, ...]  # Words, positions, images, current parts and uniform numbers.


class BlockedGibbs(GibbsKernel):
    """Exact Gibbs sampling with nothing collapsed, so features are independent within a sweep.

    Args:
        model: `shared_parts`, a related model, or a copy with other hyperparameters.
        mesh: Devices, perhaps of several processes, among which to share out the images.
    """

    def __init__(self, model: Model, *, mesh: Mesh | None = None) -> None:
        super().__init__(model)
        self.mesh = mesh

    def step(self, problem: Problem, state: GibbsState) -> GibbsState:
        return step(problem, state, self.mesh)


def step(problem: Problem, state: GibbsState, mesh: Mesh | None = None) -> GibbsState:
    """Draw all assignments. Then draw the parameters, r and the origin."""
    key, sweep_key, draw_key = streams.split(state.rng_key, 3)
    corpus = problem.corpus
    uniforms = streams.uniform(sweep_key, state.assignments.shape)
    features = corpus.words, corpus.positions, corpus.image_index, state.assignments, uniforms
    assign = _assign_and_count if mesh is None else partial(_on_mesh, mesh)
    assignments, (word_counts, sums) = assign(problem, state.draw, features)
    anchors = expected_places(problem, state.draw)
    statistics = Statistics(word_counts, Moments.of_sums(sums, anchors))
    draw = exact_update(draw_key, problem, statistics, state.draw)
    return GibbsState(draw, assignments, None, **summarise(problem, statistics, draw), rng_key=key)


def _assign_and_count(
    problem: Problem, draw: Draw, features: Features
) -> tuple[Int[Array, " feature"], tuple[Array, Array]]:
    log_joints = feature_log_joints(draw, problem.corpus, problem.image_group)

    def weights(feature: Features) -> Float[Array, " part"]:
        word, position, image, current, _ = feature
        _, log_weights = log_joints(word, position, image)
        return relative_weights(log_weights, read(log_weights, current))

    def on_accelerator(features: Features) -> Array:
        tile = max(1, _TILE_ENTRIES // problem.num_parts)
        return jax.lax.map(lambda one: pick(weights(one), one[-1]), features, batch_size=tile)

    assignments = jax.lax.platform_dependent(
        features, cpu=partial(_on_cpu, weights, problem.num_parts), default=on_accelerator
    )
    anchors = expected_places(problem, draw)
    words, positions, images, _, _ = features
    return assignments, feature_sums(problem, anchors, words, positions, images, assignments)


def _on_cpu(weights: Callable[[Features], Array], num_parts: int, features: Features) -> Array:
    """A tile's weights are computed in vectors of parts, and its choices in vectors of features."""
    uniforms = features[-1]
    size = min(_CPU_TILE, len(uniforms))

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
    mesh: Mesh, problem: Problem, draw: Draw, features: Features
) -> tuple[Int[Array, " feature"], tuple[Array, Array]]:
    """Each device takes an equal stretch of the corpus, and their statistics are summed."""
    corpus, axes = problem.corpus, mesh.axis_names
    # Without explicit axis types, the rest of the sweep need not know about the mesh.
    mesh = Mesh(mesh.devices, axes)
    fills = corpus.num_words, 0, corpus.num_images, 0, 0
    padding = -corpus.num_features % mesh.size
    features = tuple(
        jnp.concatenate([array, jnp.full((padding, *array.shape[1:]), fill, array.dtype)])
        for array, fill in zip(features, fills, strict=True)
    )

    def on_device(problem: Problem, draw: Draw, features: Features) -> Any:
        mine = read(
            tuple(array.reshape(mesh.size, -1, *array.shape[1:]) for array in features),
            jax.lax.axis_index(axes),
        )
        assignments, sums = _assign_and_count(problem, draw, mine)
        return jax.lax.all_gather(assignments, axes, tiled=True), jax.lax.psum(sums, axes)

    # Sharded inputs would make XLA shard the kernels that produce them too, which it cannot.
    whole = PartitionSpec()
    assignments, sums = jax.shard_map(
        on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(problem, draw, features)
    return assignments[: corpus.num_features], sums
