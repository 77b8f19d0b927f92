import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from altered_runs import altered

from sharedparts import cli, load, load_corpus, save_corpus
from sharedparts.features.progress import progress_bar
from sharedparts.plots.pixels import photo_of

QUICK = "--parts", 4, "--warmup", 40, "--draws", 40


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sharedparts", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def run_file(toy_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.nc"
    toy_run.save(path)
    return path


def test_fit_gives_what_the_estimator_does(command, fitted, planted, tmp_path):
    save_corpus(planted[0], "train.nc")
    status, output, _ = command("fit", "train.nc", "-o", "run.nc", *QUICK)
    assert status == 0
    assert str(fitted.diagnosis_) in output
    assert load("run.nc").posterior_.identical(fitted.posterior_)
    assert {path.name for path in tmp_path.iterdir()} == {"train.nc", "run.nc"}

    command("fit", "train.nc", "-o", "run.nc", *QUICK, "--prior=alpha=.5", "--prior=origin=[1, 2]")
    assert load("run.nc").priors_.alpha == 0.5
    assert load("run.nc").priors_.origin.tolist() == [1, 2]


@pytest.mark.slow
def test_a_table_of_points_is_fitted_refined_and_labelled(command, planted):
    for name, corpus in zip(("train", "test"), planted, strict=True):
        frame = corpus.to_frame().rename(columns={"image": "group", "x": "east"})
        frame.to_csv(f"{name}.csv", sep=";", decimal=",", index=False)
    columns = "--column", "image=group", "--column", "position=east,y"
    assert command("fit", "train.csv", "-o", "run.nc", *QUICK, *columns)[0] == 0
    status, output, progress = command("refine", "run.nc", "-o", "refined.nc")
    assert (status, "Converged within one mode" in output, "round 1" in progress) == (0, True, True)
    rows = json.loads(command("predict", "refined.nc", "test.csv", "--json")[1])
    assert [row["image"] for row in rows] == list(planted[1].names)
    assert np.mean([row["label"] for row in rows] == planted[1].labels) > 0.7


def test_extract_reuses_a_vocabulary(command, toy_run, run_file, toys):
    assert command("extract", toys / "test", "-o", "test.nc", "--vocabulary", run_file)[0] == 0
    assert load_corpus("test.nc").vocabulary == toy_run.vocabulary_
    assert command("extract", toys / "test", "-o", "other.nc", "--words", 80)[0] == 0
    status, _, errors = command("evaluate", run_file, "other.nc")
    assert status == 2
    assert "another vocabulary" in errors


@pytest.mark.filterwarnings("always::sharedparts.features.SkippedPhotoWarning")
def test_predict_skips_and_names_a_broken_photo(command, toy_run, run_file, toys, tmp_path):
    shutil.copytree(toys / "test", "photos")
    (tmp_path / "photos" / "broken.JPG").write_bytes(b"\xff\xd8\xff")
    status, output, errors = command("predict", run_file, "photos", "--json")
    rows = json.loads(output)
    assert status == 0
    assert "Warning: Skipped 1 of" in errors
    assert "broken.JPG" in errors
    assert [row["label"] for row in rows] == toy_run.predict(toys / "test").tolist()
    assert rows[0].keys() == {"image", "label", "probabilities"}
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1)
    assert command("predict", run_file, "photos", "--strict")[:2] == (2, "")


@pytest.mark.slow
def test_evaluate_prints_json_or_text(command, toy_run, run_file, toys):
    arguments = "evaluate", run_file, toys / "test", "--negatives", toys / "background" / "test"
    result = json.loads(command(*arguments, "--json")[1])
    assert list(result["detection_auc"]) == toy_run.classes_.tolist()
    assert f"Balanced accuracy  {result['balanced_accuracy']:.3f}" in command(*arguments)[1]


@pytest.mark.slow
def test_compare_prints_an_object_for_each_algorithm(command, planted, tmp_path):
    save_corpus(planted[0], "train.nc")
    save_corpus(planted[1], "test.nc")
    options = "--inference", "gibbs-em", "--time-budget", 0, "--json", "--plot", "curves.png"
    [row] = json.loads(command("compare", "train.nc", "--test", "test.nc", *QUICK, *options)[1])
    assert (row["algorithm"], row["cut_short"], row["r_hat"]) == ("gibbs-em", True, None)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.rotating
def test_compare_prints_a_column_for_each_algorithm(command, planted):
    save_corpus(planted[0], "train.nc")
    arguments = "compare", "train.nc", *QUICK, "--inference", "gibbs-em,blocked"
    status, output, _ = command(*arguments)
    header, *lines = map(str.split, output.splitlines())
    cells = {name: values for name, *values in lines}
    assert (status, header) == (0, ["gibbs-em", "blocked"])
    rows = json.loads(command(*arguments, "--json")[1])
    name = "held_out_log_likelihood"
    assert cells[name] == [f"{row[name]:.4g}" for row in rows]


