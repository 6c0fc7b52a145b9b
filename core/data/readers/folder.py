"""Reads the image files that lie in a folder on the server, such as beside a table."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from core.data.example import BadRow, Row, RowWithFiles
from core.data.readers.archive import check_image_size, leaves_the_data, missing_image, path_inside
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.images import NotSupplied

_searched: ContextVar[set[Path]] = ContextVar("searched")


def with_files_beside(
    rows: Iterator[Row | BadRow], table: Path, check: Callable[[Path], object]
) -> Iterator[Row | BadRow]:
    """Lets the rows read files in the table's folder and below. `check` may refuse a file."""
    folder = table.parent

    def read(name: str) -> bytes:
        _searched.get(set()).add(folder)
        with not_supplied():
            file = file_inside(folder, path_inside("", name.removeprefix(f"{folder}/")), name)
        check(file)
        return read_image(file, name)

    for row in rows:  # The rows of a zip have its files already.
        yield RowWithFiles(row.line, row.fields, read) if type(row) is Row else row


@contextmanager
def searched_folders() -> Iterator[set[Path]]:
    """Collects the folders of the tables beside which the block has looked for an image."""
    token = _searched.set(set())
    try:
        yield _searched.get()
    finally:
        _searched.reset(token)


def file_inside(folder: Path, path: str, name: str) -> Path:
    """Returns the real path of a file in a folder, which a row calls `name`."""
    # macOS writes accents as separate characters, and other systems do not.
    for spelled in (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)):
        file = Path(os.path.realpath(folder / spelled))  # Path.resolve raises for a loop of links.
        if not file.is_relative_to(folder):
            raise leaves_the_data(name)
        if os.path.isfile(file):  # noqa: PTH113 (Path's raises for a long name)
            return file
    raise missing_image(name)


def read_image(file: Path, name: str) -> bytes:
    try:
        check_image_size(name, file.stat().st_size)
        return file.read_bytes()
    except PermissionError:
        message = f"The service may not read the image {brief(name)}. Change its permissions."
        raise ParseError(message) from None


@contextmanager
def not_supplied() -> Iterator[None]:
    """Marks a name that is no file of a folder. In a table of text, it may be only a name."""
    try:
        yield
    except ParseError as error:
        raise NotSupplied(str(error)) from None
    except UnicodeEncodeError:
        raise NotSupplied("An image's path holds half of a character. Correct it.") from None
