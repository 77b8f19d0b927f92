"""Index masks reach the features that lie on them, however the photo is stored."""

import numpy as np
import pytest
from PIL import Image

from sharedparts.features import Vocabulary
from sharedparts.features.masks import with_masks

MASK = np.zeros((60, 90), np.uint8)
MASK[:, 30:], MASK[:20, 60:], MASK[40:, :30] = 3, 2, 255


def brightness(image):
    """The photo is its own mask, so a feature's descriptor is the index that it should get."""
    points = np.mgrid[4:90:10, 4:60:10].reshape(2, -1).T
    return points, image[points[:, 1], points[:, 0], :1]


brightness.area, brightness.max_enlargement = 60 * 90, 1


@pytest.fixture
def folder(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        Image.fromarray(MASK).save(tmp_path / name / "a.png")
    (tmp_path / "classes.txt").write_bytes("\ufeffsky\r\nunused\r\ncafé\r\nroad\r\n".encode())
    return tmp_path


def corpus_in(folder, mirror=False):
    vocabulary = Vocabulary(4, brightness, progress=False)
    return with_masks(vocabulary.fit_transform(folder / "images", mirror=mirror), folder / "masks")


def check(corpus):
    shown = corpus.vocabulary.centres_[corpus.words, 0].round()
    names = {0: "sky", 2: "café", 3: "road", 255: None}
    assert corpus.marks["object"].tolist() == [names[x] for x in shown]


@pytest.mark.parametrize("is_mask_turned", [False, True])
def test_masks_follow_a_photos_orientation_and_reflection(folder, is_mask_turned):
    exif, stored = Image.Exif(), Image.fromarray(np.rot90(MASK))
    exif[0x0112] = 6
    stored.save(folder / "images" / "a.png", exif=exif)
    mask = stored.copy() if is_mask_turned else Image.fromarray(MASK)
    mask.putpalette(bytes(range(256))[::-1] * 3)
    mask.save(folder / "masks" / "a.png")
    corpus = corpus_in(folder, mirror=True)
    assert (len(corpus), corpus.mark_levels) == (2, {"object": ("sky", "café", "road")})
    check(corpus)


def test_photos_of_one_name_find_their_own_masks_and_some_have_none(folder):
    for name in ("images", "masks"):
        (folder / name / "a.png").unlink()
        for town, pixels in {"x": MASK, "y": MASK[::-1]}.items():
            (folder / name / town).mkdir()
            Image.fromarray(pixels).save(folder / name / town / "a.png")
    Image.fromarray(MASK).save(folder / "images" / "y" / "b.png")
    corpus = corpus_in(folder)
    check(corpus[:2])
    assert {*corpus[2].marks["object"]} == {None}
    (folder / "masks" / "x").rename(folder / "masks" / "z")
    with pytest.raises(ValueError, match="could be that of"):
        with_masks(corpus, folder / "masks")


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.dstack([MASK] * 3), r"a\.png has colours"),
        (MASK[1:], r"a\.png has 90 × 59 pixels"),
        (MASK // 2, r"a\.png holds the index 127"),
        (MASK | 255, "label no feature"),
    ],
    ids=["RGB", "size", "index", "blank"],
)
def test_a_faulty_mask_is_refused_by_name(folder, pixels, message):
    Image.fromarray(pixels).save(folder / "masks" / "a.png")
    with pytest.raises(ValueError, match=message):
        corpus_in(folder)


def test_a_photo_that_is_listed_twice_is_not_reflected(folder):
    photos = [folder / "images" / "a.png"] * 2
    corpus = Vocabulary(4, brightness, progress=False).fit_transform(photos, mirror=True)
    check(with_masks(corpus, folder / "masks"))


def test_a_mask_may_be_a_tiff_but_not_a_jpeg(folder):
    (folder / "masks" / "a.png").unlink()
    Image.fromarray(MASK).save(folder / "masks" / "a.tif")
    check(corpus_in(folder))
    Image.fromarray(MASK).save(folder / "masks" / "a.tif", "JPEG")
    with pytest.raises(ValueError, match="not exact"):
        corpus_in(folder)


def test_white_is_an_object_in_masks_of_black_and_white(folder):
    Image.fromarray(np.uint8(MASK == 3) * 255).save(folder / "masks" / "a.png")
    corpus = corpus_in(folder)
    shown = corpus.vocabulary.centres_[corpus.words, 0].round()
    np.testing.assert_array_equal(corpus.mark_values["object"], shown == 3)


def test_palettes_that_number_a_colour_differently_are_refused(folder):
    for name, palette in {"a.png": [0, 1, 2, 3], "b.png": [3, 1, 2, 0]}.items():
        Image.fromarray(MASK).save(folder / "images" / name)
        mask = Image.fromarray(MASK.clip(max=3))
        mask.putpalette(np.repeat(palette, 3).tolist())
        mask.save(folder / "masks" / name)
    with pytest.raises(ValueError, match="one palette"):
        corpus_in(folder)
