"""How an image stands in a message: as a mark in the text, which holds the image's key.

A message's content thus stays a string, and only the chat template's input has parts. Marks are
made of two of Unicode's noncharacters, which are reserved for such internal use.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from core.data.example import Message

MARKER = "<image>"  # how people write the place of an image, and how it is shown to them
OPEN, CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(f"{OPEN}([0-9a-f]{{32}}){CLOSE}")


def key_of(file: bytes) -> str:
    """Returns the key of an image, which is a hash of its file."""
    return hashlib.sha256(file).hexdigest()[:32]


def mark(key: str) -> str:
    return OPEN + key + CLOSE


def keys_in(messages: Iterable[Message]) -> list[str]:
    """Returns the keys of the messages' images, in order."""
    return [key for message in messages for key in _MARK.findall(message["content"])]


def texts_between(content: str) -> list[str]:
    """Returns the texts before, between and after a content's images."""
    return _MARK.split(content)[::2]


def as_parts(content: str) -> list[dict[str, Any]]:
    """Returns a content as the text and image parts that chat templates read."""
    parts: list[dict[str, Any]] = []
    for number, text in enumerate(texts_between(content)):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def shown(content: str) -> str:
    """Returns a content with `<image>` in place of each image, for people and for graders."""
    return _MARK.sub(MARKER, content)
