"""The moves for a model in which each image has its own Dirichlet weights.

Sparse weights are often nearly zero, and an image could then hardly take such a part up again. So
the weights are integrated out, which makes each image a Pólya urn: a feature chooses part j in
proportion to (n_j + a_j) times its density under that part. Here a is the Dirichlet's
concentration, and n counts the choices of the image's other features. The weights are drawn again
at the end, before any move is conditional on them.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sharedparts.inference.gibbs.moves.assign_in_parallel import Feature, is_current_likely
from sharedparts.inference.problem import Problem
from sharedparts.inference.shards import Shard
from sharedparts.inference.sweep import Move, State
from sharedparts.model.call import Draw
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics import overrelaxation, streams
from sharedparts.model.numerics.loops import (
    as_one_kernel,
    gather,
    increment,
    kernel_loop,
    read,
    write,
)
from sharedparts.model.numerics.variates import (
    capped_exp,
    dirichlet,
    log_ratios,
    pick_by_totals,
    pick_each,
)
from sharedparts.model.rows import Rows
from sharedparts.model.structure import Step

# The features of one image must be visited in turn, but different images are independent. The
# images are therefore divided among *lanes*, which advance side by side.
_CPU_LANES, _ACCELERATOR_LANES = 16, 4096
_MOST_FUSED_PARTS = 64


def assign_by_urn(site: str, overrelaxes: bool) -> Move:
    """Make the move that draws the assignments, with the images' weights integrated out."""
    name = "overrelaxed " * overrelaxes + f"assignment, with {site} integrated out"
    return Move(name, ("assignments",), partial(_assign, site, overrelaxes))


def _assign(
    site: str, overrelaxes: bool, key: PRNGKeyArray, problem: Problem, state: State
) -> tuple[State, float]:
    mixture, concentration = problem.mixture(state.draw), _concentration(site, problem, state.draw)
    unweighted = dataclasses.replace(mixture, weights=Rows(jnp.ones((1, mixture.num_parts)), "all"))

    def assign(shard: Shard) -> Int[Array, " feature"]:
        parts = shard.own(state.assignments)
        uniforms = streams.uniform(key, parts.shape, first=shard.first)
        features = Feature(*mixture.features(shard.corpus), parts, uniforms)
        given = (
            unweighted,
            concentration,
            overrelaxes,
            is_current_likely(problem),
            state.statistics.counts,
            features,
        )
        can_fuse = mixture.is_arithmetic and mixture.num_parts <= _MOST_FUSED_PARTS
        chosen = jax.lax.platform_dependent(
            cpu=partial(_in_lanes, *given, _CPU_LANES, can_fuse),
            default=partial(_in_lanes, *given, _ACCELERATOR_LANES, False),
        )
        return shard.joined(chosen, below=mixture.num_parts)

    assignments = problem.shards.map(assign)
    statistics = problem.statistics(state.draw, assignments)
    return state._replace(assignments=assignments, statistics=statistics), 1.0


