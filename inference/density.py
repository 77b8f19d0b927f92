"""The log density given the assignments z, for any model that is written with `observe`.

Words, Gaussian position distributions and normal descriptors depend on the features only through
the sufficient statistics in `Statistics`. Their log density therefore costs O(images × parts +
parts × words), however the model's sites are connected. Any other family is evaluated at every
feature, but only under the part to which that feature is assigned.

The log density is kept as named arrays of terms, and not as one number. In float32, two log
densities must be subtracted term by term before summing, or rounding error would swamp their
difference.

The `owner` of a parameter says whether it has one value for all images, one per category or one per
image. A *component* is a mixture component: a part, or a component for clutter.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from sharedparts.inference.batches import Batches, batch_sums
from sharedparts.inference.shards import Shard, Shards
from sharedparts.inference.statistics import Statistics
from sharedparts.model.appearances import DescriptorFamily, Diagonal, WordTable
from sharedparts.model.corpus import Corpus
from sharedparts.model.factors import Counts, Gaussians
from sharedparts.model.fingerprints import (
    WEIGHTS,
    WEIGHTS_TOTAL,
    WORDS,
    families_of,
    mark_families,
    table_term,
)
from sharedparts.model.marks import Mark
from sharedparts.model.mixture import Mixture
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.position_families import PositionFamily, has_statistics
from sharedparts.model.rows import Owner
from sharedparts.model.structure import Structure
from sharedparts.model.tabulation import Tabulated


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """One named factor of the joint density, as an array of log densities.

    Attributes:
        values: The log densities.
        plates: For each leading axis of `values`, the name of the plate that it runs over, or None.
    """

    values: Array
    plates: tuple[str | None, ...] = field(metadata={"static": True})


Terms = dict[str, Term]
# A function that returns a family's data in each slot of the batches (positions, descriptors or a
# mark), and whether each value was observed.
Observed = Callable[[Corpus, Batches], tuple[Array, ArrayLike]]


def likelihood_forms(mixture: Mixture, statistics: Statistics) -> dict[str, Counts | Gaussians]:
    """Return the terms of log p(z, w, x | sites) that have sufficient statistics.

    Each term is returned as a *form*: a `Counts` or `Gaussians` object that pairs parameters with
    their statistics. The conjugate moves compute their conditionals from these forms.
    """
    weights, counts = mixture.weights.values, statistics.counts
    if mixture.weights.owner != "image":
        counts = sum_by(counts, mixture.categories, len(weights))
    forms: dict[str, Counts | Gaussians] = {
        WEIGHTS: Counts(weights, counts),
        WEIGHTS_TOTAL: Counts(weights.sum(axis=1), -counts.sum(axis=1)),
    }
    if isinstance(table := mixture.appearance, WordTable):
        forms[WORDS] = Counts(table.probs.values, statistics.word_counts.mT)
    for name, family, span in families_of(mixture):
        if isinstance(family, Diagonal):
            forms[name] = _descriptor_form(mixture, family, span, statistics)
        elif has_statistics(family):
            forms[name] = _gaussian_form(mixture, family, span, statistics.sums, statistics.anchors)
    for mark, sums, anchors in zip(
        mixture.marks, statistics.mark_sums, statistics.mark_anchors, strict=True
    ):
        if mark.table:
            forms[table_term(mark)] = Counts(mark.table.values, sums.mT)
        for name, family, span in mark_families(mark):
            if has_statistics(family):
                forms[name] = _gaussian_form(mixture, family, span, sums, anchors)
    return forms


def likelihood_terms(
    mixture: Mixture,
    shards: Shards,
    statistics: Statistics,
    names: Collection[str] | None = None,
) -> Terms:
    """Return the terms of log p(z, w, x | sites), or only those in `names` if it is given."""
    forms, owner = likelihood_forms(mixture, statistics), mixture.appearance.owner
    plates = {
        WEIGHTS: (mixture.weights.owner, "component"),
        WEIGHTS_TOTAL: (mixture.weights.owner,),
    }
    plates |= {WORDS: (owner, "component")}
    plates |= {table_term(x): (x.table.owner, "component") for x in mixture.marks if x.table}
    wanted = [name for name in plates if name in forms and (names is None or name in names)]
    terms = {name: Term(forms[name].log_density(), plates[name]) for name in wanted}

    def add(
        name: str, family: PositionFamily | DescriptorFamily, span: slice, observed: Observed
    ) -> None:
        if name in forms:
            cells = forms[name].log_density()
        else:
            summed = partial(_feature_terms, mixture, family, span, observed)
            cells = shards.map(summed, statistics.batches)
        padding = [(0, 0), (span.start, mixture.num_parts - span.stop), (0, 0)]
        rows = owner if isinstance(family, Diagonal) else _rows_of_cells(mixture, family)
        terms[name] = Term(jnp.pad(cells, padding[: cells.ndim]), (rows, "component"))

    for name, family, span in families_of(mixture):
        if names is None or name in names:
            add(name, family, span, _positions if name.startswith("<places") else _descriptors)
    for column, mark in enumerate(mixture.marks, -len(mixture.marks)):
        for name, family, span in mark_families(mark):
            if names is None or name in names:
                add(name, family, span, partial(_marks, mark, column))
        # The Jacobian does not depend on the sites, so no move asks for it by name.
        if names is None:
            jacobian = shards.map(partial(_log_jacobian, mark, len(mixture.categories)))
            terms[f"<Jacobian of {mark.name}>"] = Term(jacobian, ())
    return terms


def total(terms: Terms) -> Float[Array, ""]:
    """Sum all terms to one log density."""
    return sum((term.values.sum() for term in terms.values()), jnp.zeros(()))


def difference(new: Terms, old: Terms) -> Terms:
    """Subtract term by term, which loses less to rounding than subtracting the totals."""
    return jax.tree.map(jnp.subtract, new, old)


def by_row(terms: Terms, plate: str | None, structure: Structure, corpus: Corpus) -> Array:
    """Sum the terms separately for each row of a plate, such as each image or each part.

    A row is one index of the plate. If `plate` is None, the result has one entry, the grand total.

    Raises:
        LookupError: If some term cannot be divided among the rows of the plate.
    """

    def rows(term: Term) -> Array:
        def along(name: str | None) -> Array:
            return jnp.moveaxis(term.values, term.plates.index(name), 0)

        if plate in term.plates:
            values = along(plate)
        elif plate == "part" and "component" in term.plates:
            values = along("component")[structure.part_span]
        elif plate == "category" and "image" in term.plates:
            values = sum_by(along("image"), corpus.category_index, corpus.num_categories)
        else:
            raise LookupError(plate)
        return values.reshape(len(values), -1).sum(axis=1)

    return total(terms)[None] if plate is None else jnp.stack([*map(rows, terms.values())]).sum(0)


def _feature_terms(
    mixture: Mixture,
    family: PositionFamily | DescriptorFamily,
    span: slice,
    observed: Observed,
    shard: Shard,
    batches: Batches,
) -> Float[Array, "image part"]:
    """Sum the features' log densities per image and part, for the parts in `span`.

    Each feature is evaluated only under the part to which it is assigned.
    """
    images, parts = jnp.divmod(batches.cells, mixture.num_parts)
    is_own = (parts >= span.start) & (parts < span.stop)
    parts, density = jnp.where(is_own, parts - span.start, 0), family.density()
    points, is_known = observed(shard.corpus, batches)

    lookup = images, mixture.categories[images], parts
    counts = batches.is_filled & is_own & is_known
    if isinstance(density, Tabulated):
        sums = batch_sums(density.of_entries, jax.vmap(density.entries)(*lookup), points, counts)
    else:
        terms = jax.vmap(lambda slot: jax.vmap(density)(slot, *lookup))(points)
        sums = jnp.where(counts, terms, 0).sum(axis=0)
    cells = jnp.zeros((len(mixture.categories), family.num_parts))
    return shard.total(cells.at[images, parts].add(sums))


def _positions(corpus: Corpus, batches: Batches) -> tuple[Array, ArrayLike]:
    return jnp.stack(batches.columns[: corpus.num_axes], axis=-1), True


def _descriptors(corpus: Corpus, batches: Batches) -> tuple[Array, ArrayLike]:
    return jnp.asarray(corpus.descriptors)[batches.features], True


def _marks(mark: Mark, column: int, corpus: Corpus, batches: Batches) -> tuple[Array, ArrayLike]:
    return mark.point(values := batches.columns[column]), ~jnp.isnan(values)


def _log_jacobian(mark: Mark, num_images: int, shard: Shard) -> Float[Array, ""]:
    """Sum the log Jacobian of a mark's transformation over the features, skipping padding."""
    terms = mark.log_jacobian(shard.corpus.mark_values[mark.name])
    return shard.total(jnp.where(shard.corpus.image_index < num_images, terms, 0).sum())


