"""Average precision at an intersection over union of 0.5, by COCO's rules."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sharedparts.features.annotations.annotated import CORNERS

_LEAST_IOU, _MOST_A_PHOTO = 0.5, 100
_RECALLS = np.linspace(0, 1, 101)


class Curve(NamedTuple):
    """The recall and precision after each detected box, in order of decreasing score."""

    recall: NDArray[np.float64]
    precision: NDArray[np.float64]

    def average_precision(self) -> float:
        best_onward = np.append(np.maximum.accumulate(self.precision[::-1])[::-1], 0)
        return float(best_onward[np.searchsorted(self.recall, _RECALLS)].mean())


def curves(found: pd.DataFrame, truth: pd.DataFrame) -> dict[object, Curve]:
    """Return the precision-recall curve of each label that has at least one true box.

    A detection of a crowd, or of an object marked as difficult, counts as neither right nor wrong.

    Args:
        found: The table that `detect` returns.
        truth: The `boxes` of annotated photos.
    """
    found = found.sort_values("score", ascending=False, kind="stable")
    found = found.groupby(["image", "label"], sort=False).head(_MOST_A_PHOTO)
    made = {}
    for label, own in truth.groupby("label"):
        if count := int((~(own["difficult"] | own["crowd"])).sum()):
            boxes, scenes = found[found["label"] == label], dict(list(own.groupby("image")))
            outcomes = np.zeros(len(boxes))
            for image, rows in boxes.groupby("image").indices.items():
                outcomes[rows] = _outcomes(boxes.iloc[rows], scenes.get(image, own[:0]))
            right = outcomes[~np.isnan(outcomes)].cumsum()
            made[label] = Curve(right / count, right / np.arange(1, len(right) + 1))
    return made


def _outcomes(found: pd.DataFrame, truth: pd.DataFrame) -> NDArray[np.float64]:
    """1 for a box that is the first to find an object, 0 for a false one, and NaN for neither."""
    low, size = (found[names].to_numpy()[:, None] for names in (["x", "y"], ["width", "height"]))
    corners, crowd = truth[CORNERS].to_numpy(), truth["crowd"].to_numpy()
    spans = np.minimum(low + size, corners[:, 2:]) - np.maximum(low, corners[:, :2])
    common, areas = spans.clip(0).prod(axis=-1), (corners[:, 2:] - corners[:, :2]).prod(axis=-1)
    ious = common / (size.prod(axis=-1) + np.where(crowd, 0, areas - common))
    ignored = crowd | truth["difficult"].to_numpy()
    free, outcomes = ~ignored, np.zeros(len(found))
    for number, row in enumerate(ious):
        if (row[free] >= _LEAST_IOU).any():
            free[np.where(free, row, 0).argmax()], outcomes[number] = False, 1
        elif (row[ignored] >= _LEAST_IOU).any():
            outcomes[number] = np.nan
    return outcomes