@pytest.mark.parametrize("arguments", [["predict"], ["detect", "--threshold=-inf"]])
def test_plain_output_has_a_line_for_each_json_object(command, run_file, toys, arguments):
    photo = next((toys / "test").glob("*/*.png"))
    rows = json.loads(command(*arguments, run_file, photo, "--json")[1])
    lines = [line.split("\t") for line in command(*arguments, run_file, photo)[1].splitlines()]
    assert [line[:2] for line in lines] == [[row["image"], row["label"]] for row in rows]
    best = rows[0]
    numbers = (
        [best["score"], *best["box"]] if "box" in best else [best["probabilities"][best["label"]]]
    )
    assert list(map(float, lines[0][2:])) == pytest.approx(
        numbers, abs=0.5 if "box" in best else 0.005
    )


def test_detect_prints_boxes(command, toy_run, run_file, toys, tmp_path):
    photo = next((toys / "test").glob("*/*.png"))
    options = "--threshold=-inf", "--json", "--coco", "coco.json", "--draw", "drawn"
    rows = json.loads(command("detect", run_file, photo, *options)[1])
    best = toy_run.detect(photo, threshold=float("-inf")).iloc[0]
    assert rows[0] == {
        "image": str(photo),
        "label": best["label"],
        "score": best["score"],
        "box": best[["x", "y", "width", "height"]].tolist(),
    }
    assert (tmp_path / "coco.json").exists()
    assert len(list((tmp_path / "drawn").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nowhere -o run.nc", "There is no file or folder nowhere"),
        ("fit TRAIN -o missing/run.nc", "The folder missing does not exist"),
        ("fit TRAIN -o .", "is a folder"),
        ("fit TRAIN -o run.nc --background nowhere", "There is no file or folder nowhere"),
        ("fit TRAIN -o run.nc --parts 0", "num_parts must be"),
        ("fit TRAIN -o run.nc --parts 100000000", "GB of memory"),
        ("fit TRAIN -o run.nc --prior alpha", "Cannot read --prior alpha"),
        ("fit TRAIN -o run.nc --prior alpha=-1", "alpha must be a positive"),
        ("fit TRAIN -o run.nc --features hog", "Unknown features 'hog'"),
        ("fit RUN -o run.nc --words 7", "made with --words 80"),
        ("fit RUN -o RUN", "is also an input"),
        ("predict nowhere.nc TRAIN", "There is no run file"),
        ("compare TRAIN --plot curves.doc", "Name a .png"),
    ],
)
def test_a_mistake_is_refused_before_any_work(command, run_file, toys, arguments, message):
    places = {"TRAIN": toys / "train", "RUN": run_file}
    status, output, errors = command(*(places.get(word, word) for word in arguments.split()))
    assert (status, output) == (2, "")
    assert errors.startswith("Error: ")
    assert message in errors
    assert len(errors.splitlines()) == 1


def test_names_reach_the_terminal_without_control_characters(command, run_file, toys, tmp_path):
    shutil.copy(toys / "test/car/car_000.png", "a\x1b[31m.png")
    (tmp_path / "b\x1b[2J\n.png").write_text("broken")
    with pytest.warns(UserWarning, match=r"b\\x1b\[2J\\n\.png"):
        load(run_file).predict(".")
    (tmp_path / "b\x1b[2J\n.png").unlink()
    assert command("predict", run_file, ".")[1].startswith("a\\x1b[31m.png\t")
    assert "no\\x1b.png" in command("predict", run_file, "no\x1b.png")[2]


