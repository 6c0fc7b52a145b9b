"""A file's bytes, unpacked if it is gzipped, within the limits on unpacked size."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from core.data import limits
from core.errors import TuneryError

_GZIP_MAGIC = b"\x1f\x8b"


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._packed = path.open("rb")
        self._gzip = gzip.GzipFile(fileobj=self._packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._gzip.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            message = f"The gzip file is damaged or cut short ({error}). Pack and upload it again."
            raise TuneryError(message, code="unreadable_file") from None
        sizes = self._packed.tell(), self._gzip.tell()
        if fault := limits.unpacking_fault(*sizes, limits.MAX_UNPACKED_BYTES):
            raise TuneryError(f"{fault} Upload it unpacked, or split it.", code="file_too_large")
        return count

    def close(self) -> None:
        self._gzip.close()
        self._packed.close()
        super().close()


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _GZIP_MAGIC


def open_bytes(path: Path) -> IO[bytes]:
    return io.BufferedReader(_Unpacked(path), 1 << 16) if _is_gzipped(path) else path.open("rb")


def refuse_bomb(path: Path) -> None:
    """Unpacks the start of a gzip file, so that a zip bomb is refused before rows are parsed."""
    if _is_gzipped(path):
        with open_bytes(path) as stream:
            for _ in range(limits.RATIO_APPLIES_FROM_BYTES // limits.MIB + 1):
                stream.read(limits.MIB)


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for random access, unpacking it to disk first if it is gzipped.

    Parquet and xlsx need this, because they keep their index at the end.
    """
    with open_bytes(path) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy
