import ast
import doctest
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "model": {"model"},
    "inference": {"model", "inference"},
    "features": {"model", "features"},
}
FILES_AND_PICTURES = {"cv2", "PIL", "matplotlib", "pathlib", "h5py", "h5netcdf", "arviz_plots"}


def imports(folder):
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path.name, [*node.module.split("."), a.name]) for a in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folders_import_only_what_the_design_allows(folder):
    found = list(imports(folder))
    assert found
    for file, (package, *inside) in found:
        if package == "sharedparts":
            assert set(inside[:1]) & MAY_IMPORT[folder], f"{folder}/{file} imports {inside}"
        if folder != "features":
            assert package not in FILES_AND_PICTURES, f"{folder}/{file} imports {package}"


def test_examples_in_docstrings_run():
    results = [
        doctest.testmod(importlib.import_module(f"sharedparts.{module}"))
        for path in ROOT.glob("*/*.py")
        if path.parent.name in (*MAY_IMPORT, "workbench") and ">>>" in path.read_text("utf-8")
        for module in [f"{path.parent.name}.{path.stem}".removeprefix("workbench.")]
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
