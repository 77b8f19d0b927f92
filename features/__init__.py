"""Photos and labels in, visual words and positions out."""

from sharedparts.features.dense import DenseSift
from sharedparts.features.keypoints import KeypointSift
from sharedparts.features.kinds import FeatureType
from sharedparts.features.photos import SkippedPhotoWarning
from sharedparts.features.vocabulary import Vocabulary

__all__ = ["DenseSift", "FeatureType", "KeypointSift", "SkippedPhotoWarning", "Vocabulary"]
