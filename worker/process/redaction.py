"""Removes hub tokens and judges' keys from the logs and messages of the worker's children."""

import os
import re
from collections.abc import Iterable

_HUB_TOKEN = rb"hf_[A-Za-z0-9]{30,}"  # also one that `hf auth login` stored
_SHORTEST_KEY = 12  # a placeholder, such as vLLM's "EMPTY", would match ordinary text


class Redactor:
    """Hides tokens in a stream. It passes on only whole lines, so no token gets through in
    halves."""

    def __init__(self, key_variables: Iterable[str] = ()) -> None:
        keys = (os.environ.get(name, "").strip() for name in key_variables)
        self._keys = [key for key in keys if len(key) >= _SHORTEST_KEY]
        self._held = bytearray()
        self.hide(None)

    def hide(self, users_token: str | None) -> None:
        """Hides this token from now on, as well as the worker's own."""
        own = [os.environ.get(name, "").strip() for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")]
        tokens = sorted(filter(None, [users_token, *own, *self._keys]), key=len, reverse=True)
        known = [re.escape(token.encode()) for token in tokens]
        self._secret = re.compile(b"|".join([*known, _HUB_TOKEN]))

    def feed(self, chunk: bytes, *, flush: bool = False) -> bytes:
        self._held += chunk
        if not flush and b"\n" not in chunk and b"\r" not in chunk:
            return b""
        end = len(self._held) if flush else max(map(self._held.rfind, (b"\n", b"\r"))) + 1
        lines, self._held = bytes(self._held[:end]), self._held[end:]
        return self._secret.sub(b"[hidden]", lines)
