"""The Caltech photos as the benchmarks use them."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from sharedparts import load_corpus, save_corpus
from sharedparts.features import Vocabulary, fetch_caltech16
from sharedparts.features.listing import PhotoList, find_photos, labelled_photos


def folder():
    """$SHAREDPARTS_DATA/caltech16, or else a download."""
    data = os.environ.get("SHAREDPARTS_DATA")
    return Path(data) / "caltech16" if data else fetch_caltech16()


def random_split(seed, **vocabulary):
    """Thirty training photos per category, the rest, and 30 and 100 photos of background.

    The words are learned from this split's training photos.
    """
    root, rng = folder(), np.random.default_rng(seed)
    lists = [labelled_photos(root / part) for part in ("train", "test")]
    paths = np.concatenate([each.paths for each in lists])
    labels = np.concatenate([each.labels for each in lists])
    chosen = np.zeros(len(paths), bool)
    for label in np.unique(labels):
        chosen[rng.choice(np.flatnonzero(labels == label), 30, replace=False)] = True
    train, test = (PhotoList(paths[m].tolist(), labels[m].tolist()) for m in (chosen, ~chosen))
    clutter = rng.permutation(find_photos(root / "background").paths).tolist()
    background = PhotoList(clutter[:30], ["background"] * 30)
    words = Vocabulary(**vocabulary, random_state=seed, progress=False)
    return words.fit_transform(train), *map(words.transform, (test, background, clutter[30:]))


def trimmed(corpus, features_per_image, seed):
    """A random choice of features, as many in every split, so that splits share compiled code."""
    rng, count = np.random.default_rng(seed), features_per_image * len(corpus)
    kept = np.sort(rng.choice(corpus.num_features, min(count, corpus.num_features), replace=False))
    lengths = np.bincount(corpus.image_index[kept], minlength=len(corpus))
    return dataclasses.replace(
        corpus,
        words=corpus.words[kept],
        positions=corpus.positions[kept],
        image_index=corpus.image_index[kept],
        offsets=np.r_[0, lengths.cumsum()].astype(np.int32),
    )


def keypoint_corpus(part="train"):
    """The SIFT keypoints of one folder, in words that are learned from the training photos."""
    cache = Path(__file__).parents[1] / ".benchmark_cache" / f"{part.replace('/', ' ')}.nc"
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        if part == "train":
            corpus = Vocabulary(600, "keypoint-sift").fit_transform(folder() / part)
        else:
            corpus = keypoint_corpus().vocabulary.transform(folder() / part)
        save_corpus(corpus, cache)
    return load_corpus(cache)
