"""The exact blocked sampler: every z at once given the parameters, then the rest given z."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from sharedparts.inference.call import Draw, Model
from sharedparts.inference.conditionals import exact_update
from sharedparts.inference.conjugate import Moments
from sharedparts.inference.kernel import GibbsKernel
from sharedparts.inference.problem import Problem
from sharedparts.inference.state import GibbsState
from sharedparts.inference.statistics import Statistics, expected_places, feature_sums, summarise
from sharedparts.inference.variates import pick, relative_weights
from sharedparts.model.loops import as_one_kernel, read, write
from sharedparts.model.mixture import feature_log_joints

# An accelerator takes the features in tiles of at most this many feature × part entries.
_TILE_ENTRIES = 2**25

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
    key, sweep_key, draw_key = jax.random.split(state.rng_key, 3)
    corpus = problem.corpus
    uniforms = jax.random.uniform(sweep_key, state.assignments.shape)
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

    def assign(feature: Features) -> Array:
        word, position, image, current, uniform = feature
        _, log_weights = log_joints(word, position, image)
        return pick(relative_weights(log_weights, read(log_weights, current)), uniform)

    tile = max(1, _TILE_ENTRIES // problem.num_parts)
    assignments = jax.lax.platform_dependent(
        features,
        cpu=partial(_one_by_one, assign),
        default=partial(jax.lax.map, assign, batch_size=tile),
    )
    anchors = expected_places(problem, draw)
    words, positions, images, _, _ = features
    return assignments, feature_sums(problem, anchors, words, positions, images, assignments)


def _one_by_one(assign: Callable[[Features], Array], features: Features) -> Array:
    """On a CPU, a feature's weights stay in registers, which beats tiles in the cache."""

    def visit(index: Array, assignments: Array) -> Array:
        return write(assignments, index, assign(read(features, index)))

    empty = jnp.zeros(len(features[0]), jnp.int32)
    return as_one_kernel(lambda: jax.lax.fori_loop(0, len(empty), visit, empty))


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

    def on_device(problem: Problem, draw: Draw, features: Features) -> tuple[Array, Features]:
        assignments, sums = _assign_and_count(problem, draw, features)
        return jax.lax.all_gather(assignments, axes, tiled=True), jax.lax.psum(sums, axes)

    whole, split = PartitionSpec(), PartitionSpec(axes)
    assignments, sums = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole, check_vma=False
    )(problem, draw, features)
    return assignments[: corpus.num_features], sums
