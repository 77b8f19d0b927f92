import ast
import doctest
import importlib
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the bottom up. A module may import its own layer and those before it.
LAYERS = {
    "model": [
        "numerics",
        "validation scales frames provenance corpus matching",
        "defaults priors distributions rows tabulation",
        "position_families appearances marks",
        "mixture parameters structure observation models descriptor_model scene_model simulation "
        "table_model",
        "factors fingerprints tracing program call",
        "scoring",
    ],
    "inference": [
        "history finiteness shards batches",
        "statistics density problem symmetries conditionals sweep",
        "reading",
        "start",
        "gibbs.moves gibbs.given_assignments gibbs.estimates gibbs.starts",
        "adapter",
        "gibbs",
        "gradient",
        "posterior",
        "registry snapshots chains",
    ],
    "features": [
        "arrays names decoding in_memory progress",
        "descriptors",
        "photos table_files tables points listing caltech quantisation projection extraction masks",
        "annotations",
        "vocabulary",
    ],
    "workbench": [
        "storage.files runs",
        "toys toy_scenes",
        "storage",
        "inputs",
        "fitting",
        "recognition densities",
        "detection",
        "estimator comparison",
        "plots boxes",
        "report",
        "cli __main__",
    ],
}
MAY_IMPORT = {"model": [], "inference": ["model"], "features": ["model"]}
MAY_IMPORT["workbench"] = list(MAY_IMPORT)
FILES_AND_PICTURES = {"cv2", "PIL", "matplotlib", "pathlib", "h5py", "h5netcdf", "arviz_plots"}
SOURCES = [path for folder in LAYERS for path in sorted((ROOT / folder).rglob("*.py"))]


def place_of(path):
    """Such as ("inference", "gibbs", "blocked")."""
    return tuple(
        part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
    )


def module_of(path):
    return ".".join(["sharedparts", *place_of(path)]).replace(".workbench", "")


def layer_of(folder, *inside):
    """None for a folder's own `__init__` and the names that it gathers."""
    for depth in (2, 1):
        for number, layer in enumerate(LAYERS[folder]):
            if ".".join(inside[:depth]) in layer.split():
                return number
    return None


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_one_way(folder):
    for path in (path for path in SOURCES if place_of(path)[0] == folder and place_of(path)[1:]):
        own = layer_of(*place_of(path))
        assert own is not None, f"Give {path} a place in LAYERS."
        for package, *inside in imports(path):
            may_read = folder in ("features", "workbench")
            assert may_read or package not in FILES_AND_PICTURES, path
            if package == "sharedparts" and inside:
                target = inside if inside[0] in LAYERS else ["workbench", *inside]
                if target[0] == folder:
                    assert layer_of(*target) in range(own + 1), f"{path} imports {inside}"
                else:
                    assert target[0] in MAY_IMPORT[folder], f"{path} imports {inside}"


def test_no_two_files_share_a_name():
    names = Counter(path.name for path in SOURCES if path.stem != "__init__")
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_estimator_touches_its_private_attributes():
    private = {"_fitted", "_results", "_open", "_corpus"}
    touching = {
        path.name
        for path in SOURCES
        for node in nodes(path)
        if isinstance(node, ast.Attribute) and node.attr in private
    }
    assert touching == {"estimator.py"}


def test_only_two_files_use_experimental_features():
    found = [path.name for path in SOURCES if "jax.experimental" in path.read_text("utf-8")]
    assert sorted(found) == ["loops.py", "shards.py"]


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_of(path.parent / "__init__.py") for path in SOURCES}


def test_examples_in_docstrings_run():
    results = [
        doctest.testmod(importlib.import_module(module_of(path)))
        for path in SOURCES
        if ">>>" in path.read_text("utf-8")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "sharedparts", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--parts" in result.stdout
    assert "sharedparts.cli" in result.stderr
    assert "jax" not in result.stderr


def test_importing_changes_no_global_setting():
    script = """
import os, warnings
import arviz_stats, cv2, jax, joblib, matplotlib.figure, numpyro, pandas, pooch, xarray
import scipy.cluster, sklearn.cluster, sklearn.metrics
def settings():
    return dict(jax.config.values), dict(os.environ), list(warnings.filters)
before = settings()
import sharedparts
for name in dir(sharedparts):
    getattr(sharedparts, name)
after = settings()
assert before[0].items() <= after[0].items() and before[1:] == after[1:]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
