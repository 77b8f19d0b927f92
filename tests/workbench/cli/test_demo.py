import re

import numpy as np
import pytest
from PIL import Image

import sharedparts
from sharedparts.cli.demo import run_demo
from sharedparts.toys.pictures import SIDE


@pytest.mark.slow
def test_the_demo_recognises_and_locates_the_toys_and_can_be_run_again(tmp_path, capsys):
    folder = tmp_path / "demo"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    run_demo(folder)
    printed = capsys.readouterr().out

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

    (folder / "report.html").write_text("stale")
    run_demo(folder)
    assert capsys.readouterr().out == printed
    assert run.diagnosis_.verdict.capitalize() in (folder / "report.html").read_text("utf-8")
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["report.html", "run.nc", "toys/train/car/car_000.png"])
def test_the_demo_refuses_to_replace_a_users_file(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="did not write"):
        run_demo(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_the_demo_needs_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        run_demo(tmp_path / "file")
