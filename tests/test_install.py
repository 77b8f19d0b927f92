"""The package works away from the checkout. Its dependencies come from this environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sharedparts
from sharedparts.toys.pictures import SIDE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SOURCES = ("model", "inference", "features", "workbench")


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def installed(folder):
    """Build a wheel from a git repository of the sources, and install it in a folder."""
    source, site, pip = folder / "source", folder / "site", (sys.executable, "-m", "pip")
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__py*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *arguments)
    call(*pip, "wheel", "--no-deps", "-w", folder, f"git+{source.as_uri()}")
    call(*pip, "install", "--no-deps", "--target", site, *folder.glob("*.whl"))
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"bin", "sharedparts"}
    return site


def test_the_installed_demo_recognises_and_locates_the_toys_and_can_be_run_again(tmp_path):
    site, folder = installed(tmp_path), tmp_path / "home" / "demo"
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    (folder.parent / "model.py").write_text("raise RuntimeError('a file of the user')")
    options = {"cwd": folder.parent, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(
        sys.executable, "-c", "import sharedparts.model as m; print(m.__file__)", **options
    )
    assert Path(where.strip()).is_relative_to(site)
    printed = call(site / "bin" / "sharedparts", "demo", "-o", folder, **options)

    run = sharedparts.load(folder / "run.nc")
    truth = sharedparts.draw_toys(tmp_path / "again", plain=True).query("split == 'test'")
    accuracy = np.mean(run.predict(list(truth.path)) == truth.label)
    assert accuracy >= 0.95
    assert run.diagnosis_.verdict == "converged"
    assert f"Held-out accuracy: {accuracy:.3f}" in printed

    errors = SIDE * run.reference_positions(list(truth.path)) - truth[["x", "y"]].to_numpy()
    assert errors.std(axis=0).max() < 2
    assert truth[["x", "y"]].std().min() > 15
    assert float(re.search(r"Reference positions: (\S+) pixels", printed)[1]) < 3

    drawn, found = (re.search(rf"{line}: +(.*)", printed)[1] for line in ("scene", "Found there"))
    assert found == drawn
    for name in ("parts", "patches", "traces", "detection"):
        with Image.open(folder / f"{name}.png") as picture:
            assert np.asarray(picture.convert("L")).std() > 10
    assert printed.splitlines()[-1].split()[0] == str(folder / "report.html")

    with (folder / "report.html").open("a") as report:  # It is still known as an earlier report.
        report.write("stale")
    assert call(site / "bin" / "sharedparts", "demo", "-o", folder, **options) == printed
    page = (folder / "report.html").read_text("utf-8")
    assert run.diagnosis_.verdict.capitalize() in page
    assert not page.endswith("stale")
    assert (folder / "notes.txt").read_text() == "mine"
