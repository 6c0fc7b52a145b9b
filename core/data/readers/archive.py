"""A zip of one table and the image files that its rows name."""

import os
import posixpath
import re
import shutil
import tempfile
import unicodedata
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from core.data import limits
from core.data.example import BadRow, Row, RowWithFiles
from core.data.shapes.faults import ParseError, brief, listed
from core.errors import TuneryError

_TABLE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx)(\.gz)?$", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/|~|file:|[a-z]:/", re.IGNORECASE)
_HAS_UTF8_NAME = 0x800
ReadTable = Callable[[Path], Iterator[Row | BadRow]]


def is_workbook(file: IO[bytes]) -> bool:
    """Whether a zip is an xlsx workbook."""
    return "xl/workbook.xml" in _opened(file).namelist()


def read_archive(file: IO[bytes], read_table: ReadTable) -> Iterator[Row | BadRow]:
    """Yields the table's rows, each of which can read the archive's other files."""
    archive = _Archive(file)
    with tempfile.TemporaryDirectory() as folder:
        for row in read_table(archive.unpack_table(Path(folder) / "table")):
            yield RowWithFiles(row.line, row.fields, archive.read) if isinstance(row, Row) else row


def path_inside(folder: str, name: str) -> str:
    """Returns the path from the data's root to a file that a table in `folder` names."""
    name = name.replace("\\", "/")
    path = posixpath.normpath(posixpath.join(folder, name))
    if _ABSOLUTE.match(name) or path.split("/")[0] == ".." or "\0" in name:
        raise leaves_the_data(name)
    return path


def leaves_the_data(name: str) -> ParseError:
    return ParseError(
        f"The path {brief(name)} leads out of the archive or folder of the data. Put the image "
        "inside, and give its path relative to the table."
    )


def missing_image(name: str) -> ParseError:
    return ParseError(
        f"The image {brief(name)} is missing from the data's files. Add it, or correct its path, "
        "which is relative to the table."
    )


def check_image_size(name: str, size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise ParseError(f"The image {brief(name)} {limits.IMAGE_TOO_LARGE}")


class _Archive:
    """Reads members by name. Nothing is unpacked under a name that the archive chooses."""

    def __init__(self, file: IO[bytes]) -> None:
        # It stays open for as long as a row may read. It shares its position, so it has no buffer.
        own = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
        weakref.finalize(self, own.close)
        self._zip = _opened(own)
        self._members = {_name_of(each): each for each in self._zip.infolist() if not each.is_dir()}
        # zipfile never unpacks more than a member declares, so the declared sizes can be trusted.
        unpacked = sum(member.file_size for member in self._members.values())
        packed = os.fstat(own.fileno()).st_size
        if fault := limits.unpacking_fault(packed, unpacked, limits.MAX_UNPACKED_BYTES):
            raise TuneryError(f"{fault} Split it.", code="file_too_large")
        self._table = _only_table(list(self._members))

    def unpack_table(self, to: Path) -> Path:
        with to.open("wb") as copy:
            try:
                with self._zip.open(self._members[self._table]) as table:
                    shutil.copyfileobj(table, copy)
            except OSError:
                raise  # such as a full disk
            except Exception as error:  # Each compression method has errors of its own.
                raise _unreadable(error) from None
        return to

    def read(self, name: str) -> bytes:
        """Returns a file by its path from the table or, failing that, from the archive's root."""
        wanted = unicodedata.normalize("NFC", name)
        member = self._members.get(path_inside(posixpath.dirname(self._table), wanted))
        member = member or self._members.get(posixpath.normpath(wanted.replace("\\", "/")))
        if member is None:
            raise missing_image(name)
        check_image_size(name, member.file_size)
        try:
            return self._zip.read(member)
        except Exception as error:
            raise ParseError(
                f"The image {brief(name)} cannot be unpacked ({brief(str(error))}). Zip it again."
            ) from None


def _opened(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise _unreadable(error) from None


def _name_of(member: zipfile.ZipInfo) -> str:
    """Returns a member's path as a table would spell it.

    macOS writes names in UTF-8 without saying so, and with accents as separate characters.
    """
    name = member.filename
    if not member.flag_bits & _HAS_UTF8_NAME:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _only_table(names: list[str]) -> str:
    """Returns the table that lies nearest to the archive's root."""
    visible = (name for name in names if not re.search(r"(^|/)(\.|__MACOSX/|~\$)", name))
    tables = [name for name in visible if _TABLE.search(name)]
    if not tables:
        raise TuneryError(
            "The file is a zip archive or a document, but not an xlsx workbook, and it holds no "
            "table. Add a .jsonl, .json, .csv, .tsv, .parquet or .xlsx file that names the images, "
            "or upload the data as a file of its own.",
            code="unsupported_format",
        )
    depth = min(name.count("/") for name in tables)
    nearest = sorted(name for name in tables if name.count("/") == depth)
    if len(nearest) > 1:
        raise TuneryError(
            f"The zip holds several tables: {listed(nearest)}. Make a zip for each. The command "
            "line does that if you give it a table's path.",
            code="ambiguous_file",
        )
    return nearest[0]


def _unreadable(error: Exception) -> TuneryError:
    return TuneryError(
        f"The zip or xlsx file is damaged, or has a password ({brief(str(error))}). Save it "
        "again, without one.",
        code="unreadable_file",
    )
