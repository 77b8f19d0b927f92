"""The package works away from the checkout. Its dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("model", "inference", "features", "workbench")


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(route, tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__py*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = sys.executable, "-m", "pip"
    if route == "wheel":
        call(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        [target] = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            call(*git, *arguments)
        target = f"git+{source.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, target)
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"bin", "sharedparts"}

    home.mkdir()
    (home / "model.py").write_text("raise RuntimeError('a file of the user')")
    options = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(
        sys.executable, "-c", "import sharedparts.model as m; print(m.__file__)", **options
    )
    assert Path(where.strip()).is_relative_to(site)
    assert "accuracy" in call(site / "bin" / "sharedparts", "demo", **options).lower()
    assert list(home.glob("demo/*.html"))
