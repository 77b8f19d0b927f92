"""Fingerprints, which test whether two mixtures are the same without evaluating any feature.

A fingerprint is one number per image and component. It is a linear combination of that component's
parameters, with coefficients that `Expression` treats as unknowns. If `Expression` finds two
fingerprints identical, the two mixtures give the same density to every possible feature.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sharedparts.model.appearances import DescriptorFamily, WordTable
from sharedparts.model.marks import Mark
from sharedparts.model.mixture import Mixture, spans
from sharedparts.model.position_families import AnyFamily, PositionFamily
from sharedparts.model.rows import Rows, row_of

# The names of the likelihood's terms. Every other term of the log density has the name of its site.
WEIGHTS, WEIGHTS_TOTAL, WORDS = "<weights>", "<sum of weights>", "<words>"
DESCRIPTOR_TERM, POSITION_TERM, MARKS = "<looks {}>", "<places {}>", "<marks {} {}>"


def is_likelihood(term: str) -> bool:
    """Whether this term of the log density belongs to the likelihood rather than to a site."""
    of_families = "<looks ", "<places ", "<marks "
    return term in (WEIGHTS, WEIGHTS_TOTAL, WORDS) or term.startswith(of_families)


def fingerprints(mixture: Mixture) -> dict[str, Float[Array, "image component"]]:
    """One table per term of the likelihood, with zeros for components that it does not cover."""
    categories, shape = mixture.categories, (len(mixture.categories), mixture.num_parts)

    def combined(*tables: Rows[Array]) -> Array:
        found = jnp.zeros(())
        for number, table in enumerate(tables):
            flat = table.values.reshape(*table.values.shape[:2], -1)
            found += Rows(flat @ _unknowns(flat.shape[2:], number), table.owner).by_image(
                categories
            )
        return found

    found = {WEIGHTS: combined(mixture.weights)}
    found[WEIGHTS_TOTAL] = found[WEIGHTS].sum(axis=1, keepdims=True)
    if isinstance(mixture.appearance, WordTable):
        found[WORDS] = combined(mixture.appearance.probs)
    found |= {table_term(mark): combined(mark.table) for mark in mixture.marks if mark.table}
    of_marks = (each for mark in mixture.marks for each in mark_families(mark))
    for name, family, span in (*families_of(mixture), *of_marks):
        if isinstance(family, AnyFamily):
            point = _unknowns(family.loc.values.shape[2:], 0)
            images = jnp.arange(shape[0])
            rows = jnp.broadcast_to(row_of(family.owner, images, categories), images.shape)
            cells = jax.vmap(family.of_all_parts, (None, 0))(point, rows)
        else:
            cells = combined(*(table for table in vars(family).values() if table is not None))
        found[name] = jnp.pad(cells, [(0, 0), (span.start, shape[1] - span.stop)])
    return {name: jnp.broadcast_to(x, shape) for name, x in found.items()}


def families_of(mixture: Mixture) -> list[tuple[str, PositionFamily | DescriptorFamily, slice]]:
    """Each family of positions or descriptors, with its term's name and its components."""
    return [
        (name.format(number), *pair)
        for name, families in (
            (POSITION_TERM, mixture.position_families),
            (DESCRIPTOR_TERM, mixture.descriptor_families),
        )
        for number, pair in enumerate(spans(families))
    ]


def mark_families(mark: Mark) -> list[tuple[str, PositionFamily, slice]]:
    """Like `families_of`, for a mark. A categorical mark has no families, only a `table_term`."""
    name = mark.name + " (log)" * mark.is_log
    return [(MARKS.format(name, number), *x) for number, x in enumerate(spans(mark.families))]


def table_term(mark: Mark) -> str:
    return MARKS.format(mark.name, "levels")


def _unknowns(shape: tuple[int, ...], seed: int) -> Array:
    return jnp.sin(jnp.arange(math.prod(shape)) + 1 / (seed + 2)).reshape(shape)
