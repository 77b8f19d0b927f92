import shutil
from pathlib import Path

import pytest

from sharedparts.features import SkippedPhotoWarning
from sharedparts.features.listing import PhotoList, find_photos, labelled_photos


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
        "path,label\nbus/0.png,NA\ncat/2.png,007\n",
        "\ufeffpath;label\r\nbus/0.png;NA\r\ncat/2.png;007",
        "path\tlabel\rbus\\0.png\tNA\r.\\cat\\2.png\t007\r",
        ' Path , LABEL \n\n,\nbus/0.png , "NA"\n cat/2.png, 007 \n,,\n',
        "My photos, 2024;;\n;;\npath;label;\nbus/0.png;NA;\ncat/2.png;007;\n",
        "sep=;\nlabel;size, cm;path\nNA;1,5;bus/0.png\n007;;cat/2.png\n",
        ",path,label\n0,bus/0.png,NA\n,path,label\n1,cat/2.png,007\n2,cat/2.png,007\n",
    ],
)
def test_tables_as_spreadsheets_save_them(folder, text):
    (folder / "labels.csv").write_bytes(text.encode())
    expected = PhotoList([str(folder / "bus/0.png"), str(folder / "cat/2.png")], ["NA", "007"])
    assert labelled_photos(folder / "labels.csv") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no header with a path column"),
        (b"bus/0.png,bus\n", "no header with a path column"),
        (b"path,size\nbus/0.png,3\n", "none called label"),
        (b"path,label,label\nbus/0.png,a,b\n", "two columns called label"),
        (b"path,label\n", "lists no photos"),
        (b"path,label\nbus/0.png,\n", "line 2 has no label"),
        (b"path,label\n\n,bus\n", "line 3 has no path"),
        (b"path,label\nbus/0.png,bus, red\n", "line 2 has 3 cells"),
        (b'path,label\nbus/0.png,"bus\ncat/2.png,cat\n', "missing quotation mark"),
        (b"path,label\nbus/0.png,bus\nbus/0.png,cat\n", "line 3 labels bus/0.png as 'cat'"),
        (b"path,label\nphotos/bus/0.png,bus\n", "relative to the CSV's own folder"),
        ("path,label\nbus/0.png,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(folder, content, cause):
    (folder / "labels.csv").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=cause):
        labelled_photos(folder / "labels.csv")
