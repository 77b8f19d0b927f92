"""Learning from the training boxes how large objects are in scenes, and how much they overlap."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sharedparts.detection.suppression import MOST_OVERLAP, overlaps
from sharedparts.features.in_memory import path_and_box
from sharedparts.model import Corpus

# The fraction of training boxes that may fall outside each learned limit on size or overlap.
_RARE = 0.03
_MOST_LEARNED_OVERLAP = 0.7  # With a larger overlap, one object would be found several times.
_SIZE_POWER = 0.3


class SearchSettings(NamedTuple):
    """The settings for searching scenes, as learned from the training boxes.

    Attributes:
        scales: The smallest and largest scale at which to search for each category.
        most_overlap: The largest overlap allowed between boxes of each pair of categories, as a
            fraction of the smaller box.
        annotated: Whether the run was trained on boxes within scenes. Such boxes end at their
            photo's edge.
    """

    scales: Float[np.ndarray, "category 2"]
    most_overlap: Float[np.ndarray, "category category"]
    annotated: bool

    @property
    def size_power(self) -> float:
        """The power of a box's area by which its score is weighted when boxes compete.

        Scores sum the same number of terms at every scale, so without this weight a small box
        inside a large object could beat the box around the whole object.
        """
        return _SIZE_POWER * self.annotated


def learn_search_settings(corpus: Corpus) -> SearchSettings:
    """Learn the search settings from the training boxes.

    Cropped photos give no information about scenes. After a fit to them, objects are searched for
    at their training size, and only the default overlap is allowed.
    """
    count, scenes = corpus.num_categories, defaultdict(list)
    scales, most_overlap = np.ones((count, 2)), np.full((count, count), MOST_OVERLAP)
    for name, category in dict.fromkeys(zip(corpus.names, corpus.category_index, strict=True)):
        path, box = path_and_box(name)
        if box is not None:
            scenes[path].append((category, *box))
    if not scenes:
        return SearchSettings(scales, most_overlap, False)

    categories, sizes, worst = [], [], []
    for boxes in map(np.array, scenes.values()):
        centres, sides = boxes[:, 1:3] + boxes[:, 3:] / 2, boxes[:, 3:]
        shares = overlaps(centres[:, None], sides[:, None], centres, sides) * (
            1 - np.eye(len(boxes))
        )
        worst += [*(shares[..., None] * np.eye(count)[boxes[:, 0]]).max(axis=1)]
        categories += [*boxes[:, 0]]
        sizes += [*sides]
    for category in set(categories):
        own = np.equal(categories, category)
        typical = np.median(corpus.image_sizes[corpus.category_index == category], axis=0).prod()
        areas = np.quantile(np.prod(sizes, axis=1)[own], [_RARE, 1 - _RARE])
        scales[category] = np.sqrt(areas / typical)
        most_overlap[category] = np.quantile(np.array(worst)[own], 1 - _RARE, axis=0)
    most_overlap = np.maximum(most_overlap, most_overlap.T)
    return SearchSettings(scales, most_overlap.clip(MOST_OVERLAP, _MOST_LEARNED_OVERLAP), True)
