"""`Parameters`: the paper's parameters in one layout, whichever model they came from.

A *role* is the name of one of the paper's parameters, such as "part_cov". An edited model may give
that role to a site with any name. A *bank* is one complete set of parts: a model with shared parts
has one bank, and an unshared model has one per category.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from sharedparts.model.appearances import WordTable
from sharedparts.model.mixture import Mixture
from sharedparts.model.position_families import Elliptical
from sharedparts.model.rows import Rows

# The axes of each parameter. A "group" is a category, or an image in LDA.
AXES = {
    "part_weights": ("group", "part"),
    "word_probs": ("bank", "part", "word"),
    "part_mean": ("bank", "part", "axis"),
    "part_cov": ("bank", "part", "axis", "other_axis"),
    "reference_mean": ("category", "axis"),
    "reference_cov": ("category", "axis", "other_axis"),
    "reference": ("image", "axis"),
    "alpha": (),
    "beta": (),
    "descriptor_mean": ("bank", "part", "entry"),
    "descriptor_sd": ("bank", "part", "entry"),
    "mark_profile": ("bank", "part", "mark_entry"),
}


class Parameters(NamedTuple):
    """The parameters of the paper's model, with None for those that a model lacks.

    In the paper's notation, the first nine fields are θ, φ, μ, Λ, ζ, Φ, r, α and β. The last two of
    these are present only if they are learned.

    Each is a NumPy or JAX array with the axes in `AXES`, after any leading axes of states or draws.
    θ has one row per category, or one per image in LDA. A model of descriptors has their mean and
    standard deviation in place of φ. `mark_profile` is used only to match parts by their marks. It
    holds each numeric mark's mean in units of its standard deviation, and the scaled square roots
    of each categorical mark's probabilities.
    """

    part_weights: Any = None
    word_probs: Any = None
    part_mean: Any = None
    part_cov: Any = None
    reference_mean: Any = None
    reference_cov: Any = None
    reference: Any = None
    alpha: Any = None
    beta: Any = None
    descriptor_mean: Any = None
    descriptor_sd: Any = None
    mark_profile: Any = None

    @classmethod
    def of(cls, by_role: Mapping[str, Any], unshared: bool) -> Parameters:
        """Build from arrays shaped like the sites, adding the bank axis if the parts are shared."""

        def banked(role: str, value: Any) -> Any:
            if unshared or "bank" not in AXES[role]:
                return value
            return value[(..., None, *[slice(None)] * (len(AXES[role]) - 1))]

        return cls(**{role: banked(role, x) for role, x in by_role.items() if role in AXES})

    @classmethod
    def of_stock_sites(cls, sites: Mapping[str, ArrayLike]) -> Parameters:
        """Build from the sites of a built-in model, for functions called without a model."""
        found = sites.keys() - {"assignments", "alpha", "beta", "reference"}
        if found not in [set(list(AXES)[:count]) for count in (2, 4, 6)]:
            raise ValueError(
                f"The sites {sorted(sites)} are not those of a built-in model. Pass model= too, "
                "with the model function that produced them."
            )
        return cls.of(sites, jnp.ndim(sites["word_probs"]) > jnp.ndim(sites["part_weights"]))

    def by_role(self, unshared: bool) -> dict[str, Any]:
        """Invert `of`. If shared parts vary with the category, they are averaged."""

        def unbanked(role: str, value: Any) -> Any:
            if unshared or "bank" not in AXES[role]:
                return value
            axis = -len(AXES[role])
            return value.mean(axis) if value.shape[axis] > 1 else value.squeeze(axis)

        return {role: unbanked(role, x) for role, x in self._asdict().items() if x is not None}

    def of_category(self, category: Any) -> Parameters:
        """Select one category's parameters from one state, dropping the bank or category axis."""
        rows = {
            role: x[0 if len(x) == 1 else category]
            for role, x in self._asdict().items()
            if x is not None and AXES[role][:1] in [("group",), ("bank",), ("category",)]
        }
        return self._replace(**rows)

    def mixture(self, categories: Int[Array, " image"], weights_by_image: bool) -> Mixture:
        """Build the likelihood of eq. (2) for the images that r (and θ in LDA) belongs to."""

        def rows(array: Array) -> Rows[Array]:
            return Rows.of(array, "category", array.shape[1:])

        weights = Rows(jnp.asarray(self.part_weights), "image" if weights_by_image else "category")
        position_families: tuple[Elliptical, ...] = ()
        if self.part_mean is not None:
            loc = rows(self.part_mean)
            if self.reference is not None:
                loc = Rows(self.reference[:, None] + loc.by_image(categories), "image")
            position_families = (Elliptical(loc, rows(self.part_cov)),)
        return Mixture(
            jnp.asarray(categories), weights, WordTable(rows(self.word_probs)), position_families
        )


def site_dims(role: str, unshared: bool, weights_by_image: bool) -> tuple[str, ...]:
    """Return the names of the axes of the site that has this role."""
    names = {"group": "image" if weights_by_image else "category", "bank": "category"}
    return tuple(names.get(axis, axis) for axis in AXES[role] if unshared or axis != "bank")
