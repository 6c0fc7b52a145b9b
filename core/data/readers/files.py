"""Detects a file's format from its content, and hands it to that format's reader."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from core.data.example import BadRow, Row
from core.data.readers import packing, plain
from core.data.readers.archive import is_workbook, read_archive
from core.data.readers.arrow import read_parquet
from core.data.readers.decoding import TextFile, text_file
from core.data.readers.delimited import read_delimited
from core.data.readers.dialect import find_dialect
from core.data.readers.json_rows import looks_like_json, read_json
from core.data.readers.workbook import read_workbook
from core.errors import TuneryError
from core.fixes import propose
from core.spec.data import DataSpec

_HEAD_CHARACTERS = 1 << 18
_FORMATS = "JSONL, JSON, CSV, TSV, Parquet, xlsx or plain text, or a zip of a table and its images"
_FOREIGN = {
    rb"%PDF-": "a PDF",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x1f\x8b": "an archive",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"(?s)ID3[\x02-\x04]\0|fLaC[\0\x80]|OggS\0|RIFF.{4}WAVE": "audio, which is not supported",
    rb"(?s)\0.{3}ftyp(?!avi|hei)|\x1aE\xdf\xa3|RIFF.{4}AVI ": "video, which is not supported",
    rb"\{\\rtf": "a rich text (RTF) document",
    rb"version https://git-lfs": "a Git LFS pointer, not the data (run `git lfs pull`)",
}
_MARKUP = re.compile(r"\s*<(!doctype html|html|\?xml)", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_file(path: Path, data: DataSpec, note: Callable[[str], None]) -> Iterator[Row | BadRow]:
    """Yields every record of a file, in order. Raises `TuneryError` if the file is unusable."""
    rows = read_records(path, data, note)
    first = next(rows, None)
    if first is None:
        message = "The file has no rows: it is empty, or has only a header. Export it again."
        raise TuneryError(message, code="empty_file")
    yield first
    yield from rows


def read_records(
    path: Path, data: DataSpec, note: Callable[[str], None], *, is_unpacked: bool = False
) -> Iterator[Row | BadRow]:
    """Like `read_file`, but allows an empty file, as one of a data set's several may be.

    `is_unpacked` says that the file came out of a zip.
    """
    packing.refuse_bomb(path)
    with packing.open_bytes(path) as stream:
        start = stream.read(4096)
    if start.startswith((b"PAR1\x15", b"PAR1\x00", b"PK\x03\x04")):
        with packing.open_seekable(path) as file:
            if start.startswith(b"PAR1"):
                yield from read_parquet(file)
            elif is_unpacked or is_workbook(file):
                yield from read_workbook(file, data, note)
            else:
                yield from read_archive(
                    file, lambda table: read_records(table, data, note, is_unpacked=True)
                )
        return
    for signature, description in _FOREIGN.items():
        if re.match(signature, start):
            raise _unsupported(f"The file is {description}.")
    text = text_file(path, start, data.encoding, note)
    try:
        yield from _read_text(text, data, note)
    except UnicodeDecodeError as error:  # such as UTF-16 that ends in half a character
        raise TuneryError(
            f"The file is cut short, or is not {text.encoding} text ({error.reason}). Save it "
            "again as UTF-8, or correct data.encoding.",
            code="unknown_encoding",
            param="data.encoding",
        ) from None


def _read_text(
    file: TextFile, data: DataSpec, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    head = _head(file)
    if len(_CONTROL.findall(head)) > max(2, len(head) // 20):
        raise _unsupported("The file holds binary data, or text that needs data.encoding.")
    if data.format in ("text", "lines"):
        return plain.read_sections(file) if data.format == "text" else plain.read_lines(file)
    if data.format == "json" or (data.format is None and looks_like_json(head)):
        return read_json(file, note)
    if data.format is None and _MARKUP.match(head):
        raise _unsupported(
            "The file is a web page or XML, as a failed download leaves. To train on its "
            "markup, set " + propose("data.format", "text", "data.format to text") + "."
        )
    if dialect := find_dialect(head, data):
        return read_delimited(file, dialect, data, note)
    if head.strip():
        note(
            "The file is neither JSON nor a table with a header, so it is read as one "
            "plain text document. Set "
            + propose("data.format", "lines", "data.format to lines")
            + " for one document a line, or to csv for a table."
        )
    return plain.read_sections(file)


def _head(file: TextFile) -> str:
    """Returns the start of the file, reading past any blank lines at its top."""
    with file.open() as stream:
        head = stream.read(_HEAD_CHARACTERS)
        while head.isspace() and (more := stream.read(_HEAD_CHARACTERS)):
            head = more
    return head.lstrip("\ufeff")


def _unsupported(cause: str) -> TuneryError:
    return TuneryError(cause + f" Upload {_FORMATS}.", code="unsupported_format")
