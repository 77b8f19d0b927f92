"""The `demo` command, which runs the whole pipeline on drawn toys, from pixels to a report."""

from pathlib import Path

import numpy as np
import pandas as pd

from sharedparts import plots
from sharedparts.boxes import plot_boxes
from sharedparts.cli.options import save_picture
from sharedparts.comparison.evaluation import evaluate
from sharedparts.estimator import SharedParts
from sharedparts.features import DenseSift
from sharedparts.report.page import write_report
from sharedparts.storage.files import PathName, check_all_writable
from sharedparts.toy_scenes.scenes import draw_scenes
from sharedparts.toys.pictures import SIDE, draw_toys

# Each file's kind, and what it holds.
_OUTPUTS = {
    "run.nc": ("run", "the fitted run, for the other commands"),
    "parts.png": ("plot", "each category's parts"),
    "patches.png": ("plot", "what each part looks like"),
    "traces.png": ("plot", "the chains' traces"),
    "detection.png": ("plot", "toys found among clutter"),
    "report.html": ("report", "the report: open it in a browser"),
}


def run_demo(folder: PathName, seed: int = 0, force: bool = False) -> None:
    """Draw toys, fit and evaluate the model, print the results, and write pictures and a report."""
    folder = Path(folder).expanduser()
    for name, (kind, _) in _OUTPUTS.items():
        check_all_writable([folder / name], kind, force)
    toys = folder / "toys"
    truth = draw_toys(toys, seed=seed, plain=True, overwrite=force)
    counts = truth["split"].value_counts()
    print(
        f"Drew {counts['train']} training and {counts['test']} test photos of "
        f"{truth['label'].nunique()} kinds of toy. Fitting them starts with a pause to compile.",
        flush=True,
    )
    run = demo_estimator(seed)
    run.fit(toys / "train", background=toys / "background" / "train")
    run.progress = False
    run.save(folder / "run.nc", overwrite=force)
    print(f"\n{run.diagnosis_}\n")

    test, negatives = toys / "test", toys / "background" / "test"
    evaluation = evaluate(run, test, negatives)
    error, spread = position_errors(run, truth)
    scene = draw_scenes(
        toys / "scenes", num_scenes=1, num_objects=6, seed=4, plain=True, overwrite=force
    )
    boxes = run.detect(scene.attrs["images"])
    print(f"Held-out accuracy: {evaluation.balanced_accuracy:.3f} (balanced)")
    print(f"Mean detection AUC: {np.mean(list(evaluation.detection_auc.values())):.3f}")
    print(
        f"Reference positions: {error:.1f} pixels from the test toys' true positions, "
        f"which vary by {spread:.1f} (root mean squares)"
    )
    print(f"Drawn in a cluttered scene: {_listed(scene)}")
    print(f"Found there:                {_listed(boxes)}", flush=True)

    save_picture(lambda: plots.category_parts(run), folder / "parts.png", force)
    save_picture(lambda: plots.part_patches(run), folder / "patches.png", force)
    save_picture(lambda: plots.traces(run), folder / "traces.png", force)
    save_picture(
        lambda: plot_boxes(boxes, scene.attrs["images"][0]), folder / "detection.png", force
    )
    write_report(run, folder / "report.html", test=test, negatives=negatives, overwrite=force)
    print("\nWrote")
    for name, (_, meaning) in ({"toys": ("", "the drawn photos")} | _OUTPUTS).items():
        print(f"  {folder / name}{' ' * (15 - len(name))}{meaning}")


def demo_estimator(seed: int) -> SharedParts:
    """Return the demo's estimator, whose contrast limit drops patches that only graze a toy."""
    features = DenseSift(step=5, min_contrast=5)
    return SharedParts(6, 150, features, num_chains=4, num_samples=200, random_state=seed)


def position_errors(run: SharedParts, truth: pd.DataFrame) -> tuple[float, float]:
    """Measure the error in locating the test toys by r, and by the mean training position."""
    train, test = (truth[truth["split"] == split] for split in ("train", "test"))
    shifts = (test[["x", "y"]] - train[["x", "y"]].mean()).to_numpy()
    errors = SIDE * run.reference_positions(test["path"].tolist()) - shifts
    error, spread = (float(np.sqrt((gaps**2).sum(axis=1).mean())) for gaps in (errors, shifts))
    return error, spread


def _listed(boxes: pd.DataFrame) -> str:
    return ", ".join(sorted(boxes["label"])) or "nothing"
