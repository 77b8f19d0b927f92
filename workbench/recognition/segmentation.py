"""Labelling each pixel of a photo with the object of its nearest feature."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import KDTree

from sharedparts.features.masks import INDEX
from sharedparts.model import Corpus
from sharedparts.model.corpus import OBJECT
from sharedparts.recognition.mark_predictions import predicted_mark
from sharedparts.runs.results import Results

Mask = NDArray[np.uint8]

# Dense features overlap, so their likelihood is tempered. These weights were chosen by cross-
# validation.
_FEATURE_WEIGHTS = {"word": 0.03, "descriptor": 0.1}
_LONGEST_SIDE = 512  # Features are far coarser than this, so larger photos are labelled in blocks.


def segmented(results: Results, corpus: Corpus, feature_weight: float | None) -> list[Mask]:
    """One index mask per image of a corpus of photos."""
    if corpus.image_sizes is None:
        raise ValueError("Only photos can be segmented. To label points, use impute.")
    if feature_weight is None:
        feature_weight = _FEATURE_WEIGHTS[results.structure.appearance]
    levels = predicted_mark(results, corpus, OBJECT, feature_weight).argmax(axis=1)
    return nearest_labels(corpus, mask_indices(results.task.corpus)[levels])


def check_segments(results: Results) -> None:
    if OBJECT not in results.structure.marks or OBJECT not in results.task.corpus.mark_levels:
        raise ValueError("This run cannot segment. Fit the model scene_parts to photos with masks.")


def mask_indices(train: Corpus) -> Mask:
    """Return each object's index in the training masks, or its rank if there were no masks."""
    codes = train.mark_values[OBJECT]
    indices = pd.Series(train.mark_values.get(INDEX, codes)).groupby(codes).first()
    count = len(train.mark_levels[OBJECT])
    return np.array([indices.get(level, level) for level in range(count)], np.uint8)


def nearest_labels(corpus: Corpus, labels: Mask) -> list[Mask]:
    """For each photo, the label of the feature that is nearest to each pixel."""
    masks = []
    for image, size in enumerate(corpus.image_sizes):
        span, step = slice(*corpus.offsets[image : image + 2]), -(-size.max() // _LONGEST_SIDE)
        centres = [np.arange(0, side, step) + (step - side) / 2 for side in size]
        pixels = np.dstack(np.meshgrid(*centres)) / np.sqrt(size.prod())
        blocks = labels[span][KDTree(corpus.positions[span]).query(pixels)[1]]
        masks.append(blocks.repeat(step, axis=0).repeat(step, axis=1)[: size[1], : size[0]])
    return masks
