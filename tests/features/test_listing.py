import csv
import itertools
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from sharedparts.features import SkippedPhotoWarning
from sharedparts.features.annotations.annotated import annotated_photos
from sharedparts.features.listing import PhotoList, find_photos, labelled_photos, training_photos


def names(photos):
    return [Path(path).name for path in photos.paths]


def test_subfolders_are_categories_and_stray_files_are_ignored(folder):
    strays = [".DS_Store", "cat/._2.png", "cat/Thumbs.db", "cat/notes.txt", "README"]
    for stray in [*strays, ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"]:
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("stray")
    photos = labelled_photos(folder)
    assert names(photos) == ["0.png", "1.png", "2.png", "3.png"]
    assert photos.labels == ["bus", "bus", "cat", "cat"]


def test_photos_are_found_at_any_depth_under_any_name(folder):
    (folder / "cat/more").mkdir()
    for name in ["more/A B.JPG", "more/download", "phone.HEIC"]:
        shutil.copy(folder / "cat/2.png", folder / "cat" / name)
    (folder / "cat/more/loop").symlink_to(folder / "cat")
    assert names(labelled_photos(folder))[4:] == ["A B.JPG", "download", "phone.HEIC"]


def test_loose_photos_are_reported(folder):
    shutil.copy(folder / "cat/2.png", folder / "loose.png")
    with pytest.warns(SkippedPhotoWarning, match=r"Skipped 1 of 5 photos:\n.*loose\.png"):
        assert len(labelled_photos(folder)) == 4
    with pytest.raises(ValueError, match=r"loose\.png: it lies beside"):
        labelled_photos(folder, strict=True)


def test_mistaken_folders_are_explained(folder):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        labelled_photos(folder / "typo")
    with pytest.raises(ValueError, match="no category subfolders"):
        labelled_photos(folder / "cat")
    with pytest.raises(ValueError, match="one photo with no label"):
        labelled_photos(folder / "cat/2.png")
    (folder / "dog").mkdir()
    with pytest.raises(ValueError, match="dog has no photos"):
        labelled_photos(folder)
    with pytest.raises(ValueError, match="no photos in"):
        find_photos(folder / "dog")


def test_find_photos_takes_files_folders_and_tables(folder):
    (folder / "list.csv").write_text("path\nbus/1.png\n")
    photos = find_photos([folder / "cat", str(folder / "bus/0.png"), folder / "list.csv"])
    assert (names(photos), photos.labels) == (["2.png", "3.png", "0.png", "1.png"], None)
    assert names(find_photos(folder)) == ["0.png", "1.png", "2.png", "3.png"]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nbus/0.png,None\ncat/2.png,007\n",
        "\ufeffpath;label\r\nbus/0.png;None\r\ncat/2.png;007",
        "path\tlabel\rbus\\0.png\tNone\r.\\cat\\2.png\t007\r",
        ' Path , LABEL \n\n,\nbus/0.png , "None"\n cat/2.png, 007 \n,,\n',
        "My photos, 2024;;\n;;\npath;label;\nbus/0.png;None;\ncat/2.png;007;\n",
        "sep=;\nlabel;size, cm;path\nNone;1,5;bus/0.png\n007;;cat/2.png\n",
        ",path,label\n0,bus/0.png,None\n,path,label\n1,cat/2.png,007\n2,cat/2.png,007\n",
    ],
)
def test_tables_as_spreadsheets_save_them(folder, text):
    (folder / "labels.csv").write_bytes(text.encode())
    expected = PhotoList([str(folder / "bus/0.png"), str(folder / "cat/2.png")], ["None", "007"])
    assert labelled_photos(folder / "labels.csv") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header with a path column"),
        (b"bus/0.png,bus\n", "no header with a path column"),
        (b"path,size\nbus/0.png,3\n", "none called label"),
        (b"path,label,label\nbus/0.png,a,b\n", "two columns called label"),
        (b"file,class,category\nbus/0.png,a,b\n", "'class' and 'category'"),
        (b'path,label,note\nbus/0.png,a,"x\nbus/1.png,a,y\n', "never closed"),
        (b'note,path,label\n"x,bus/0.png,a\n12",bus/1.png,a\n', "line 2 has a cell that swallows"),
        (b"path,label\nbus/0.png,a\ncat/../bus/0.png,b\n", "line 3 labels"),
        (b"path,label\n", "lists no photos"),
        (b"path,label\nbus/0.png,\n", "line 2: its 'label' is missing"),
        (b"path,label\n\n,bus\n", "line 3: its 'path' is missing"),
        (b"path,label\nbus/0.png,bus, red\n", "line 2 has more cells"),
        (b'path,label\nbus/0.png,"bus\ncat/2.png,cat\n', "never closed"),
        (b"path,label\nbus/0.png,bus\nbus/0.png,cat\n", "line 3 labels bus/0.png as 'cat'"),
        (b"path,label\nphotos/bus/0.png,bus\n", "relative to the table's own folder"),
        ("path,label\nbus/0.png,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(folder, content, cause):
    (folder / "labels.csv").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=cause):
        labelled_photos(folder / "labels.csv")


