"""Removes the worker's hub token from its children's logs and messages."""

import os
import re

_HUB_TOKEN = rb"hf_[A-Za-z0-9]{30,}"  # also one that `hf auth login` stored


class Redactor:
    """Hides tokens in a stream. It passes on only whole lines, so no token gets through in
    halves."""

    def __init__(self) -> None:
        tokens = [
            os.environ.get(name, "").strip() for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
        ]
        known = [re.escape(token.encode()) for token in tokens if token]
        self._secret = re.compile(b"|".join([*known, _HUB_TOKEN]))
        self._held = bytearray()

    def feed(self, chunk: bytes, *, flush: bool = False) -> bytes:
        self._held += chunk
        if not flush and b"\n" not in chunk and b"\r" not in chunk:
            return b""
        end = len(self._held) if flush else max(map(self._held.rfind, (b"\n", b"\r"))) + 1
        lines, self._held = bytes(self._held[:end]), self._held[end:]
        return self._secret.sub(b"[hidden]", lines)
