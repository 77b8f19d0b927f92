"""What a fitted run looks for in a scene: a template, a box and a resize factor a category."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedparts.features import Colour, DenseSift
from sharedparts.model import Corpus
from sharedparts.model.parameters import Parameters
from sharedparts.model.scoring.windows import CLUTTER_SHARE, Template, make_template
from sharedparts.results import Results

_COLOUR_CLUTTER_SHARE = 0.2  # Its patches hardly overlap, so they do not fail together.
# Lengths in cells of the template.
_BLUR = 0.5  # Parts can be thinner than the grid that they were fitted on.
_WANDERING, _PLAIN_MARGINS = 1.5, 8
_OVERHANG = 3  # A patch is not flat if its rim touches the object, so features lie outside it.


class Target(NamedTuple):
    """One category. Lengths are in working pixels: those of a training photo once resized.

    Attributes:
        template: The terms of the score.
        box: The centre (x, y) of the typical box, from the object's place, and its size.
        factor: Working pixels in a pixel of a typical training photo.
    """

    template: Template
    box: NDArray[np.float64]
    factor: float


def targets_of(results: Results) -> list[Target]:
    """One target for each of the run's categories, made once for each fit."""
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
    """p(w): the word frequencies of all training photos, averaged with any background photos'.

    Scenes hold pieces of objects too. Against pure background, any window full of an object's
    words scores well, however they are arranged.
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
    unit = factor * np.sqrt(size.prod())  # Of the corpus's positions.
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

    # An object that wanders over a plain ground was not cropped, so the frame is not its box.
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
    """The side of a cell: the features' own grid, or one as fine as the default grid."""
    if isinstance(features, DenseSift | Colour):
        return features.step
    return DenseSift.step * np.sqrt(features.area / DenseSift.area)


def why_not_searchable(results: Results) -> str | None:
    if results.structure.scoring not in ("stock", "lda"):
        return (
            "detect searches with the paper's likelihood, eq. (14), which is not this edited "
            "model's. It can still label whole images."
        )
    if not results.structure.has_positions:
        return (
            "This run's model has no positions, so it cannot place objects. "
            "Fit the shared or the unshared model."
        )
    if results.task.corpus.vocabulary is None or results.task.corpus.image_sizes is None:
        return (
            "This run was fitted to a corpus that was not made from photos, so it cannot search "
            "photos. Fit it to photos cropped to the objects."
        )
    return None
