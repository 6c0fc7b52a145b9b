"""Uploads a file, unless the service already has the same bytes."""

import hashlib
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery.errors import TuneryError
from tunery.local_paths import STDIN
from tunery.transport import Transport
from tunery.types import File

OnProgress = Callable[[int, int], None]
"""Called with the bytes done and the total bytes."""
Source = str | os.PathLike[str] | bytes


def upload(
    transport: Transport, source: Source, name: str | None, on_progress: OnProgress | None
) -> File:
    name = name or ("data" if isinstance(source, bytes) else Path(source).name)
    name = name.encode(errors="replace")[-200:].decode(errors="ignore")
    with _opened(source) as content:
        sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        if sha256 == hashlib.sha256().hexdigest():
            raise TuneryError(f"{name} is empty.", code="invalid_value", param="file")
        form = {"file": (name, _Counted(content, on_progress), "application/octet-stream")}
        file = _stored(transport, sha256) or transport.once(
            lambda: File(**transport.send("POST", "/files", files=form)),
            lambda: _stored(transport, sha256),
        )
    if file.sha256 != sha256:
        message = f"{name} changed while it was uploaded as {file.id}. Upload it again."
        raise TuneryError(message, code="checksum_mismatch")
    return file


def _stored(transport: Transport, sha256: str) -> File | None:
    """Returns the caller's own upload with this hash, if any. Another user might delete theirs."""
    asked = {"sha256": sha256, "purpose": "fine-tune", "limit": 100}
    listed = transport.call("GET", "/files", params=asked)["data"]
    same = [File(**file) for file in listed if file["sha256"] == sha256]
    me = same and transport.call("GET", "/users/me")["name"]
    return next((file for file in same if file.owner == me), None)


@contextmanager
def _opened(source: Source) -> Iterator[io.BufferedIOBase]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    path = Path(source)
    is_stdin = path == Path(STDIN)
    try:
        file = open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin)  # noqa: SIM115
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}."
        raise TuneryError(message, code="unreadable_file") from error
    with file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # on Windows, even a pipe is `seekable`
            file.seek(0)
            yield file
            return
        with tempfile.TemporaryFile() as copy:  # a pipe can be read only once
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


class _Counted:
    """Wraps a file to report how far it has been read.

    It reads only the file's original size, because the request has already stated that.
    """

    def __init__(self, file: io.BufferedIOBase, on_progress: OnProgress | None) -> None:
        self._file, self._on_progress = file, on_progress
        self._size = file.seek(0, os.SEEK_END)
        self.tell = file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(self._size + offset if whence == os.SEEK_END else offset)

    def read(self, size: int) -> bytes:
        wanted = min(size, self._size - self.tell())
        chunk = self._file.read(wanted)
        if wanted and not chunk:
            message = "The file shrank while it was uploaded. Upload it again."
            raise TuneryError(message, code="checksum_mismatch")
        if self._on_progress:
            self._on_progress(self.tell(), self._size)
        return chunk
