"""The image files that the rows of a hub data set name."""

import posixpath
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from core.data.example import BadRow, Row, RowWithFiles
from core.data.readers.archive import check_image_size, leaves_the_data, missing_image, path_inside
from core.data.shapes.images import IMAGE_FILE

REMOTE = "hf://datasets/"


class HubFiles:
    """Reads files inside one data set. `file` is any of its data files, as `datasets` names it."""

    def __init__(self, root: Path | None, file: str) -> None:
        self._root = root
        # On the hub, the root is hf://datasets/owner/name@commit.
        self._prefix = f"{root}/" if root else "/".join(file.split("/")[:5]) + "/"

    def given_to(self, rows: Iterator[Row | BadRow], table: str = "") -> Iterator[Row | BadRow]:
        """Lets the rows that name an image read it, by its path from `table` or from the root."""
        read = partial(self._read, posixpath.dirname(table.removeprefix(self._prefix)))
        for row in rows:
            if isinstance(row, Row) and _names_an_image(row.fields):
                yield RowWithFiles(row.line, self._relative(row.fields), read)
            else:
                yield row

    def _relative(self, value: Any) -> Any:
        """Removes the root from the paths that `datasets` has written in full."""
        if isinstance(value, dict):
            return {
                key: held.removeprefix(self._prefix)
                if key == "path" and isinstance(held, str)
                else self._relative(held)
                for key, held in value.items()
            }
        return list(map(self._relative, value)) if isinstance(value, list) else value

    def _read(self, folder: str, name: str) -> bytes:
        from datasets import DownloadManager

        path = path_inside(folder, name)
        if "::" in path:  # fsspec would open another address
            raise leaves_the_data(name)
        try:
            location = self._prefix + path
            file = Path(location if self._root else DownloadManager().download(location))
            if self._root and not file.resolve().is_relative_to(self._root):
                raise leaves_the_data(name)
            if not file.is_file():
                raise missing_image(name)
        except FileNotFoundError:
            raise missing_image(name) from None
        check_image_size(name, file.stat().st_size)
        return file.read_bytes()


def _names_an_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_names_an_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and IMAGE_FILE.search(value[-12:].rstrip("]'\" ")) is not None
