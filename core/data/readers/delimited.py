"""CSV and TSV records, with every cell as it was typed."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from core.data import limits
from core.data.example import BadRow, Row
from core.data.readers.decoding import TextFile
from core.data.readers.table import Record, read_table
from core.errors import TuneryError
from core.spec.data import DataSpec

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))

_BAD_QUOTE = (
    "A quoted cell is not closed, or has text after its closing quote. Put quotes around the "
    'whole cell, and write each quote inside it twice ("").'
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_spaced: bool = False  # a space follows each delimiter
    preamble: int = 0  # lines before the table: a code fence, or Excel's `sep=;`
    is_fenced: bool = False


class _Feed:
    """Lines for `csv.reader`, which can hand back those that a stray quote swallowed."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.line = 1  # where the current record starts
        self.taken: list[str] = []
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self._length = 0
        self._reread = 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self._length > limits.MAX_ROW_CHARACTERS:
            raise csv.Error("record too long")
        text = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(text)
        self._length += len(text)
        return text

    def start_record(self) -> None:
        self.line += len(self.taken)
        self.taken, self._length = [], 0

    def keep_first_line_only(self) -> None:
        self._reread += len(self.taken) - 1
        if self._reread > 10 * self.line + 1_000_000:  # keeps the time linear
            message = f"Line {self.line} and many before it: {_BAD_QUOTE}"
            raise TuneryError(message, code="invalid_csv")
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def split_records(lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[Record | BadRow, str]]:
    """Each record with its source text."""
    feed = _Feed(lines)
    reader = csv.reader(
        feed, delimiter=dialect.delimiter, skipinitialspace=dialect.is_spaced, strict=True
    )
    while True:
        feed.start_record()
        try:
            record: Record | BadRow = Record(feed.line, next(reader))
        except StopIteration:
            return
        except csv.Error:
            feed.keep_first_line_only()
            record = BadRow(feed.line, _BAD_QUOTE)
        source = "".join(feed.taken)
        if feed.line > dialect.preamble and not (dialect.is_fenced and source.strip() == "```"):
            yield record, source


def read_delimited(
    file: TextFile, dialect: Dialect, data: DataSpec, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    return read_table(_records(file, dialect, note), data, note, ragged=False)


def _records(
    file: TextFile, dialect: Dialect, note: Callable[[str], None]
) -> Iterator[Record | BadRow]:
    has_noted = False
    for record, source in split_records(file.lines(), dialect):
        if fault := file.fault(source, record.line):
            yield BadRow(record.line, fault)
        elif isinstance(record, BadRow) and dialect.delimiter == "\t" and "\t" in source:
            # Many TSV writers never quote, so a cell may simply begin with a quotation mark.
            if not has_noted:
                has_noted = True
                note(f"Quotes that enclose no whole cell are kept, first at line {record.line}.")
            yield Record(record.line, source.removesuffix("\n").split("\t"))
        else:
            yield record