@pytest.mark.parametrize("seed", range(30))
def test_any_table_that_csv_writes_is_read_back(folder, seed):
    rng = np.random.default_rng(seed)

    def any_of(*options):
        return options[rng.integers(len(options))]

    paths = ["bus/0.png", "bus/1.png", "cat/2.png", "cat/3.png"]
    labels = [any_of("None", "007", "a, b", 'x "y"', "猫", "a;b", "1e3") for _ in paths]
    columns = {
        any_of("path", "File name", "image", "image_path", "FILEPATH"): paths,
        any_of("label", "Class", "category", "class_name"): labels,
        "note": [any_of("", "two,\nlines", '12" wide', "see\nbus/0.png") for _ in paths],
    }
    order, encoding = rng.permutation(list(columns)), any_of("utf-8", "utf-8-sig", "utf-16")
    with (folder / "a.csv").open("w", encoding=encoding, newline="") as file:
        style = {"delimiter": any_of(*",;\t|"), "quoting": any_of(csv.QUOTE_ALL, csv.QUOTE_MINIMAL)}
        writer = csv.writer(file, lineterminator=any_of("\n", "\r\n"), **style)
        writer.writerows([order, *zip(*map(columns.get, order), strict=True)])
    assert labelled_photos(folder / "a.csv") == PhotoList([str(folder / p) for p in paths], labels)


@pytest.mark.parametrize("columns", ["xmin,ymin", "X1,Y1", "bbox_x,bbox_y", "x,y", "left,top"])
def test_boxes_are_not_passed_over_in_silence(folder, columns):
    (folder / "a.csv").write_text(f"path,label,{columns}\nbus/0.png,bus,1,2\n")
    with pytest.warns(UserWarning, match="boxes, which are not used"):
        labelled_photos(folder / "a.csv")


def test_one_photo_counts_once_however_it_is_reached(folder):
    (folder / "bus/again.png").symlink_to("0.png")
    (folder / "bus/up").symlink_to("..")
    (folder / "all").symlink_to(".")
    assert names(labelled_photos(folder)) == ["0.png", "1.png", "2.png", "3.png"]
    (folder / "a.csv").write_text("path,label\nbus/0.png,a\ncat/../bus/again.png,a\n")
    assert names(labelled_photos(folder / "a.csv")) == ["0.png"]
    (folder / "bus/more").symlink_to("../cat")
    with pytest.raises(ValueError, match=r"more.2\.png are one photo in two categories"):
        labelled_photos(folder)


@pytest.mark.parametrize("link", ["stars", "bus/more"])
def test_a_dead_link_is_named(folder, link):
    (folder / link).symlink_to("gone")
    with pytest.warns(SkippedPhotoWarning, match=f"{link} leads nowhere"):
        assert len(labelled_photos(folder)) == 4
    with pytest.raises(FileNotFoundError, match="leads nowhere"):
        labelled_photos(folder, strict=True)


def test_an_accent_may_be_spelled_either_way(folder):
    composed, apart = (unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))
    (folder / "bus/0.png").rename(folder / "bus" / f"{composed}.png")
    (folder / "bus").rename(folder / apart)
    (folder / "a.csv").write_text(f"path,label\n{composed}/{apart}.png,a\n", "utf-8")
    assert Path(*labelled_photos(folder / "a.csv").paths).is_file()


def test_training_photos_need_no_labels_unless_some_seem_meant(tmp_path):
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    (tmp_path / "bare.csv").write_text("path\na.png\n")
    (tmp_path / "odd.csv").write_text("path,animal\na.png,cat\n")
    for data, count in (tmp_path, 2), ([tmp_path / "b.png"], 1), (tmp_path / "bare.csv", 1):
        assert (len(found := training_photos(data)), found.labels) == (count, None)
    with pytest.raises(ValueError, match="none called label"):
        training_photos(tmp_path / "odd.csv")
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "c.png").touch()
    with pytest.warns(SkippedPhotoWarning, match="Skipped 2 of 3"):
        assert training_photos(tmp_path).labels == ["cats"]


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "{label}"])
def test_a_held_out_split_is_never_trained_on(tmp_path, layout):
    rows = ["path,label,split"]
    for split, label in itertools.product(["train", "val", "test"], "ab"):
        name = f"{layout.format(split=split, label=label)}/{split}.png"
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        rows.append(f"{name},{label},{split}")
    (tmp_path / "a.csv").write_text("\n".join(rows))
    photos = labelled_photos(tmp_path if "split" in layout else tmp_path / "a.csv")
    for training, expected in {True: {"train.png"}, False: {"val.png", "test.png"}}.items():
        with pytest.warns(UserWarning, match="4 photos in held-out splits"):
            kept = photos.for_use(training)
        assert ({*names(kept)}, {*kept.labels}) == (expected, {"a", "b"})


def test_splits_are_not_taken_for_categories(folder):
    (folder / "bus").rename(folder / "train")
    assert len(labelled_photos(folder)) == 4
    (folder / "cat").rename(folder / "test")
    with pytest.raises(ValueError, match="not categories"):
        labelled_photos(folder)


def test_the_headings_of_a_region_of_interest_give_boxes(folder):
    (folder / "a.csv").write_text(
        "Path;ClassId;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2\nbus/0.png;7;1;2;11;22\n"
    )
    assert names(annotated_photos(folder / "a.csv")) == ["0.png#xywh=1,2,10,20"]
