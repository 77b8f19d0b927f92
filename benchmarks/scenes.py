"""Segmenting street photos with `scene_parts`, beside a logistic regression on the same features.

python benchmarks/scenes.py dense-sift|dinov2 [--validate] [--ablations]

Accuracy and mean IoU pool the labelled pixels of all test photos. `--validate` holds out some of
the training towns instead, and tries several weights of a feature: settings are chosen that way.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from sharedparts import SharedParts
from sharedparts.recognition.segmentation import mask_indices, nearest_labels

HELD_OUT_TOWNS = "london", "barcelona"
ABLATIONS = {
    "fixed positions and proportions": (False, {"likeness": None}),
    "with independent reference positions": (True, {"likeness": None, "correlated": False}),
    "with correlated ones": (True, {"likeness": None}),
    "the default, with shared parts": (True, {"shared": True}),
}


def report(name, masks, corpus):
    truths = [Path(x).parents[1] / "masks" / f"{Path(x).stem}.png" for x in corpus.names]
    truth = np.concatenate([np.ravel(Image.open(path)) for path in truths]).astype(int)
    found, size = np.concatenate([*map(np.ravel, masks)]), truth[truth < 255].max() + 1
    counts = np.bincount((truth * size + found)[truth < 255], None, size**2).reshape(size, size)
    right = counts.diagonal()
    overlap = np.mean(right / (counts.sum(axis=0) + counts.sum(axis=1) - right))
    print(f"{name:42}{100 * right.sum() / counts.sum():.1f} / {100 * overlap:.1f}", flush=True)


def regression(train, test):
    def design(corpus):
        places = PolynomialFeatures(3).fit_transform(corpus.positions / train.spread)
        if corpus.words is None:
            return np.hstack([places, corpus.descriptors / train.descriptor_scale])
        return sparse.hstack([places, sparse.eye(corpus.num_words).tocsr()[corpus.words]]).tocsr()

    labelled = ~np.isnan(objects := train.mark_values["object"])
    fitted = LogisticRegression(max_iter=300).fit(design(train)[labelled], objects[labelled])
    return nearest_labels(test, mask_indices(train)[fitted.predict(design(test)).astype(int)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", choices=["dense-sift", "dinov2"])
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--ablations", action="store_true")
    options, folder = parser.parse_args(), Path(os.environ["SHAREDPARTS_DATA"], "streets")
    train, test = (sorted((folder / x / "images").iterdir()) for x in ("train", "test"))
    if options.validate:
        test = [path for path in train if any(town in path.name for town in HELD_OUT_TOWNS)]
        train = [path for path in train if path not in test]
    warnings.filterwarnings("ignore", ".* masks belong to no photo|lbfgs failed")
    settings = {"model": "scene_parts", "features": options.features, "progress": False}
    began = time.process_time()
    run = SharedParts(**settings).fit(train, masks=folder / "train" / "masks")
    print(f"Describing and fitting {run.corpus_} took {time.process_time() - began:.0f} CPU s.")
    test = run.vocabulary_.transform(test)
    report("logistic regression with positions", regression(run.corpus_, test), test)
    report("the default", run.segment(test), test)
    began = time.process_time()
    for weight in (weights := (0.01, 0.03, 0.1, 0.3, 1) if options.validate else (1,)):
        report(f"with feature_weight={weight}", run.segment(test, feature_weight=weight), test)
    seconds = (time.process_time() - began) / len(test) / len(weights)
    print(f"Segmenting took {seconds:.2f} CPU s per photo, including the tracing of the model.")
    for name, (reference, arguments) in ABLATIONS.items() if options.ablations else ():
        other = SharedParts(reference=reference, model_kwargs=arguments, **settings)
        report(name, other.fit(run.corpus_).segment(test), test)
