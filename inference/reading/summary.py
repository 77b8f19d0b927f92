"""Summarising any model's draws as the paper's `Parameters`, for relabelling and plots.

The convergence diagnostics use the same summaries.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sharedparts.inference.problem import read_problem
from sharedparts.model.appearances import WordTable
from sharedparts.model.call import Draw, ModelCall
from sharedparts.model.marks import Mark
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.parameters import Parameters
from sharedparts.model.program import Program, at_each_draw
from sharedparts.model.rows import Rows
from sharedparts.model.scoring.new_images import one_image_program
from sharedparts.model.scoring.planar import planar_parameters
from sharedparts.model.structure import Structure


def parameters_of(call: ModelCall, structure: Structure, draws: Draw) -> Parameters:
    """Describe the parts at each draw, leaving out clutter. The draws may have any leading axes.

    If `structure.scoring` is "stock", the result determines the likelihood exactly. Otherwise it
    describes a typical image of each category, whose own sites are at the centre of their support.
    """
    latent, leading = {name: draws[name] for name in structure.latent}, _leading(structure, draws)
    if not structure.roles:
        if not structure.observes:
            return Parameters()
        if structure.scoring == "stock":
            return at_each_draw(planar_parameters, latent, len(leading), one_image_program(call))
        return at_each_draw(_summary, latent, len(leading), call.program, structure)
    if not draws.keys() >= set(structure.roles.values()):
        held = jax.device_get(read_problem(call, structure).held)
        draws = draws | {name: np.broadcast_to(x, (*leading, *x.shape)) for name, x in held.items()}
    return Parameters.of(
        {role: draws[name] for role, name in structure.roles.items()}, structure.unshared
    )


def with_deterministic(call: ModelCall, structure: Structure, draws: Draw) -> Draw:
    """Return the draws with their deterministic sites recomputed from the latent sites."""
    if len(structure.latent) == len(structure.sites):
        return draws
    latent, rank = {name: draws[name] for name in structure.latent}, len(_leading(structure, draws))
    return draws | at_each_draw(_deterministic, latent, rank, call.program)


def _leading(structure: Structure, draws: Draw) -> tuple[int, ...]:
    first = structure.latent[0]
    return draws[first].shape[: draws[first].ndim - len(structure.sites[first].dims)]


def _deterministic(program: Program, draw: Draw) -> Draw:
    return program.values(draw, {}, "deterministic")


def _summary(program: Program, structure: Structure, draw: Draw) -> Parameters:
    corpus, span, own = program.corpus, structure.part_span, structure.image_sites
    actual = program.at(draw)(program.mixture)
    typical = program.at({name: x for name, x in draw.items() if name not in own})(program.mixture)

    def by_category(rows: Rows[jax.Array]) -> jax.Array:
        """Average over each category's images, or over all images if the category has none."""
        if rows.owner != "image":
            return rows.values
        ones = jnp.ones((corpus.num_images, *[1] * (rows.values.ndim - 1)))
        sums, counts = sum_by((rows.values, ones), corpus.category_index, corpus.num_categories)
        return jnp.where(counts > 0, sums / jnp.maximum(counts, 1), rows.values.mean(axis=0))

    def joined(pieces: list[jax.Array]) -> jax.Array:
        count = max(map(len, pieces))
        return jnp.hstack([jnp.broadcast_to(x, (count, *x.shape[1:])) for x in pieces])[:, span]

    weights = jnp.broadcast_to(
        by_category(actual.shares()), (corpus.num_categories, actual.num_parts)
    )
    copies = weights[:, structure.copy_span].reshape(len(weights), structure.copies, -1)
    found = Parameters(copies.sum(axis=1))
    if isinstance(table := actual.appearance, WordTable):
        found = found._replace(word_probs=by_category(table.probs)[:, span])
    else:
        means = [by_category(family.loc) for family in actual.descriptor_families]
        sds = [
            by_category(x.scale) + 0 * mean[:1]
            for x, mean in zip(actual.descriptor_families, means, strict=True)
        ]
        found = found._replace(descriptor_mean=joined(means), descriptor_sd=joined(sds))

    def profile(mark: Mark) -> jax.Array:
        if mark.table:
            return 4 * jnp.sqrt(by_category(mark.table))
        means, variances = map(by_category, mark.moments(actual.categories))
        return jnp.nan_to_num(means / jnp.sqrt(jnp.median(variances)))[..., None]

    if profiles := [joined([profile(mark)]).mT for mark in actual.marks]:
        count = max(map(len, profiles))
        rows = [jnp.broadcast_to(x, (count, *x.shape[1:])) for x in profiles]
        found = found._replace(mark_profile=jnp.hstack(rows).mT)
    if not actual.position_families:
        return found
    found = found._replace(
        part_mean=joined([by_category(family.loc) for family in typical.position_families]),
        part_cov=joined([by_category(family.cov) for family in typical.position_families]),
    )
    if any(structure.sites[name].kind == "continuous" for name in own):
        gaps = (actual.locations() - typical.locations())[:, span]
        found = found._replace(reference=gaps.mean(axis=1))
    return found
