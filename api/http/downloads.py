"""Streams downloads that are not one finished file: a tar made on the fly, or a growing log."""

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

Part = bytes | tuple[Path, int]  # literal bytes, or the first N bytes of a file
_CHUNK = 2**20
_BLOCK = tarfile.BLOCKSIZE


def tar_parts(folder: Path, top: str, sizes: dict[str, int], mtime: int) -> list[Part]:
    """Returns the parts of a tar of these files. They never vary, so a download can resume."""
    parts: list[Part] = []
    for name, size in sizes.items():
        entry = tarfile.TarInfo(f"{top}/{name}")
        entry.size, entry.mtime = size, mtime
        parts += [entry.tobuf(tarfile.PAX_FORMAT), (folder / name, size), bytes(-size % _BLOCK)]
    return [*parts, bytes(2 * _BLOCK)]


def stream(
    parts: list[Part], request: Headers, media_type: str, headers: dict[str, str]
) -> StreamingResponse:
    """Streams the parts in order, or the single byte range of them that the request asks for."""
    total = sum(map(_size, parts))
    headers = headers | {"Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    unchanged = request.get("if-range") in (None, headers.get("ETag"))
    asked = _range(request.get("range", ""), total) if unchanged else None
    start, end = asked or (0, total)
    headers["Content-Length"] = str(end - start)
    if asked:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{total}"
    return StreamingResponse(_read(parts, start, end), 206 if asked else 200, headers, media_type)


def _size(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part[1]


def _range(header: str, total: int) -> tuple[int, int] | None:
    """Returns the start and the exclusive end that a Range header asks for.

    None means send everything, which HTTP allows if the header is absent or has several ranges.
    """
    match = re.fullmatch(r"bytes=(\d{0,20})-(\d{0,20})", header.strip())
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if total == 0 and not first:
        return None  # the last N bytes of an empty body are the whole body
    start = int(first) if first else max(total - int(last), 0)
    end = min(int(last) + 1, total) if first and last else total
    if start >= end:
        message = f"The range lies outside the {total} bytes that there are."
        raise HTTPException(416, message, {"Content-Range": f"bytes */{total}"})
    return start, end


def _read(parts: list[Part], start: int, end: int) -> Iterator[bytes]:
    for part in parts:
        size = _size(part)
        first, last = max(start, 0), min(end, size)
        start, end = start - size, end - size
        if first >= last:
            continue
        if isinstance(part, bytes):
            yield part[first:last]
            continue
        with part[0].open("rb") as file:
            file.seek(first)
            for offset in range(first, last, _CHUNK):
                yield file.read(min(_CHUNK, last - offset))
