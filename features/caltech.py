"""Sixteen categories of Caltech 101, and its clutter, as folders to train and test on.

Caltech 101 is by Fei-Fei Li, Marco Andreetto, Marc'Aurelio Ranzato and Pietro Perona
(CC BY 4.0, doi:10.22002/D1.20086).
"""

import re
import tarfile
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from sharedparts.features.listing import PathName
from sharedparts.model.validation import check_settings

URL = "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip?download=1"
SHA256 = "331234750fc7f77520e50d9565e8b6907b03565e30320da1401130db08c61f91"
INNER_ARCHIVE = "caltech-101/101_ObjectCategories.tar.gz"
PHOTO = re.compile(r"101_ObjectCategories/(\w+)/(image_\d+\.jpg)")

FACES = ("Faces_easy", "cougar_face", "crocodile_head", "flamingo_head", "panda")
PROFILES = ("Leopards", "cougar_body", "dalmatian", "elephant", "kangaroo", "llama", "rhino")
VEHICLES = ("Motorbikes", "cannon", "car_side", "wheelchair")
CATEGORIES = (*FACES, *PROFILES, *VEHICLES)
BACKGROUND = "BACKGROUND_Google"

NUM_TRAIN, MAX_TEST, MAX_BACKGROUND_TEST = 30, 30, 100


def fetch_caltech16(
    folder: PathName | None = None, *, archive: PathName | None = None, seed: int = 0
) -> Path:
    """Download Caltech 101 (137 MB) once, and split 16 of its categories at random.

    Args:
        folder: Where the download and the splits are kept. None takes the user's cache folder.
        archive: A copy of `caltech-101.zip` to use instead of downloading one.
        seed: The random seed of the split.

    Returns:
        A folder that holds `train` (30 photos per category), `test` (up to 30 per category),
        `background/train` (30 photos) and `background/test` (100 photos).

    Example::

        folder = fetch_caltech16()
        run = SharedParts().fit(folder / "train")
    """
    import pooch

    check_settings(0, whole=True, seed=seed)
    home = Path(pooch.os_cache("sharedparts") if folder is None else folder).expanduser()
    split = home / f"caltech16-seed{seed}"
    if split.is_dir():
        return split
    home.mkdir(parents=True, exist_ok=True)
    if archive is None:
        try:
            archive = pooch.retrieve(URL, SHA256, "caltech-101.zip", home, progressbar=True)
        except OSError as error:
            raise OSError(
                f"Cannot download {URL} ({error}). Fetch it another way and pass it as archive=."
            ) from error
    elif pooch.file_hash(str(archive)) != SHA256:
        raise ValueError(f"{archive} does not have Caltech 101's checksum. Download it from {URL}.")

    # The split appears whole or not at all, so an interrupted run is never taken for a cached one.
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        partial = Path(scratch, split.name)
        for category, photos in _read_photos(archive).items():
            _write_split(partial, category, photos, seed)
        partial.rename(split)
    return split


def _read_photos(archive: PathName) -> dict[str, dict[str, bytes]]:
    """Each category's files by name. Only regular files with the expected names are taken."""
    photos: dict[str, dict[str, bytes]] = defaultdict(dict)
    with (
        zipfile.ZipFile(archive) as outer,
        outer.open(INNER_ARCHIVE) as stream,
        tarfile.open(fileobj=stream, mode="r|gz") as inner,
    ):
        for member in inner:
            match = PHOTO.fullmatch(member.name)
            if not (match and match[1] in (*CATEGORIES, BACKGROUND) and member.isfile()):
                continue
            if file := inner.extractfile(member):
                photos[match[1]][match[2]] = file.read()
    if missing := sorted({*CATEGORIES, BACKGROUND} - set(photos)):
        raise ValueError(f"{archive} lacks the categories {missing}. Download it from {URL}.")
    return photos


def _write_split(split: Path, category: str, photos: dict[str, bytes], seed: int) -> None:
    names = np.random.default_rng([seed, *category.encode()]).permutation(sorted(photos))
    is_background = category == BACKGROUND
    num_test = MAX_BACKGROUND_TEST if is_background else MAX_TEST
    for part, chosen in {"train": names[:NUM_TRAIN], "test": names[NUM_TRAIN:][:num_test]}.items():
        folder = split / "background" / part if is_background else split / part / category
        folder.mkdir(parents=True)
        for name in chosen:
            (folder / name).write_bytes(photos[name])