def _in_lanes(
    mixture: Mixture,
    concentration: Float[Array, "image part"],
    overrelaxes: bool,
    current_is_likely: bool,
    counts: Float[Array, "image part"],
    features: Feature,
    most_lanes: int,
    is_fused: bool,
) -> Int[Array, " feature"]:
    """Visit every feature once, and return the new assignments.

    In a fused loop on a CPU, the lanes' weights are computed one after another.
    """
    (num_images, num_parts), num_features = counts.shape, len(features.part)
    starts, ends = _lanes(features.image, num_images, num_lanes := min(most_lanes, num_images))
    log_joints, numbers = mixture.log_joints(), jnp.arange(num_parts)

    def factors(counts: Array, index: Array) -> tuple[Array, Array]:
        """Return a feature's log density relative to its current part's, and the urn's weights."""
        feature = read(features, index)
        logs, (own, prior) = log_joints(*feature[:3]), read((counts, concentration), feature.image)
        ratios = log_ratios(logs, read(logs, feature.part) if current_is_likely else logs.max())
        return ratios, own - (numbers == feature.part) + prior

    def visit(step: Array, state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        assignments, counts, tables = state
        is_active = starts + step < ends
        indices = jnp.where(is_active, starts + step, 0)
        images, current, levels = (gather(x, indices) for x in features[2:5])
        if is_fused:
            tables = jax.lax.fori_loop(
                0, num_lanes, lambda n, x: write(x, n, factors(counts, read(indices, n))), tables
            )
        else:
            tables = jax.vmap(partial(factors, counts))(indices)
        chosen = _choices(capped_exp(tables[0]) * tables[1], current, levels, overrelaxes)
        # A lane that has finished changes no count, and writes to a spare entry at the end.
        changes = is_active[:, None] * (
            1.0 * (numbers == chosen[:, None]) - (numbers == current[:, None])
        )
        indices = jnp.where(is_active, indices, num_features)
        if not is_fused:
            return assignments.at[indices].set(chosen), counts.at[images].add(changes), tables

        def record(lane: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            index, part, image, change = read((indices, chosen, images, changes), lane)
            return write(state[0], index, part), increment(state[1], image, change)

        return *jax.lax.fori_loop(0, num_lanes, record, (assignments, counts)), tables

    first = jnp.pad(features.part, (0, 1)), counts, (jnp.zeros((num_lanes, num_parts)),) * 2
    num_steps = (ends - starts).max()
    if is_fused:
        return as_one_kernel(lambda: kernel_loop(0, num_steps, visit, first)[0])[:-1]
    return jax.lax.fori_loop(0, num_steps, visit, first)[0][:-1]


def _choices(weights: Array, current: Array, levels: Array, overrelaxes: bool) -> Array:
    if weights.shape[1] > _MOST_FUSED_PARTS:
        return jax.vmap(pick_by_totals)(weights, levels)
    if overrelaxes:
        return overrelaxation.choices(weights, current, levels)
    return pick_each(weights, levels)


def _lanes(images: Int[Array, " feature"], num_images: int, count: int) -> tuple[Array, Array]:
    """Cut the features between images into runs of similar length, leaving out any padding."""
    is_real = images < num_images
    first, total = is_real.argmax(), is_real.sum()
    ordered = jnp.where(jnp.arange(len(images)) < first, -1, images)
    targets = first + (jnp.arange(count) * (total / count)).astype(int)
    starts = jnp.searchsorted(ordered, ordered[targets])
    return starts.astype(jnp.int32), jnp.append(starts[1:], first + total).astype(jnp.int32)


def table_draw(step: Step) -> Move:
    """Make the move that draws a Dirichlet site θ to which the urns' concentration is proportional.

    Think of an image's features as customers in a Chinese restaurant, where the one who follows i
    others with the same part opens a new table with probability a / (a + i). Given the numbers of
    tables t, the likelihood is Π a^t, so θ is Dirichlet again (Teh and others, 2006).
    """
    (name,), (urn,) = step.sites, step.integrated[0].sites

    def posterior(problem: Problem, draw: Draw, tables: Array) -> Array:
        """Add the tables to the prior. The gradient of Σ t log a at θ = 1 sums them by entry."""

        def log_likelihood(value: Array) -> Array:
            return jnp.sum(tables * jnp.log(_concentration(urn, problem, draw | {name: value})))

        prior = problem.at(draw)(problem.program.sites[name].form).concentration
        return prior + jax.grad(log_likelihood)(jnp.ones_like(draw[name]))

    def update(key: PRNGKeyArray, problem: Problem, state: State) -> tuple[State, float]:
        concentration, counts = _concentration(urn, problem, state.draw), state.statistics.counts
        tables = _tables(key, concentration, counts, problem.shards.num_features)
        return state.with_values(
            {name: dirichlet(key, posterior(problem, state.draw, tables))}
        ), 1.0

    def mode(problem: Problem, state: State) -> Draw:
        a, counts = _concentration(urn, problem, state.draw), state.statistics.counts
        expected = jnp.where(counts > 0, 1 + a * (digamma(a + counts) - digamma(a + 1)), 0)
        found = posterior(problem, state.draw, expected)
        return {name: found / found.sum(axis=-1, keepdims=True)}

    return Move(
        "Dirichlet draw by table counts" + step.integrated_phrase, (name,), update, mode=mode
    )


def _tables(key: PRNGKeyArray, concentration: Array, counts: Array, num_features: int) -> Array:
    """Draw the number of tables in each cell, by seating its features one after another."""
    shape, uniforms = counts.shape, streams.uniform(key, (num_features,))
    concentration, counts = concentration.ravel(), counts.ravel().astype(jnp.int32)

    def opens(a: Array, earlier: Array, uniform: Array) -> Array:
        return (earlier == 0) | (uniform * (a + earlier) < a)

    def in_turn() -> Array:
        def seat(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Seat a feature, or go on to the next cell. One flat loop has no branch to guess."""
            cell, earlier, feature, tables = state
            a, count = read((concentration, counts), cell)
            waits = earlier < count
            tables = increment(
                tables, cell, 1.0 * (waits & opens(a, earlier, read(uniforms, feature)))
            )
            is_last = earlier + 1 >= count
            return cell + is_last, jnp.where(is_last, 0, earlier + 1), feature + waits, tables

        first = jnp.int32(0), jnp.int32(0), jnp.int32(0), jnp.zeros_like(concentration)
        return as_one_kernel(lambda: jax.lax.fori_loop(0, num_steps, seat, first)[-1])

    def at_once() -> Array:
        cells = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=num_features)
        earlier = jnp.arange(num_features) - (counts.cumsum() - counts)[cells]
        is_new = (earlier < counts[cells]) & opens(concentration[cells], earlier, uniforms)
        return jnp.zeros_like(concentration).at[cells].add(is_new)

    num_steps = jnp.maximum(counts, 1).sum()
    return jax.lax.platform_dependent(cpu=in_turn, default=at_once).reshape(shape)


def _concentration(site: str, problem: Problem, draw: Draw) -> Float[Array, "image part"]:
    record = problem.program.sites[site]
    return jnp.broadcast_to(problem.at(draw)(record.form).concentration, record.value.shape)
