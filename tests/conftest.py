import os
import sys
from pathlib import Path

import pytest

import sharedparts

NUM_TURNS = 10


def pytest_addoption(parser):
    parser.addoption(
        "--turn",
        type=int,
        help=f"Run only this turn's share of the rotating tests. Turns repeat after {NUM_TURNS}.",
    )


def pytest_configure(config):
    """Compiling takes most of the time, so all tests and their processes share compiled code."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))


def pytest_collection_modifyitems(config, items):
    if (turn := config.getoption("turn")) is None:
        return
    rotating = [x for x in items if all(map(x.get_closest_marker, ["slow", "rotating"]))]
    resting = {item for number, item in enumerate(rotating) if (number - turn) % NUM_TURNS}
    config.hook.pytest_deselected(items=list(resting))
    items[:] = [item for item in items if item not in resting]


def pytest_runtest_teardown(item):
    """Compiled code takes memory maps, of which Linux allows a process only 65,530."""
    maps = Path("/proc/self/maps")
    if item.get_closest_marker("slow") and maps.exists() and maps.read_text().count("\n") > 25_000:
        sys.modules["jax"].clear_caches()


@pytest.fixture(scope="session")
def real_data():
    """The folder of public photos (caltech16, uiuc_cars, formats) that the repository lacks."""
    folder = os.environ.get("SHAREDPARTS_DATA")
    if not folder:
        pytest.skip("set SHAREDPARTS_DATA to a folder of real photos (see docs/benchmarks.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """A folder of drawn photos: train, test, background/train and background/test."""
    folder = tmp_path_factory.mktemp("toys")
    sharedparts.draw_toys(folder, num_train=8, num_test=4)
    return folder


@pytest.fixture(scope="session")
def toy_run(toys):
    """A run fitted to the drawn photos. Tests must not change it."""
    run = sharedparts.SharedParts(
        12, 80, num_warmup=60, num_samples=40, search_rounds=2, progress=False
    )
    return run.fit(toys / "train", background=toys / "background" / "train")
