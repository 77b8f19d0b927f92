"""The log density of any model around `observe`, given the assignments.

Words, Gaussian places and normal looks see the features only through their `Statistics`, so however
the sites are wired, this costs O(images × parts + parts × words). Other families visit each
feature's own part. The density is kept as arrays of terms: in float32 they must be subtracted
before they are summed, or rounding would swamp the difference.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sharedparts.inference.statistics import Statistics
from sharedparts.model.appearances import Diagonal, Look, WordTable
from sharedparts.model.call import Trace, log_density, mixture_in, plates_of, prior_sites
from sharedparts.model.corpus import Corpus
from sharedparts.model.mixture import Mixture, spans
from sharedparts.model.numerics import matrices
from sharedparts.model.numerics.moments import sum_by
from sharedparts.model.numerics.precision import safe_log
from sharedparts.model.places import Elliptical, Place
from sharedparts.model.structure import Structure

# The likelihood's terms. Every other term has the name of its site.
WEIGHTS, WEIGHTS_TOTAL, WORDS = "<weights>", "<sum of weights>", "<words>"
LOOKS, PLACES = "<looks {}>", "<places {}>"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """Log densities, with the plate that each axis runs over, if any."""

    values: Array
    plates: tuple[str | None, ...] = field(metadata={"static": True})


Terms = dict[str, Term]


def is_likelihood(term: str) -> bool:
    return term.startswith("<")


def log_terms(
    sites: Trace,
    corpus: Corpus,
    assignments: Int[Array, " feature"],
    statistics: Statistics,
    names: Collection[str] | None = None,
) -> Terms:
    """log p(sites, z, w, x), or only the terms with these names."""
    mixture, counts = mixture_in(sites), statistics.counts
    weights, owner = mixture.weights.values, mixture.weights.owner
    if owner != "image":
        counts = sum_by(counts, corpus.category_index, len(weights))
    terms = {
        WEIGHTS: Term(counts * safe_log(weights), (owner, "component")),
        WEIGHTS_TOTAL: Term(-counts.sum(axis=1) * jnp.log(weights.sum(axis=1)), (owner,)),
    }
    if isinstance(table := mixture.appearance, WordTable):
        words = statistics.word_counts * safe_log(table.probs.values).mT
        terms[WORDS] = Term(words, (table.owner, None, "component"))
    families: list[tuple[str, Place | Look, slice]] = [
        *((PLACES.format(n), *pair) for n, pair in enumerate(spans(mixture.places))),
        *((LOOKS.format(n), *pair) for n, pair in enumerate(spans(mixture.looks))),
    ]
    for name, family, span in (each for each in families if names is None or each[0] in names):
        if isinstance(family, Diagonal):
            cells, plates = _look_terms(mixture, family, span, corpus, statistics)
        else:
            points = corpus.positions if name.startswith("<places") else corpus.descriptors
            cells = (
                _gaussian_terms(mixture, family, span, statistics)
                if has_statistics(family)
                else _feature_terms(mixture, family, assignments - span.start, points, corpus)
            )
            cells, plates = (
                jnp.where(statistics.counts[:, span] > 0, cells, 0),
                ("image", "component"),
            )
        padding = [(0, 0), (span.start, mixture.num_parts - span.stop), (0, 0)]
        terms[name] = Term(jnp.pad(cells, padding[: cells.ndim]), plates)
    terms |= prior_terms(sites, names)
    return {name: term for name, term in terms.items() if names is None or name in names}


def prior_terms(sites: Trace, names: Collection[str] | None = None) -> Terms:
    terms, plates = {}, plates_of(sites)
    for name, site in prior_sites(sites).items():
        if names is None or name in names:
            values = log_density(site)
            if hasattr(support := site["fn"].support, "lower_bound"):  # It may follow other sites.
                values = jnp.where(support(site["value"]), values, -jnp.inf)
            terms[name] = Term(values, tuple(map(plates[name].get, range(values.ndim))))
    return terms


def total(terms: Terms) -> Float[Array, ""]:
    return sum((term.values.sum() for term in terms.values()), jnp.zeros(()))


def difference(new: Terms, old: Terms) -> Terms:
    return jax.tree.map(jnp.subtract, new, old)


def by_row(terms: Terms, plate: str | None, structure: Structure, corpus: Corpus) -> Array:
    """The total of each row of a plate. A term that belongs to no one row raises a LookupError."""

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


def has_statistics(place: Place) -> bool:
    return isinstance(place, Elliptical) and place.dof is None


def _feature_terms(
    mixture: Mixture, family: Place | Look, parts: Array, points: Array, corpus: Corpus
) -> Float[Array, "image part"]:
    """`parts` counts from the family's first."""
    images, own = corpus.image_index, (parts >= 0) & (parts < family.num_parts)
    parts = jnp.where(own, parts, 0)
    terms = jax.vmap(family.density())(points, images, mixture.categories[images], parts)
    cells = jnp.zeros((corpus.num_images, family.num_parts))
    return cells.at[images, parts].add(jnp.where(own, terms, 0))


def _look_terms(
    mixture: Mixture, look: Diagonal, span: slice, corpus: Corpus, statistics: Statistics
) -> tuple[Float[Array, "row part entry"], tuple[str | None, ...]]:
    assert statistics.look_sums is not None
    assert statistics.look_anchors is not None
    owner, count = mixture.appearance.owner, statistics.counts[:, span, None]
    if owner == "image":
        loc, scale = (rows.by_image(mixture.categories) for rows in (look.loc, look.scale))
    else:
        loc, scale = look.loc.values, look.scale.values
        count = sum_by(count, corpus.category_index, len(statistics.look_sums))
    first, second = jnp.unstack(statistics.look_sums[:, span], axis=2)
    mean = first / jnp.maximum(count, 1)
    squares = second - first * mean + count * (mean + (statistics.look_anchors[:, span] - loc)) ** 2
    cells = -squares / (2 * scale**2) - count * jnp.log(scale * jnp.sqrt(2 * jnp.pi))
    return cells, (owner, "component", None)


def _gaussian_terms(
    mixture: Mixture, place: Place, span: slice, statistics: Statistics
) -> Float[Array, "image part"]:
    size = statistics.anchors.shape[-1]
    count, *sums = jnp.unstack(statistics.sums[:, span], axis=-1)
    means = [first / jnp.maximum(count, 1) for first in sums[:size]]
    loc, anchors = place.loc.by_image(mixture.categories), statistics.anchors[:, span]
    gaps = [mean + (anchors[..., axis] - loc[..., axis]) for axis, mean in enumerate(means)]
    precision, log_determinant = matrices.inverse(place.cov.by_image(mixture.categories))
    spread = sum(
        (2 - (i == j)) * precision[i][j] * (second - count * means[i] * means[j])
        for (i, j), second in zip(
            combinations_with_replacement(range(size), 2), sums[size:], strict=True
        )
    )
    each = log_determinant + size * jnp.log(2 * jnp.pi) + matrices.quadratic(precision, gaps)
    return -(count * each + spread) / 2
