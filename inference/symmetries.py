"""Applying a model's symmetries to its sites: new numbers, a new origin or size, a reflection."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from sharedparts.inference.problem import Problem
from sharedparts.model.call import Draw
from sharedparts.model.structure import Mirror, Origin


def reordered(
    draws: Draw,
    orders: Int[np.ndarray, "*batch part"],
    dims: Mapping[str, Sequence[str]],
    span: slice = slice(None),
) -> Draw:
    """Apply the orders along each axis named "part", and along this span of any "component".

    `orders` has the draws' leading axes, and then an axis of categories if each has its own parts.
    """

    def reorder(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
        leading = values.ndim - len(names)
        for axis, name in enumerate(names):
            if name in ("part", "component"):
                index = np.tile(np.arange(values.shape[leading + axis]), (*orders.shape[:-1], 1))
                within = span if name == "component" else slice(None)
                index[..., within] = orders + (within.start or 0)
                spanned = (name, "category") if orders.ndim > leading + 1 else (name,)
                shape = [
                    n if d in spanned else 1
                    for d, n in zip(names, values.shape[leading:], strict=True)
                ]
                index = index.reshape(*values.shape[:leading], *shape)
                values = np.take_along_axis(values, index, axis=leading + axis)
        return values

    return {name: reorder(values, dims[name]) for name, values in draws.items()}


def shifted(
    draws: Draw, origin: Origin, shift: Array | np.ndarray, categories: Array | np.ndarray
) -> Draw:
    """Add `shift` to μ, and take it from ζ and r. It has a row for each bank of parts."""
    means = draws[origin.parts]
    moved = {origin.parts: means + (shift[..., None, :] if means.ndim > shift.ndim else shift)}
    if origin.categories:
        moved[origin.categories] = draws[origin.categories] - shift
    if origin.images:
        by_image = shift[..., categories, :] if shift.shape[-2] > 1 else shift
        moved[origin.images] = draws[origin.images] - by_image
    return draws | moved


def origin_path(problem: Problem, draw: Draw) -> Callable[[Array], Draw]:
    """The sites of the origin as a function of its shift c, which has a row per bank of parts.

    If an image scales or turns its parts, its r moves so as to make up for that.
    """
    origin, corpus = problem.structure.origin, problem.corpus
    assert origin is not None
    sites = {name: draw[name] for name in origin[:3] if isinstance(name, str)}

    def mean_places(shift: Array) -> Array:
        zeros = jax.tree.map(jnp.zeros_like, sites)
        mixture = problem.mixture(draw | zeros | {origin.parts: zeros[origin.parts] + shift})
        return mixture.locations()[:, problem.structure.part_span].mean(axis=1)

    # Taken at zero, these do not depend on the sites that move, so the shifts form a group.
    slopes = None if origin.free else jax.jacfwd(mean_places)(jnp.zeros(corpus.num_axes))

    def moved(shift: Array) -> Draw:
        found = shifted(sites, origin, shift, corpus.category_index)
        if origin.images and slopes is not None:
            followed = jnp.sum(slopes * shift[problem.image_bank][:, None], axis=-1)
            found[origin.images] = sites[origin.images] - followed
        return found

    return moved


def category_shifted(
    draws: Draw, origin: Origin, shift: Any, shares: Any, chosen: Any, categories: Any
) -> Draw:
    """Take `shift` from ζ and r of the `chosen` categories, and add these `shares` of it to μ."""
    assert origin.categories is not None
    weights = {origin.parts: shares, origin.categories: -chosen}
    if origin.images:
        weights[origin.images] = -chosen[categories]
    return {name: draws[name] + weight[:, None] * shift for name, weight in weights.items()}


def mirrored(draws: Draw, mirror: Mirror, chosen: Bool[np.ndarray, "*batch"]) -> Draw:
    """Toggle every flip and reflect the parts in x, in the chosen ones among the draws."""
    reflected = {mirror.flip: 1 - draws[mirror.flip]}
    for name in (*mirror.points, *mirror.matrices):
        signs = np.where(np.arange(draws[name].shape[-1]) == 0, -1, 1).astype(draws[name].dtype)
        reflected[name] = draws[name] * (
            np.outer(signs, signs) if name in mirror.matrices else signs
        )
    return draws | {
        name: np.where(chosen.reshape(chosen.shape + (1,) * (x.ndim - chosen.ndim)), x, draws[name])
        for name, x in reflected.items()
    }


def rescaled(draw: Draw, powers: Mapping[str, int], change: Array | float) -> Draw:
    """Multiply each site by exp(change) to its power. A power of 0 marks a log, which adds."""
    return {
        name: draw[name] * np.e ** (power * change) if power else draw[name] + change
        for name, power in powers.items()
    }
