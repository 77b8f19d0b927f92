"""Transformations of a model's sites that leave its likelihood unchanged.

There are four: relabelling the parts, shifting the origin, reflecting, and rescaling. Samplers use
them to move along directions that the data do not constrain, and summaries use them to align chains
with each other.

A feature's expected position is r + μ, where r is its image's reference position and μ is its
part's mean. ζ is the mean of r in a category. Adding a vector c to every μ, and subtracting it from
every r and ζ, is a *shift of the origin*. Each *bank*, or set of parts, has its own origin. The
shared model has one bank, and the unshared model has one per category.
"""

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
    """Relabel the parts in every site that has an axis named "part" or "component".

    Args:
        draws: The values of the sites, with any leading axes of chains and draws.
        orders: The permutations of the parts. They have the draws' leading axes, followed by an
            axis of categories if each category has its own parts.
        dims: The names of each site's axes.
        span: The slice of a "component" axis that holds the parts, once or several times over.
            The rest is not permuted.

    Returns:
        The relabelled draws.
    """

    def reorder(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
        leading = values.ndim - len(names)
        for axis, name in enumerate(names):
            if name in ("part", "component"):
                index = np.tile(np.arange(values.shape[leading + axis]), (*orders.shape[:-1], 1))
                within = span if name == "component" else slice(None)
                starts = np.arange(index.shape[-1])[within][:: orders.shape[-1]]
                index[..., within] = np.concatenate([orders + x for x in starts], axis=-1)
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
    """Add `shift` to μ, and subtract it from ζ and r. `shift` has one vector per bank."""
    means = draws[origin.parts]
    moved = {origin.parts: means + (shift[..., None, :] if means.ndim > shift.ndim else shift)}
    if origin.categories:
        moved[origin.categories] = draws[origin.categories] - shift
    if origin.images:
        by_image = shift[..., categories, :] if shift.shape[-2] > 1 else shift
        moved[origin.images] = draws[origin.images] - by_image
    return draws | moved


def origin_path(problem: Problem, draw: Draw) -> Callable[[Array], Draw]:
    """Return a function from a shift c, one vector per bank, to the shifted sites.

    If an image scales or rotates its parts, then adding c to μ moves them by something other than c
    in that image. Its r is moved by that amount instead, to compensate.
    """
    origin, corpus = problem.structure.origin, problem.corpus
    assert origin is not None
    sites = {name: draw[name] for name in origin.sites}

    def mean_positions(shift: Array) -> Array:
        zeros = jax.tree.map(jnp.zeros_like, sites)
        mixture = problem.mixture(draw | zeros | {origin.parts: zeros[origin.parts] + shift})
        return mixture.locations()[:, problem.structure.part_span].mean(axis=1)

    # The slopes are evaluated with the moving sites at zero, so they do not depend on those sites.
    # Successive shifts therefore add up, as a valid move along this path requires.
    slopes = None if origin.free else jax.jacfwd(mean_positions)(jnp.zeros(corpus.num_axes))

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
    """Subtract `shift` from ζ and r of some categories, and add a fraction of it to each μ.

    `chosen` is 1 for those categories and 0 for the others, `shares` holds each part's fraction,
    and `categories` holds each image's category. Unlike a shift of the origin, this can change the
    likelihood.
    """
    assert origin.categories is not None
    weights = {origin.parts: shares, origin.categories: -chosen}
    if origin.images:
        weights[origin.images] = -chosen[categories]
    return {name: draws[name] + weight[:, None] * shift for name, weight in weights.items()}


def mirrored(draws: Draw, mirror: Mirror, chosen: Bool[np.ndarray, "*batch"]) -> Draw:
    """Toggle every image's flip and reflect the parts in x, in the draws that are `chosen`."""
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
    """Multiply each site by `exp(power * change)`.

    A power of 0 marks a site that is a logarithm, to which `change` is added instead.
    """
    return {
        name: draw[name] * np.e ** (power * change) if power else draw[name] + change
        for name, power in powers.items()
    }