def _descriptor_form(
    mixture: Mixture, family: Diagonal, span: slice, statistics: Statistics
) -> Gaussians:
    """Pair a diagonal normal appearance with the statistics of the descriptors."""
    assert statistics.descriptor_sums is not None
    assert statistics.descriptor_anchors is not None
    count = statistics.counts[:, span, None]
    if mixture.appearance.owner == "image":
        loc, scale = (rows.by_image(mixture.categories) for rows in (family.loc, family.scale))
    else:
        loc, scale = family.loc.values, family.scale.values
        count = sum_by(count, mixture.categories, len(statistics.descriptor_sums))
    first, second = jnp.unstack(statistics.descriptor_sums[:, span], axis=2)
    mean, loc = first / jnp.maximum(count, 1), loc - statistics.descriptor_anchors[:, span]
    cov, scatter = scale[..., None, None] ** 2, [[second - first * mean]]
    return Gaussians(loc[..., None], cov, mean[..., None], count, scatter)


def _gaussian_form(
    mixture: Mixture, family: PositionFamily, span: slice, sums: Array, anchors: Any
) -> Gaussians:
    """Pair a Gaussian distribution of positions or marks with its statistics.

    Means are measured from the anchors (see `Statistics`), which limits rounding error in float32.
    """
    size, sums, anchors = anchors.shape[-1], sums[:, span], anchors[:, span]
    loc, cov = family.loc.by_image(mixture.categories), family.cov.by_image(mixture.categories)
    if _rows_of_cells(mixture, family) == "all":
        sums, anchors = sums.sum(axis=0, keepdims=True), anchors[:1]
    count, mean = sums[..., 0], sums[..., 1 : 1 + size] / jnp.maximum(sums[..., :1], 1)
    scatter = [[count] * size for _ in range(size)]
    for power, (i, j) in enumerate(combinations_with_replacement(range(size), 2), start=1 + size):
        scatter[i][j] = scatter[j][i] = sums[..., power] - sums[..., 1 + i] * mean[..., j]
    return Gaussians(loc - anchors, cov, mean, count, scatter)


def _rows_of_cells(mixture: Mixture, family: PositionFamily) -> Owner:
    """Say whose cells a family's term has. Images that share all its parameters are pooled."""
    is_shared = has_statistics(family) and family.loc.owner == family.cov.owner == "all"
    return "all" if is_shared and len(mixture.categories) > 1 else "image"