def test_running_out_of_memory_is_a_short_message(command, run_file, toys, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr("sharedparts.cli.labelling.labelled_rows", exhausted)
    status, _, errors = command("predict", run_file, toys / "test")
    assert (status, errors.split(".")[0]) == (2, "Error: Out of memory")


def test_photos_are_found_from_any_folder_and_after_a_move(command, toys, tmp_path, monkeypatch):
    shutil.copytree(toys / "test/car", "project/photos/car")
    monkeypatch.chdir("project")
    assert command("extract", "photos", "-o", "corpus.nc", "--words", 10)[0] == 0
    monkeypatch.chdir(tmp_path)
    assert photo_of(load_corpus("project/corpus.nc"), 0).pixels.shape == (200, 200, 3)
    shutil.move("project", "moved")
    assert photo_of(load_corpus("moved/corpus.nc"), 0).pixels.shape == (200, 200, 3)


def test_an_absurd_scale_is_refused(command, run_file, toys):
    status, _, errors = command("detect", run_file, toys / "test", "--scales", 1, 1e300)
    assert (status, "scales" in errors) == (2, True)


@pytest.mark.slow
def test_predict_explains_and_abstains(command, run_file, toys, tmp_path):
    photos = min((toys / "test").glob("*/*")), min((toys / "background" / "test").iterdir())
    status, output, errors = command("predict", run_file, *photos, "--abstain=.05", "--explain=why")
    assert status == 0
    assert [line.split("\t")[1] for line in output.splitlines()] == [
        photos[0].parent.name,
        "(none of these)",
    ]
    assert "Abstained on 1 of 2" in errors
    drawn = {path.name for path in (tmp_path / "why").iterdir()}
    assert drawn == {f"{photo.stem}.explained.png" for photo in photos}


def test_predict_writes_its_top_labels_as_text_in_a_table(command, toy_run, toys, tmp_path):
    altered(toy_run, categories=tuple(f"={label}" for label in toy_run.classes_)).save("a.nc")
    assert command("predict", "a.nc", toys / "test", "--csv=a.csv", "--top=2", "-q") == (0, "", "")
    table, expected = pd.read_csv("a.csv"), np.sort(toy_run.predict_proba(toys / "test"))
    assert list(table) == ["image", "label", "probability", "label_2", "probability_2"]
    assert table["label"].tolist() == [f"'={label}" for label in toy_run.predict(toys / "test")]
    assert table["probability_2"].to_numpy() == pytest.approx(expected[:, -2], rel=1e-4)


def test_a_log_gets_only_the_ends_of_a_progress_bar(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # The notebooks' tests import it.
    with progress_bar("Working", 3, "step") as bar:
        for _ in range(3):
            bar.start_t -= 1  # As if each step took a second.
            bar.last_print_t -= 1
            bar.update()
    assert capsys.readouterr().err.count("Working") == 2


WRITERS = {
    "demo -o out": "out/parts.png",
    "extract TRAIN --words 5 -o out/a.nc": "out/a.nc",
    "fit TRAIN -o out/a.nc": "out/a.nc",
    "fit TRAIN -o out/b.nc": "out/b.nc.checkpoint",
    "refine RUN -o out/a.nc": "out/a.nc",
    "predict RUN PHOTO --csv out/a.csv": "out/a.csv",
    "predict RUN PHOTO --explain out": "out/car_000.explained.png",
    "compare TRAIN --plot out/a.svg": "out/a.svg",
    "detect RUN PHOTO --coco out/a.json": "out/a.json",
    "detect RUN PHOTO --draw out": "out/car_000.boxes.png",
    "segment RUN PHOTO -o out": "out/car_000.png",
    "maps RUN -o out": "out/density.png",
    "report RUN -o out/a.html": "out/a.html",
}


def test_every_command_that_writes_is_listed():
    commands = {each.callback.__name__ for each in cli.commands.app.registered_commands}
    assert commands - {line.split()[0] for line in WRITERS} == {"evaluate"}


@pytest.mark.parametrize("line", WRITERS)
def test_a_foreign_file_is_left_untouched(command, run_file, toys, tmp_path, line):
    photo, target = toys / "test/car/car_000.png", tmp_path / WRITERS[line]
    target.parent.mkdir()
    shutil.copy(photo, target)
    places = {"TRAIN": toys / "train", "RUN": run_file, "PHOTO": photo}
    status, _, errors = command(*(places.get(word, word) for word in line.split()))
    assert (status, "would be overwritten" in errors) == (2, True)
    assert target.read_bytes() == photo.read_bytes()


@pytest.mark.parametrize(
    "line", [x for x in WRITERS if x.startswith(("extract", "predict", "detect"))]
)
def test_a_command_can_be_forced_and_then_repeated(command, run_file, toys, tmp_path, line):
    (target := tmp_path / WRITERS[line]).parent.mkdir()
    target.write_text("notes")
    places = {"TRAIN": toys / "train/car", "RUN": run_file, "PHOTO": toys / "test/car/car_000.png"}
    arguments = [places.get(word, word) for word in line.split()]
    assert command(*arguments, "--force")[0] == command(*arguments)[0] == 0
    assert target.read_bytes() != b"notes"


def test_a_saved_file_does_not_name_the_working_folder(command, toys, tmp_path):
    shutil.copytree(toys / "test/car", "photos/car")
    assert command("extract", "photos", "-o", "corpus.nc", "--words", 5)[0] == 0
    assert str(tmp_path).encode() not in (tmp_path / "corpus.nc").read_bytes()
