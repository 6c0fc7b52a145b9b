"""Decodes an image's file into the upright RGB picture that the model is shown."""

import io

from PIL import Image, ImageOps

from core.data import limits
from core.data.images.data_urls import as_data_url

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
THUMBNAIL_SIDE = 128
_TOO_MANY_PIXELS = f"has more than the limit of {limits.MAX_IMAGE_PIXELS:,} pixels. Scale it down."


class BrokenImage(Exception):
    """A file cannot be used as an image. The message continues a sentence about the image."""


def decode(file: bytes) -> Image.Image:
    """Returns the picture, turned as its EXIF data says, and with transparent areas white."""
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
        _check_header(picture)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _as_rgb(picture)
    except (BrokenImage, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise BrokenImage(
            "is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file. Save it as one of those."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BrokenImage(_TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow's decoders have no common base class for their errors.
        raise BrokenImage(f"is damaged or cut short ({error}). Replace it.") from None


def within(picture: Image.Image, max_side: int | None) -> Image.Image:
    """Scales a picture down, keeping its proportions, until no side is longer than `max_side`."""
    if max_side is None or max(picture.size) <= max_side:
        return picture
    width, height = (max(round(side * max_side / max(picture.size)), 1) for side in picture.size)
    return picture.resize((width, height), Image.Resampling.LANCZOS)


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(picture: Image.Image) -> str:
    """Returns a small JPEG of the picture as a data URL."""
    file = io.BytesIO()
    within(picture, THUMBNAIL_SIDE).save(file, "JPEG", quality=80)
    return as_data_url(file.getvalue())


def _check_header(picture: Image.Image) -> None:
    """Refuses an image before its pixels are decoded."""
    if picture.width * picture.height > limits.MAX_IMAGE_PIXELS:
        raise BrokenImage(_TOO_MANY_PIXELS)
    # Cameras store previews as further frames of a JPEG, which Pillow then calls MPO.
    if getattr(picture, "is_animated", False) and picture.format != "MPO":
        raise BrokenImage(
            "has several frames or pages, and video is not supported. Save each as an image."
        )
    if picture.mode in ("I", "F"):
        raise BrokenImage("has 32-bit samples, whose range is unknown. Save it with 8 or 16 bits.")


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Converting alone would clip every value above 255.
        picture = picture.convert("I").point(lambda value: value / 256).convert("L")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    picture.info = {}  # Its colour profile and EXIF data describe the file, and not these pixels.
    return picture
