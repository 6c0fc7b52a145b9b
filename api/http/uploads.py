"""Reading a multipart upload straight into storage, with no copy in memory or in /tmp."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from api.http.authentication import upload_too_large
from core.errors import TuneryError, unsupported

# Raises if there is no space for this size, or returns the size at which to check again.
Allow = Callable[[int], int]
MAX_LABEL_BYTES = 255
_HOW = "Send multipart/form-data with one `file`, as in: curl -F file=@data.jsonl"


class Upload:
    def __init__(self, destination: BinaryIO, max_bytes: int, allow: Allow) -> None:
        self.filename: str | None = None
        self.purpose = bytearray()
        self.size = 0
        self.digest = hashlib.sha256()
        self.is_complete = False
        self._destination, self._max_bytes = destination, max_bytes
        self._allow, self._allowed = allow, 0
        self._header = bytearray()
        self._field: bytes | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": lambda: setattr(self, "_field", None),
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_data,
                "on_end": lambda: setattr(self, "is_complete", True),
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        if len(self._header) > 2**14:
            raise _invalid("A header in the form is too long.")

    def _on_header_end(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if not header.lower().startswith(b"content-disposition"):
            return
        options = parse_options_header(header)[1]
        self._field = options.get(b"name")
        if self._field == b"file":
            if self.filename is not None:
                raise _invalid("The form has more than one file.")
            if b"filename" not in options:
                raise _invalid("`file` is a text field, not a file.")
            self.filename = label(options[b"filename"])

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        chunk = data[start:end]
        if self._field == b"file":
            self.size += len(chunk)
            if self.size > self._max_bytes:
                raise TuneryError(upload_too_large(self._max_bytes), code="too_large", param="file")
            if self.size > self._allowed:
                self._allowed = self._allow(self.size)
            self.digest.update(chunk)
            self._destination.write(chunk)
        elif self._field == b"purpose":
            self.purpose += chunk
            label(self.purpose)
        elif (self._field or b"").startswith(b"expires_after"):
            raise unsupported(
                "expires_after",
                "Files do not expire here. Leave `expires_after` out, and delete the file when "
                "its jobs have been planned.",
            )
        else:
            raise _invalid(f"The form has an unknown field '{label(self._field or b'')}'.")


async def receive_upload(request: Request, path: Path, max_bytes: int, allow: Allow) -> Upload:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise _invalid("The request is not a form.")
    with path.open("wb") as destination:
        upload = Upload(destination, max_bytes, allow)
        try:
            parser = upload.parser(options[b"boundary"])
            async for chunk in request.stream():
                await run_in_threadpool(parser.write, chunk)
        except (FormParserError, ClientDisconnect) as error:
            raise _invalid("The form is malformed.") from error
    if not upload.is_complete:
        raise _invalid("The upload was cut short, and nothing was stored.")
    if not upload.size:
        raise _invalid("The form has no file." if upload.filename is None else "The file is empty.")
    return upload


def label(raw: bytes | bytearray) -> str:
    """Decodes a file name or another short form value. Raises if it is too long or has a NUL."""
    if len(raw) > MAX_LABEL_BYTES or b"\0" in raw:
        raise _invalid(f"A name in the form is over {MAX_LABEL_BYTES} bytes, or holds a NUL.")
    return raw.decode(errors="replace")


def _invalid(problem: str) -> TuneryError:
    return TuneryError(f"{problem} {_HOW}", code="invalid_value", param="file")
