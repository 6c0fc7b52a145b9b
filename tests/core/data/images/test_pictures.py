"""Decoding images as cameras, scanners and editors save them."""

import struct
import zlib

import pytest
from PIL import Image

from core.data.images.pictures import BrokenImage, decode, within
from tests.support.images import drawn, saved

WHITE = (255, 255, 255)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    lying = drawn("red", (60, 40)).rotate(90, expand=True)
    picture = decode(saved(lying, "JPEG", exif=exif))
    assert picture.size == (60, 40)
    assert picture.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=8)
    assert picture.getpixel((55, 35)) == pytest.approx(WHITE, abs=8)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        ("L", 100, "JPEG", {}, (100, 100, 100)),
        ("1", 1, "BMP", {}, WHITE),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("CMYK", (255, 0, 0, 0), "TIFF", {}, (0, 255, 255)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(mode, colour, kind, options, expected):
    picture = decode(saved(Image.new(mode, (8, 8), colour), kind, **options))
    assert picture.mode == "RGB" and picture.getpixel((4, 4)) == pytest.approx(expected, abs=2)


def claiming(side):
    """Returns a small PNG whose header claims a huge square."""
    file = saved(drawn())
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "not a JPEG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a JPEG"),
        (saved(drawn(size=(300, 300)), "JPEG")[:-900], "cut short"),
        (claiming(8001), "64,000,000 pixels"),
        (claiming(100_000), "64,000,000 pixels"),
        (saved(drawn(), "GIF", save_all=True, append_images=[drawn("blue")]), "video"),
        (saved(Image.new("F", (4, 4)), "TIFF"), "32-bit"),
    ],
    ids=["empty", "svg", "cut", "large", "huge", "animated", "floats"],
)
def test_unusable_files_are_refused_with_their_cause(file, words):
    with pytest.raises(BrokenImage, match=words):
        decode(file)


def test_scaling_keeps_proportions_and_never_enlarges():
    sizes = [within(drawn(size=size), 100).size for size in [(400, 200), (50, 20), (2, 1000)]]
    assert sizes == [(100, 50), (50, 20), (1, 100)]
