"""Detection on the UIUC car database (Shivani Agarwal, Aatif Awan and Dan Roth).

    SHAREDPARTS_DATA=data python benchmarks/cars.py [--run cars.nc]

`data/uiuc_cars` holds train/car, background, test, test_scale and the two truth files. The run is
fitted with default settings, and kept in the file given by `--run`, or read from it if it exists.
"""

import argparse
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import sharedparts

TEST_SETS = {
    "test": ("trueLocations.txt", (1, 1)),
    "test_scale": ("trueLocations_Scale.txt", (0.8, 2.2)),
}


def read_truth(path: Path) -> dict[str, np.ndarray]:
    """Each photo's cars, as the x and y of the window's centre and its width."""
    truth = {}
    for number, windows in re.findall(r"(\d+):(.*)", path.read_text()):
        cars = []
        for window in re.findall(r"\((.*?)\)", windows):
            row, column, width = [*map(int, window.split(",")), 100][:3]
            cars.append((column + width / 2, row + 0.2 * width, width))
        truth[f"test-{number}"] = np.reshape(cars, (-1, 3))
    return truth


def right_ones(table: pd.DataFrame, truth: dict[str, np.ndarray]) -> np.ndarray:
    """Whether each box, best first, is the first to find a car, by the database's own rule."""
    found, right = set(), []
    for box in table.sort_values("score", ascending=False).itertuples():
        photo = Path(box.image).stem
        errors = truth[photo] - (box.x + box.width / 2, box.y + box.height / 2, box.width)
        distances = ((errors / (truth[photo][:, 2:] * (0.25, 0.1, 0.25))) ** 2).sum(axis=1)
        new = [car for car in np.flatnonzero(distances <= 1) if (photo, car) not in found]
        found.update((photo, car) for car in new[:1])
        right.append(bool(new))
    return np.array(right)


@contextmanager
def timed(title: str, count: int = 1) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = (time.perf_counter() - wall) / count, (time.process_time() - cpu) / count
    print(f"{title}: {wall:.3g} s, {cpu:.3g} s of CPU time", flush=True)


def report_accuracy(run: sharedparts.SharedParts, data: Path) -> None:
    with timed("Templates, default threshold and one photo"):
        threshold = run.detect(data / "test" / "test-0.pgm").attrs["thresholds"]["car"]
    for name, (truth_file, scales) in TEST_SETS.items():
        truth = read_truth(data / truth_file)
        with timed(f"{name}, a photo", len(truth)):
            table = run.detect(data / name, scales=scales, threshold=-np.inf)
        right, num_cars = right_ones(table, truth), sum(map(len, truth.values()))
        at_equal, by_default = right[:num_cars], right[: (table["score"] >= threshold).sum()]
        print(
            f"  recall at equal precision {at_equal.mean():.3f} ({at_equal.sum()}/{num_cars})\n"
            f"  at the default threshold of {threshold:.1f}: precision {by_default.mean():.3f}, "
            f"recall {by_default.sum() / num_cars:.3f}"
        )


def fit_and_test(run_file: Path, data: Path) -> None:
    if not run_file.exists():
        with timed("Fit"):
            run = sharedparts.SharedParts(progress=False)
            run.fit(data / "train", background=data / "background").save(run_file)
    run = sharedparts.load(run_file)
    run.progress = False
    report_accuracy(run, data)
    sys.stdout.flush()


def report_large_photo(run_file: Path, source: Path, size: tuple[int, int]) -> None:
    """Search a photo that repeats `source`. This has a process to itself, for the peak memory."""
    run = sharedparts.load(run_file)
    run.progress = False
    run.detect(source)
    pixels = np.array(Image.open(source))
    pixels = np.pad(pixels, [(0, n) for n in np.subtract(size[::-1], pixels.shape)], "wrap")
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(pixels).convert("RGB").save(path := Path(folder, "large.jpg"))
        with timed(f"{pixels.size / 1e6:g} megapixels"):
            run.detect(path, threshold=-np.inf)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"  peak memory of the process {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path)
    arguments = parser.parse_args()
    if "SHAREDPARTS_DATA" not in os.environ:
        parser.error("set SHAREDPARTS_DATA to the folder that holds uiuc_cars")
    data = Path(os.environ["SHAREDPARTS_DATA"], "uiuc_cars")

    # A child inherits its parent's peak memory, so the parent does no work of its own.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        run_file = arguments.run or Path(folder, "cars.nc")
        pool.submit(fit_and_test, run_file, data).result()
        for size in ((2000, 1500), (4000, 3000)):
            pool.submit(report_large_photo, run_file, data / "test" / "test-1.pgm", size).result()


if __name__ == "__main__":
    main()
