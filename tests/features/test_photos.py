import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from sharedparts.features.photos import check_sizes, read_photo


def write_png(path, width, height, depth, colour_type, data=b"", key=None):
    """Kinds of PNG that Pillow reads but does not write."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)]
    chunks += [b"tRNS" + key] if key else []
    chunks += [b"IDAT" + zlib.compress(data), b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("name", ["a.png", "B.TIFF", "c d.bmp", "写真.webp", "e.ppm"])
def test_lossless_formats_give_the_same_pixels(tmp_path, draw, name):
    Image.fromarray(draw()).save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(read_photo(tmp_path / name), draw())


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize(
    ("brightest", "factor"), [(255, 257), (255, 256), (255, 16), (255, 1), (40, 257)]
)
def test_sixteen_bit_grey_gives_the_eight_bit_picture(tmp_path, draw, suffix, brightest, factor):
    grey = np.minimum(draw()[..., 0], brightest)
    Image.fromarray(grey.astype(np.uint16) * factor).save(path := tmp_path / f"deep.{suffix}")
    np.testing.assert_array_equal(read_photo(path), np.dstack([grey] * 3))


def test_floating_point_grey_gives_the_eight_bit_picture(tmp_path, draw):
    Image.fromarray(draw()[..., 0] / np.float32(255)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif")[..., 0], draw()[..., 0])


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("RGB", {"progressive": True})])
def test_jpeg_variants(tmp_path, draw, mode, options):
    image = Image.fromarray(draw()).convert(mode)
    image.save(tmp_path / "a.jpg", quality=98, subsampling=0, **options)
    assert np.abs(read_photo(tmp_path / "a.jpg") - draw().astype(int)).mean() < 3


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(tmp_path, draw, orientation, suffix):
    upright = draw(width=30, height=20)
    stored = upright.swapaxes(0, 1) if orientation > 4 else upright
    stored = np.flip(stored, [(), 1, (0, 1), 0, (), 0, (0, 1), 1][orientation - 1])
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_photo(path), upright)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparent_pixels_are_white_whatever_they_hide(tmp_path, draw, mode):
    alpha = np.full((90, 120), 255, np.uint8)
    alpha[:40] = 0
    Image.fromarray(np.dstack([draw(), alpha])).convert(mode).save(tmp_path / "a.png")
    photo = read_photo(tmp_path / "a.png")
    assert (photo[:40] == 255).all()
    visible = Image.fromarray(draw()[40:]).convert(mode[:-1]).convert("RGB")
    np.testing.assert_array_equal(photo[40:], visible)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x30", b"\0\3"),
        (16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3),
    ],
)
def test_a_transparent_colour_key_at_any_depth(tmp_path, depth, colour_type, row, key):
    path = write_png(tmp_path / "a.png", 2, 1, depth, colour_type, b"\0" + row, key)
    assert read_photo(path).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif", "ppm", "tif"])
def test_a_truncated_photo_is_refused_by_name(tmp_path, draw, suffix):
    Image.fromarray(draw()).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"cut.{suffix}: it cannot be read"):
        read_photo(path)


@pytest.mark.parametrize("side", [9_000, 10_000, 50_000])  # Around Pillow's own two limits.
def test_the_pixel_limit_needs_only_the_header(tmp_path, side):
    path = write_png(tmp_path / "huge.png", side, side, 8, 0)
    for check in (lambda: check_sizes([path]), lambda: read_photo(path)):
        with pytest.raises(ValueError, match=r"huge\.png is over the limit of 80 megapixels"):
            check()


def test_real_exif_photos_all_come_out_upright(real_data):
    first, *others = map(read_photo, sorted((real_data / "formats/exif").glob("*.jpg")))
    assert len(others) == 7
    for other in others:
        assert np.abs(other[::8, ::8] - first[::8, ::8].astype(int)).mean() < 5


def test_real_files_of_every_depth_and_colour_type_show_a_picture(real_data):
    paths = [*real_data.glob("formats/p*/*.*"), *real_data.glob("formats/jpeg/*")]
    assert len(paths) > 30
    for path in paths:
        photo = read_photo(path)
        assert (photo.dtype, photo.shape[2]) == (np.uint8, 3), path
        assert np.ptp(photo) > 64, path


@pytest.mark.parametrize("seed", range(40))
def test_any_mode_format_and_orientation_gives_the_upright_picture(tmp_path, seed):
    rng = np.random.default_rng(seed)
    suffix, mode = [("tif", "CMYK"), *itertools.product(["tif", "png"], ["L", "P", "RGB", "RGBA"])][
        seed % 9
    ]
    picture = Image.fromarray(rng.integers(256, size=(*rng.integers(1, 40, 2), 3), dtype=np.uint8))
    picture, orientation, exif = picture.convert(mode), int(rng.integers(1, 9)), Image.Exif()
    exif[0x0112] = orientation
    inverse = {6: 8, 8: 6}.get(orientation, orientation)
    stored = picture.copy()
    stored.getexif()[0x0112] = inverse
    options = {"compression": rng.choice(["raw", "tiff_lzw"]).item()} if suffix == "tif" else {}
    ImageOps.exif_transpose(stored).save(path := tmp_path / f"a.{suffix}", exif=exif, **options)
    np.testing.assert_array_equal(read_photo(path), picture.convert("RGB"))


@pytest.mark.parametrize(
    "odd", [(0x011A, 2, 3, b"72\0\0"), (0x0128, 4, 1, struct.pack("<I", 10**6))]
)
def test_an_odd_tag_does_not_hide_the_orientation(tmp_path, draw, odd):
    entries = [(0x0112, 3, 1, b"\6\0\0\0"), odd]
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + table + bytes(4)
    Image.fromarray(np.rot90(draw())).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    assert np.abs(read_photo(tmp_path / "a.jpg") - draw().astype(int)).mean() < 3


def test_a_pngs_metadata_may_be_of_any_size(tmp_path, draw):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", "a" * 2**21, zip=True)
    Image.fromarray(draw()).save(tmp_path / "a.png", icc_profile=bytes(2**21), pnginfo=notes)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png"), draw())


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (lambda x: np.where(x == 255, 1.02, x / 255).astype(np.float32), {}),
        (lambda x: (x / 127.5 - 1).astype(np.float32), {}),
        (lambda x: (x + 0.25).astype(np.float32), {}),
        (lambda x: (257 * x - 2**15).astype(np.int32), {}),
        (lambda x: (257 * x - 2**15).astype(np.int16).view(np.uint16), {339: 2}),
        (lambda x: (x - 128).astype(np.int8).view(np.uint8), {339: 2}),
        (lambda x: (257 * (255 - x)).astype(np.uint16), {262: 0}),
    ],
    ids=[
        "over one",
        "signed float",
        "float bytes",
        "signed 32",
        "signed 16",
        "signed 8",
        "white is zero",
    ],
)
def test_grey_levels_in_other_ranges(tmp_path, stored, tags):
    grey = np.arange(256).reshape(16, 16)
    Image.fromarray(stored(grey)).save(tmp_path / "a.tif", tiffinfo=tags)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.tif")[..., 0], grey)
