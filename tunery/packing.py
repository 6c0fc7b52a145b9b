"""Packs a table together with the image files that it names, as one zip to upload."""

import codecs
import gzip
import json
import os
import re
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Literal

from tunery.errors import TuneryError

_IMAGE_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|heic)"
_TEXT_TABLE = re.compile(r"\.(jsonl?|ndjson|csv|tsv)(\.gz)?$", re.IGNORECASE)
_BINARY_TABLE = re.compile(r"\.(parquet|xlsx)$", re.IGNORECASE)
_END_OF_NAME = re.compile(_IMAGE_SUFFIX + r"""(?= *(?:\\*["']|[,;|\t\r\n]|$))""")
_BEFORE_NAME = re.compile(r"^|(?<=[',;|\t])")
_LONGEST_NAME = 500
_UNICODE_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


def table_with_images(folder: Path) -> Path | None:
    """Returns the table of a folder that holds one table and some images, or else None."""
    tables, has_images = [], False
    for file in files_in(folder):
        has_images = has_images or _is_image(file)
        if is_table(file):
            tables.append(file)
    nearest = [table for table in tables if len(table.parts) == min(len(t.parts) for t in tables)]
    return nearest[0] if has_images and len(nearest) == 1 else None


def names_no_image(table: Path, root: Path) -> bool:
    """Returns whether a table can be searched here, and names no image under `root`."""
    with suppress(OSError):  # packing reports it
        return bool(_TEXT_TABLE.search(table.name)) and not any(_named_in(table, root))
    return False


@contextmanager
def packed(path: Path) -> Iterator[Path]:
    """Yields a temporary zip of a folder's or a table's images with the table.

    A path that comes with no images is yielded as it is. The same files always give the same zip,
    so that they are not uploaded twice.
    """
    root, table = (path, table_with_images(path)) if path.is_dir() else (path.parent, path)
    if table is None or not table.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch) / f"{path.resolve().name}.zip"
        try:
            images = set(_named_in(table, root)) if _TEXT_TABLE.search(table.name) else set()
            if path.is_dir() and not images:  # The names in Parquet and xlsx cannot be read here.
                images = set(filter(_is_image, files_in(root)))
            if images:
                _write(archive, root, table, sorted(images))
        except OSError as error:
            message = f"{error.filename or table} cannot be packed: {error.strerror or error}."
            raise TuneryError(message, code="unreadable_file") from error
        yield archive if images else path


def _write(archive: Path, root: Path, table: Path, images: list[Path]) -> None:
    with zipfile.ZipFile(archive, "w") as writer:
        for file in (table, *images):
            if file != table and not file.resolve().is_relative_to(root.resolve()):
                raise TuneryError(
                    f"{file} is a link that leads out of {root}, and only the files inside that "
                    "folder are uploaded. Copy the image into it.",
                    code="unreadable_file",
                )
            member = zipfile.ZipInfo(file.relative_to(root).as_posix())  # with a fixed date
            member.compress_type = zipfile.ZIP_DEFLATED if file == table else zipfile.ZIP_STORED
            member.file_size = file.stat().st_size
            with file.open("rb") as source, writer.open(member, "w") as target:
                shutil.copyfileobj(source, target)


def _named_in(table: Path, root: Path) -> Iterator[Path]:
    """Yields the files under `root` whose paths stand in the table.

    The service parses the table. Here it is only searched, for text that ends like an image's name
    and is the path of a file. That works alike for JSON, CSV, and lists inside cells.
    """
    opened = gzip.open if table.suffix.lower() == ".gz" else open
    with opened(table, "rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with opened(
        table, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace"
    ) as lines:
        for line in lines:
            for end in _END_OF_NAME.finditer(line):
                text = line[max(end.end() - _LONGEST_NAME, 0) : end.end()].rpartition('"')[2]
                for start in _BEFORE_NAME.finditer(text):
                    yield from _files_named(text[start.end() :].strip(), table.parent, root)


def _files_named(text: str, folder: Path, root: Path) -> Iterator[Path]:
    """Yields the file, if any, that a text names as a path from `folder` or from `root`."""
    names = [text]
    with suppress(ValueError):
        names.append(json.loads(f'"{text}"'))
    inside = Path(os.path.normpath(root.absolute()))
    # macOS writes accents as separate characters, and other systems do not.
    for name, base, form in product(dict.fromkeys(names), (folder, root), _UNICODE_FORMS):
        spelled = unicodedata.normalize(form, name.replace("\\", "/"))
        path = Path(os.path.normpath(base.absolute() / spelled))
        if path.is_relative_to(inside) and os.path.isfile(path):  # noqa: PTH113 (Path's raises for a long name)
            yield root / path.relative_to(inside)
            return


def files_in(folder: Path) -> Iterator[Path]:
    """Yields the files in a folder and below it, without hidden ones.

    A link to a folder is yielded, and not followed.
    """

    def refuse(error: OSError) -> None:
        message = f"{error.filename} cannot be read: {error.strerror}."
        raise TuneryError(message, code="unreadable_file") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield from filter(Path.is_symlink, (Path(parent, name) for name in folders))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))


def is_table(file: Path) -> bool:
    return bool(_TEXT_TABLE.search(file.name) or _BINARY_TABLE.search(file.name))


def _is_image(file: Path) -> bool:
    return re.fullmatch(_IMAGE_SUFFIX, file.suffix) is not None
