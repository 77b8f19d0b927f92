"""Photos and labels in, visual words and positions out."""

from sharedparts.features.affine import AffineSift
from sharedparts.features.caltech import fetch_caltech16
from sharedparts.features.dense import DenseSift
from sharedparts.features.dinov2 import Dinov2
from sharedparts.features.keypoints import KeypointSift
from sharedparts.features.kinds import FeatureType
from sharedparts.features.photos import SkippedPhotoWarning
from sharedparts.features.vocabulary import Vocabulary

__all__ = [
    "AffineSift",
    "DenseSift",
    "Dinov2",
    "FeatureType",
    "KeypointSift",
    "SkippedPhotoWarning",
    "Vocabulary",
    "fetch_caltech16",
]
