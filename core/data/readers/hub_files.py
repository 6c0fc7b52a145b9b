"""The image files that the rows of a hub data set name."""

import posixpath
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from core.data.example import BadRow, Row, RowWithFiles
from core.data.readers.archive import leaves_the_data, missing_image, path_inside
from core.data.readers.folder import file_inside, not_supplied, read_image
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
        with not_supplied():
            file = self._file(path_inside(folder, name), name)
        return read_image(file, name)

    def _file(self, path: str, name: str) -> Path:
        from datasets import DownloadManager

        if self._root:
            return file_inside(self._root, path, name)
        if "::" in path:  # fsspec would open another address
            raise leaves_the_data(name)
        try:
            file = Path(DownloadManager().download(self._prefix + path))
        except FileNotFoundError:
            raise missing_image(name) from None
        if not file.is_file():
            raise missing_image(name)
        return file


def _names_an_image(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_names_an_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and IMAGE_FILE.search(value[-12:].rstrip("]'\" ")) is not None
