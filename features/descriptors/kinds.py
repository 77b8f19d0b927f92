"""Feature types: the interface, the built-in names, and their settings as plain data."""

import dataclasses
import json
from typing import Any, Protocol, cast

import numpy as np

from sharedparts.features.arrays import Described, Pixels, Tiling
from sharedparts.features.descriptors.affine import AffineSift
from sharedparts.features.descriptors.colour import Colour
from sharedparts.features.descriptors.dense import DenseSift
from sharedparts.features.descriptors.dinov2 import Dinov2
from sharedparts.features.descriptors.keypoints import KeypointSift

BUILT_IN: dict[str, type[DenseSift | KeypointSift | AffineSift | Colour | Dinov2]] = {
    "dense-sift": DenseSift,
    "keypoint-sift": KeypointSift,
    "affine-sift": AffineSift,
    "colour": Colour,
    "dinov2": Dinov2,
}


class FeatureType(Protocol):
    """The interface of a feature extractor, which you can implement as a function or an object.

    It receives an image that has already been resized, and must not resize it again. The optional
    attributes `area` and `max_enlargement` control that resizing. Without them, a photo is resized
    to about the area of 200 × 200 pixels, and its sides are at most doubled.

    Example::

        def pixel_colours(image):
            y, x = np.mgrid[0 : image.shape[0] : 8, 0 : image.shape[1] : 8].reshape(2, -1)
            return np.column_stack([x, y]), image[y, x]

        vocabulary = Vocabulary(num_words=50, features=pixel_colours)
    """

    def __call__(self, image: Pixels, /) -> Described:
        """Extract the features of one image.

        Args:
            image: A uint8 RGB array, height × width × 3.

        Returns:
            The points (n × 2, x and y in pixels) and their descriptors (n × d).
        """
        ...


@dataclasses.dataclass(frozen=True)
class Custom:
    """Wraps a user's feature type and checks its output. Every field but `function` is saved."""

    name: str
    area: float
    max_enlargement: float
    function: FeatureType | None = None

    @property
    def tiling(self) -> Tiling:
        return getattr(self.function, "tiling", Tiling())

    def __call__(self, image: Pixels) -> Described:
        if self.function is None:
            raise ValueError(
                f"This vocabulary was made with your own feature function, {self.name}, which "
                "cannot be saved in a file. Pass it again: load(path, features=...)."
            )
        output = self.function(image if image.ndim == 3 else np.dstack([image] * 3))
        expected = f"{self.name} must return points (n, 2) and descriptors (n, d)"
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError(f"{expected}, not {type(output).__name__}.")
        points, descriptors = np.asarray(output[0], float), np.asarray(output[1], np.float32)
        if points.size == 0:
            return np.empty((0, 2)), np.empty((0, 0), np.float32)
        if descriptors.ndim != 2 or points.shape != (len(descriptors), 2):
            raise ValueError(f"{expected}, not {points.shape} and {descriptors.shape}.")
        if not (np.isfinite(points).all() and np.isfinite(descriptors).all()):
            raise ValueError(f"{self.name} returned NaN or infinite values.")
        return points, descriptors


# A feature type that states how photos are resized for it.
Describer = DenseSift | KeypointSift | AffineSift | Colour | Dinov2 | Custom


def feature_type(features: str | FeatureType) -> Describer:
    """A built-in feature type or a `Custom`, from a name, an instance or a function."""
    if isinstance(features, str) and features in BUILT_IN:
        return BUILT_IN[features]()
    if type(features) in (*BUILT_IN.values(), Custom):
        return cast(Describer, features)
    if isinstance(features, type):
        raise ValueError(f"features must be an instance, such as {features.__name__}().")
    if not callable(features):
        raise ValueError(
            f"Unknown features {features!r}. Choose from {', '.join(BUILT_IN)}, or pass a function."
        )
    return Custom(
        getattr(features, "__name__", type(features).__name__),
        getattr(features, "area", DenseSift.area),
        getattr(features, "max_enlargement", DenseSift.max_enlargement),
        features,
    )


def to_settings(features: Describer) -> dict[str, Any]:
    """Convert a feature type to a dict of JSON types, for saving."""
    kind = next((name for name, cls in BUILT_IN.items() if type(features) is cls), "custom")
    fields = {name: value for name, value in vars(features).items() if name != "function"}
    return json.loads(json.dumps({"type": kind, **fields}, default=np.generic.item))


def from_settings(settings: dict[str, Any], given: str | FeatureType | None) -> Describer:
    """Undo `to_settings`. `given` supplies a user's function, or a network that has moved."""
    fields = dict(settings)
    kind = fields.pop("type")
    if kind == "custom":
        return Custom(**fields, function=None if given is None else feature_type(given))
    if kind not in BUILT_IN:
        raise ValueError(f"This release has no feature type {kind!r}. Upgrade sharedparts.")
    saved = BUILT_IN[kind](**fields)
    if given is None:
        return saved
    if identity(feature_type(given)) != identity(saved):
        raise ValueError(f"The vocabulary was made with {saved}, not {given}. Leave features out.")
    return feature_type(given)


def identity(features: Describer) -> dict[str, object]:
    """Return the settings that determine what a word means, which excludes a network's location."""
    return {name: value for name, value in to_settings(features).items() if name != "source"}
