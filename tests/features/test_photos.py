import struct
import zlib

import numpy as np
import pytest
from PIL import Image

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
