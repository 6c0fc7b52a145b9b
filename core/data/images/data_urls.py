"""Images as `data:` URLs, which is how a row carries an image's file among its JSON values."""

import base64
import re
from typing import Any

from core.data.images.marks import MARKER

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/bmp": rb"(?s)BM.{4}\0\0\0\0",
    "image/avif": rb"(?s).{4}ftypavi[fs]",
}
UNKNOWN_TYPE = "application/octet-stream"
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(;[^;,]{1,100}){0,4};base64,", re.IGNORECASE)


def media_type(file: bytes) -> str:
    """Returns an image's media type by its first bytes, or UNKNOWN_TYPE."""
    found = (name for name, signature in _SIGNATURES.items() if re.match(signature, file))
    return next(found, UNKNOWN_TYPE)


def as_data_url(file: bytes) -> str:
    return f"data:{media_type(file)};base64,{base64.b64encode(file).decode()}"


def is_data_url(value: Any) -> bool:
    return isinstance(value, str) and _DATA_URL.match(value) is not None


def without_data_urls(value: Any) -> Any:
    """Returns a JSON value with `<image>` in place of each data URL."""
    if isinstance(value, dict):
        return {key: without_data_urls(held) for key, held in value.items()}
    if isinstance(value, list):
        return [without_data_urls(item) for item in value]
    return MARKER if is_data_url(value) else value


def data_url_characters(value: Any) -> int:
    """Returns the total length of the data URLs in a JSON value."""
    if isinstance(value, dict | list):
        return sum(map(data_url_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if is_data_url(value) else 0
