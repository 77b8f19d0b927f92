"""A photo's segmentation, and the layout of the objects that a scene model has learned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from sharedparts.estimator import SharedParts, results_of
from sharedparts.model import Corpus
from sharedparts.model.corpus import OBJECT
from sharedparts.model.numerics.trees import take
from sharedparts.plots.canvas import NothingToDrawError, colour_of, picture_frame, single_axes
from sharedparts.plots.chain_view import category_numbers, chain_caption
from sharedparts.plots.framing import Dims, Floats, Plane
from sharedparts.plots.one_image import one_new_image
from sharedparts.plots.pixels import photo_of
from sharedparts.plots.text import name_legend, shortened
from sharedparts.recognition.segmentation import check_segments, mask_indices, segmented
from sharedparts.runs.results import Results
from sharedparts.storage.files import PathName

_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}


def segmentation(run: SharedParts, image: PathName | Corpus, *, ax: Axes | None = None) -> Axes:
    """Draw a photo, overlaid with the object labels from `SharedParts.segment`.

    Args:
        run: A run that was fitted to photos with masks.
        image: A photo's path, or a corpus of one photo.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    check_segments(results := results_of(run))
    (mask,) = segmented(results, one := one_new_image(run, image), None)
    ax, photo = single_axes(ax, 6, 3.6), photo_of(one, 0)
    photo.show_faded(ax, (-0.5, -0.5), photo.size - 0.5)
    ax.imshow(colour_of(mask), alpha=0.55, interpolation="nearest", gid="segmentation")
    picture_frame(ax, (-0.5, -0.5), photo.size - 0.5)
    pairs = zip(mask_indices(run.corpus_), run.corpus_.mark_levels[OBJECT], strict=True)
    shown = {index: shortened(name) for index, name in pairs if index in mask}
    handles = [Patch(color=colour) for colour in colour_of([*shown])]
    name_legend(ax, handles, shown.values(), **_BESIDE)
    return ax


def scene_layout(
    run: SharedParts,
    given: Mapping[Any, ArrayLike] | None = None,
    *,
    category: Any = None,
    chain: int | None = None,
    dims: Dims = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw where a scene model expects each object's centre, as ellipses at two standard
    deviations.

    A dashed ellipse shows the marginal distribution of an object's centre. A filled ellipse shows
    its conditional distribution given the centres of other objects.

    Args:
        run: A run of `scene_parts`, with reference positions.
        given: The centres to condition on, by object name, in the corpus's units. With None, each
            object is conditioned on all the others being at their mean positions.
        category: The kind of scene. None takes the first.
        chain: The chain whose last point estimate is drawn. None takes the best-fitting chain.
        dims: The two position axes to draw, by name or number, if there are more than two.
        ax: The Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes that were drawn on.
    """
    results, corpus, plane = results_of(run), run.corpus_, Plane(run.corpus_, dims)
    chain, kind = results.chain_or_best(chain), category_numbers(corpus.categories, category)[0]
    centres, cov = object_centres(results, chain, kind)
    names, known = corpus.mark_levels[OBJECT], centres.copy()
    for name, centre in (given or {}).items():
        if name not in names:
            raise ValueError(f"There is no object {name!r}. The objects are {list(names)}.")
        known[names.index(name)] = centre
    ax, entries = single_axes(ax, 6.4, 4.2), np.arange(centres.size).reshape(centres.shape)
    colours, fixed = colour_of(mask_indices(corpus)), [names.index(name) for name in given or ()]
    with plane.framing(ax, plane.box(corpus.positions, 0.15)):
        for number, (own, colour) in enumerate(zip(entries, colours, strict=True)):
            alone = plane.ellipse(centres[number], cov[np.ix_(own, own)])
            ax.add_patch(alone).set(fill=False, ec=colour, ls="--")
            if number in fixed:
                ax.plot(*plane.of(known[number]), "P", color=colour, ms=11)
                continue
            others = entries[fixed].ravel() if given else np.delete(entries, number, 0).ravel()
            gain = np.linalg.solve(cov[np.ix_(others, others)], cov[np.ix_(others, own)]).T
            mean = centres[number] + gain @ (known - centres).ravel()[others]
            ellipse = plane.ellipse(mean, cov[np.ix_(own, own)] - gain @ cov[np.ix_(others, own)])
            ax.add_patch(ellipse).set(fc=(*colour, 0.3), ec=colour, gid=f"object {number}")
        caption = f"Dashed: by itself. Filled: given the others ({chain_caption(results, chain)})"
        ax.set_xlabel(caption, size="small", color="0.35")
    name_legend(ax, [Patch(color=colour) for colour in colours], map(shortened, names), **_BESIDE)
    return ax


def object_centres(results: Results, chain: int, category: int) -> tuple[Floats, Floats]:
    """Return the objects' mean centres (object × axis), and the joint covariance of the centres."""
    sites = take(results.estimates, chain)
    if not {"object_weights", "reference_cov"} <= sites.keys():
        raise NothingToDrawError("A layout needs the model scene_parts, with reference positions.")
    weights, means = sites["object_weights"], sites["part_mean"]
    offsets = (weights[..., None] * means.reshape(-1, weights.shape[1], means.shape[1])).sum(axis=1)
    centres = offsets + sites["reference_mean"][category].reshape(offsets.shape)
    return centres.astype(float), block_diag(*sites["reference_cov"][category]).astype(float)
