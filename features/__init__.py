"""Feature extraction, which turns photos into visual words and their positions."""

from sharedparts.features.caltech import fetch_caltech16
from sharedparts.features.descriptors.affine import AffineSift
from sharedparts.features.descriptors.colour import Colour
from sharedparts.features.descriptors.dense import DenseSift
from sharedparts.features.descriptors.dinov2 import Dinov2
from sharedparts.features.descriptors.keypoints import KeypointSift
from sharedparts.features.descriptors.kinds import FeatureType
from sharedparts.features.photos import SkippedPhotoWarning
from sharedparts.features.vocabulary import Vocabulary

__all__ = [
    "AffineSift",
    "Colour",
    "DenseSift",
    "Dinov2",
    "FeatureType",
    "KeypointSift",
    "SkippedPhotoWarning",
    "Vocabulary",
    "fetch_caltech16",
]
