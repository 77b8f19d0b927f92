"""Detection on the BCCD blood smears (shenggan, from cosmicad and akshaylamba), with no tuning.

python benchmarks/cells.py DATA
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np

import sharedparts
from sharedparts.detection.precision_recall import curves
from sharedparts.features.annotations.annotated import annotated_photos

if __name__ == "__main__":
    warnings.simplefilter("ignore", sharedparts.features.SkippedPhotoWarning)
    splits, began = Path(sys.argv[1], "blood_cells/ImageSets/Main"), time.process_time()
    run = sharedparts.SharedParts(features="colour", progress=False).fit(splits / "train.txt")
    fitted = time.process_time()
    print(sharedparts.evaluate(run, splits / "val.txt"))
    print(
        f"CPU seconds: {fitted - began:.0f} to fit, {time.process_time() - fitted:.0f} to evaluate"
    )
    found = curves(run.detect(splits / "val.txt"), annotated_photos(splits / "val.txt").boxes)
    print("At the default thresholds: AP, recall and precision")
    for label, curve in found.items():
        print(
            label, np.round([curve.average_precision(), curve.recall[-1], curve.precision[-1]], 3)
        )
