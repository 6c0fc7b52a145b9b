"""What the rest of the client builds on: its connection, plain requests, and files."""

import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from tunery import downloads, packing, uploads
from tunery.connection import find_connection
from tunery.errors import (
    NotFoundError,
    TuneryError,
)
from tunery.local_paths import with_uploads
from tunery.transport import (
    Transport,
    route,
)
from tunery.types import (
    File,
)
from tunery.uploads import OnProgress

Spec = Mapping[str, Any]
POLL_SECONDS = 0.5


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 60,
        retry_seconds: float = 120,
    ) -> None:
        self.connection = find_connection(url, api_key)
        self._transport = Transport(self.connection, timeout, retry_seconds)

    @property
    def url(self) -> str:
        return self.connection.url

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def upload(
        self,
        source: uploads.Source,
        *,
        name: str | None = None,
        on_progress: OnProgress | None = None,
        with_images: bool = False,
    ) -> File:
        """Uploads a file or bytes. If you have already uploaded the same bytes, returns that file.

        A folder with a table and images is packed as a zip. With `with_images`, so is a table that
        names image files.
        """
        if not isinstance(source, bytes) and (with_images or Path(source).is_dir()):
            with packing.packed(Path(source)) as path:
                return uploads.upload(self._transport, path, name, on_progress)
        return uploads.upload(self._transport, source, name, on_progress)

    def files(self) -> Iterator[File]:
        """Lists files, newest first."""
        return (File(**item) for item in self.pages("/files"))

    def file(self, file_id: str) -> File:
        return File(**self.request("GET", route("files", file_id)))

    def download_file(
        self, file_id: str, to: str | os.PathLike[str], *, overwrite: bool = False
    ) -> Path:
        file, path = self.file(file_id), Path(to)
        content = route("files", file_id, "content")
        wanted = downloads.Wanted(path.name, file.bytes, file.sha256, content)
        downloads.download(self._transport, [wanted], path.parent, overwrite, None)
        return path

    def delete_file(self, file_id: str) -> None:
        self._delete(route("files", file_id))

    def request(self, method: str, path: str, **request: Any) -> Any:
        """Calls any route under /v1, and returns its JSON. Keyword arguments go to httpx.

        If a response is lost, only GET and PATCH requests are sent again.
        """
        if method.upper() in ("GET", "PATCH"):
            return self._transport.call(method, path, **request)
        return self._transport.once(lambda: self._transport.send(method, path, **request))

    def pages(self, path: str, cursor: str = "id", /, **filters: Any) -> Iterator[dict[str, Any]]:
        """Yields every item of any list under /v1. It is safe to delete each as it comes."""
        asked = {"limit": 100} | {key: value for key, value in filters.items() if value is not None}
        page = self.request("GET", path, params=asked)
        while page["has_more"]:
            *others, last = page["data"]
            yield from others
            # Fetch the next page first, because the caller may delete the item that is its cursor.
            page = self.request("GET", path, params=asked | {"after": last[cursor]})
            yield last
        yield from page["data"]

    def _uploaded(self, spec: Spec) -> dict[str, Any]:
        return with_uploads(spec, lambda path: self.upload(path, with_images=True).id)

    def _delete(self, path: str) -> None:
        def is_gone() -> bool | None:
            try:
                self.request("GET", path)
            except NotFoundError:
                return True
            return None

        self.request("GET", path)  # so that a wrong id raises, and does not look deleted
        self._transport.once(lambda: self._transport.send("DELETE", path), is_gone)


def idempotency_header(idempotency_key: str | None) -> dict[str, bytes]:
    key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
    if not (key and key.isprintable() and key == key.strip()):
        message = "An idempotency key is printable text, with no space at its ends."
        raise TuneryError(message, code="invalid_value", param="idempotency_key")
    return {"Idempotency-Key": key.encode()}
