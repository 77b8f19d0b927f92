import hashlib
import io
import tarfile
import zipfile

import pooch
import pytest

from sharedparts.features import caltech, fetch_caltech16
from sharedparts.features.listing import find_photos, labelled_photos


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A small archive of the real one's shape, which the loader trusts. Downloads fail."""
    counts = dict.fromkeys(caltech.CATEGORIES, 33) | {"panda": 70, "BACKGROUND_Google": 140}
    names = [f"{kind}/image_{n:04}.jpg" for kind, count in counts.items() for n in range(count)]
    inner = io.BytesIO()
    with tarfile.open(fileobj=inner, mode="w:gz") as tar:
        for name in [*names, "ant/image_0001.jpg", "BACKGROUND_Google/tmp", "../../outside.jpg"]:
            member = tarfile.TarInfo(f"101_ObjectCategories/{name}")
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
        link = tarfile.TarInfo("101_ObjectCategories/llama/image_9999.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "image_0001.jpg"
        tar.addfile(link)
    path = tmp_path / "caltech-101.zip"
    with zipfile.ZipFile(path, "w") as outer:
        outer.writestr("caltech-101/101_ObjectCategories.tar.gz", inner.getvalue())
    monkeypatch.setattr(caltech, "SHA256", hashlib.sha256(path.read_bytes()).hexdigest())

    def offline(*args, **kwargs):
        raise ConnectionError("offline")

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", offline)
    return path


def contents(folder):
    return {path.read_text() for path in folder.rglob("*.jpg")}


def test_the_split_has_sixteen_categories_and_a_background(tmp_path, archive):
    split = fetch_caltech16(tmp_path / "cache", archive=archive)
    train, test = labelled_photos(split / "train"), labelled_photos(split / "test")
    assert (len(set(train.labels)), len(train)) == (16, 480)
    assert (test.labels.count("panda"), test.labels.count("llama")) == (30, 3)
    assert len(find_photos(split / "background/train")) == 30
    assert len(find_photos(split / "background/test")) == 100
    assert not contents(split / "train") & contents(split / "test")
    assert all(name.startswith("panda/") for name in contents(split / "train/panda"))
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path != archive]
    assert len(written) == len(train) + len(test) + 130


def test_a_kept_download_serves_other_seeds_and_a_kept_split_needs_none(tmp_path, archive):
    first, second = fetch_caltech16(tmp_path), fetch_caltech16(tmp_path, seed=1)
    assert contents(first / "train") != contents(second / "train")
    archive.unlink()
    assert fetch_caltech16(tmp_path) == first


def test_a_damaged_archive_is_refused(tmp_path, archive):
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(ValueError, match="checksum"):
        fetch_caltech16(tmp_path / "cache", archive=archive)


def test_a_failed_download_says_what_to_do(tmp_path, archive):
    with pytest.raises(OSError, match=r"offline.*archive="):
        fetch_caltech16(tmp_path / "cache")
