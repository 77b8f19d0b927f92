import pytest

from sharedparts.cli.demo import run_demo


@pytest.mark.parametrize("name", ["report.html", "run.nc", "toys/train/car/car_000.png"])
def test_the_demo_refuses_to_replace_a_users_file(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="would be overwritten"):
        run_demo(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_the_demo_needs_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        run_demo(tmp_path / "file")
