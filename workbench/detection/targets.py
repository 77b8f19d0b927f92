"""What detection searches for, which is one template, box and resize factor per category."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.features import Colour, DenseSift
from sharedparts.model import Corpus
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.windows import CLUTTER_SHARE, Template, make_template
from sharedparts.runs.results import Results

_COLOUR_CLUTTER_SHARE = 0.2  # Colour patches hardly overlap, so they rarely mismatch together.
# The following lengths are measured in cells of the template.
_BLUR = 0.5  # Parts can be thinner than the grid that they were fitted on.
_WANDERING, _PLAIN_MARGINS = 1.5, 8
# Features extend beyond an object, since a patch is kept if even its rim touches the object.
_OVERHANG = 3


class Target(NamedTuple):
    """What to search for to find one category.

    Lengths are in working pixels, which are the pixels of a training photo after resizing.

    Attributes:
        template: The terms that are summed to give the score.
        box: The typical box, as its centre (x, y) relative to the object's position, and its size.
        factor: The number of working pixels per pixel of a typical training photo.
    """

    template: Template
    box: NDArray[np.float64]
    factor: float


def targets_of(results: Results) -> list[Target]:
    """Return one target per category. They are computed once per fit."""
    if "targets" not in results.cache:
        if reason := why_not_searchable(results):
            raise ValueError(reason)
        background = background_words(results)
        results.cache["targets"] = [
            make_target(results.task.corpus, results.parameters, category, background)
            for category in range(results.task.corpus.num_categories)
        ]
    return results.cache["targets"]


def background_words(results: Results) -> NDArray[np.float64]:
    """Return the background word distribution p(w), against which windows are scored.

    It is the word frequencies of all training photos, averaged with those of any background photos.
    The training photos are included because scenes contain pieces of objects too. Against pure
    background, any window full of an object's words would score well, however they were arranged.
    """
    corpora = [x for x in (results.task.corpus, results.clutter) if x is not None]
    counts = np.array([np.bincount(one.words, minlength=one.num_words) + 1 for one in corpora])
    return np.mean(counts / counts.sum(axis=1, keepdims=True), axis=0)


def make_target(
    corpus: Corpus, estimates: Parameters, category: int, background: NDArray[np.float64]
) -> Target:
    photos = corpus[corpus.category_index == category]
    size = np.median(photos.image_sizes, axis=0)
    factor = corpus.vocabulary.resize_factor(*size)
    unit = factor * np.sqrt(size.prod())  # Working pixels per unit of position.
    spacing = _spacing(features := corpus.vocabulary.features_)

    # Features keep away from a photo's edges, so the window is smaller than the box.
    centres, extents = _feature_rectangles(photos) * unit
    centre, extent = centres.mean(axis=0), np.median(extents, axis=0)
    window = np.array([centre - extent / 2, centre + extent / 2])
    share = _COLOUR_CLUTTER_SHARE if isinstance(features, Colour) else CLUTTER_SHARE
    lattice, blur = (window / unit, spacing / unit), _BLUR * spacing / unit
    template = make_template(
        estimates, category, background, *lattice, clutter_share=share, blur=blur
    )

    # If the object's position varies on a plain background, the photos were not cropped to it. The
    # box is then taken from its features, and not from the photo's frame.
    wanders = centres.std(axis=0).max() > _WANDERING * spacing
    loose = wanders & (size * factor - extent > _PLAIN_MARGINS * spacing)
    outline = np.maximum(extent - _OVERHANG * spacing, extent / 2 + spacing)
    box = np.where(loose, [centre, outline], [(0, 0), size * factor]).ravel()
    return Target(template._replace(corner=window[0], spacing=spacing), box, factor)


def _feature_rectangles(photos: Corpus) -> NDArray[np.float64]:
    """The centre and the size of the rectangle around each photo's features."""
    starts = photos.offsets[:-1][photos.lengths > 0]
    low, high = (end.reduceat(photos.positions, starts) for end in (np.minimum, np.maximum))
    return np.array([(low + high) / 2, high - low])


def _spacing(features: Any) -> float:
    """Return the side of a template cell, which is the features' grid step if they have one.

    Otherwise the cell is as fine, relative to the photo, as the default grid of dense SIFT.
    """
    if isinstance(features, DenseSift | Colour):
        return features.step
    return DenseSift.step * np.sqrt(features.area / DenseSift.area)


def why_not_searchable(results: Results) -> str | None:
    if results.structure.scoring not in ("stock", "lda"):
        return (
            "detect searches with the paper's likelihood, eq. (14), which is not this edited "
            "model's. Use predict to label whole images, or fit the model shared_parts for "
            "detection."
        )
    if not results.structure.has_positions:
        return (
            "This run's model has no positions, so it cannot locate objects. Fit the model "
            "shared_parts or unshared_parts."
        )
    if results.task.corpus.vocabulary is None or results.task.corpus.image_sizes is None:
        return (
            "This run was fitted to a corpus that was not made from photos, so it cannot search "
            "photos. Fit it to photos cropped to the objects."
        )
    return None
