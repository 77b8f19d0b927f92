import os
import sys
from pathlib import Path

import pytest

import sharedparts


def pytest_configure(config):
    """Compiling takes most of the time, so tests share compiled code. A size turns locking on."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("jax"))
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
        # A folder's conftest may have imported JAX already. Entries written without the size
        # lack their access times, and would make a later run that has the size fail.
        if jax := sys.modules.get("jax"):
            jax.config.update("jax_compilation_cache_max_size", 2**30)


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
    run = sharedparts.SharedParts(12, 80, num_warmup=60, num_samples=40, progress=False)
    return run.fit(toys / "train", background=toys / "background" / "train")
