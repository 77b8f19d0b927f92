"""The real corpus of the kernel benchmarks: SIFT keypoints of caltech16's training photos."""

import dataclasses
import os
from pathlib import Path

import joblib

from sharedparts.features import Vocabulary

CACHE = Path(__file__).parents[1] / ".benchmark_cache" / "keypoints.pkl"


def caltech_corpus():
    if not CACHE.exists():
        folder = Path(os.environ["SHAREDPARTS_DATA"]) / "caltech16" / "train"
        corpus = Vocabulary(600, "keypoint-sift").fit(folder).transform(folder)
        CACHE.parent.mkdir(exist_ok=True)
        joblib.dump(dataclasses.replace(corpus, vocabulary=None), CACHE)
    return joblib.load(CACHE)
