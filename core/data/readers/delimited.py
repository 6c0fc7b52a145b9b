"""CSV and TSV records, with every cell as it was typed."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee

from core.data import limits
from core.data.example import BadRow, Row
from core.data.readers.decoding import TextFile
from core.data.readers.table import TableRow, read_table
from core.errors import TuneryError
from core.spec.data import DataSpec

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))

_BAD_QUOTE = (
    "A quoted cell is not closed, or has text after its closing quote. Put quotes around the "
    'whole cell, and write each quote inside it twice ("").'
)


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    is_spaced: bool = False  # a space follows each delimiter
    preamble: int = 0  # lines before the table: a code fence, or Excel's `sep=;`
    is_fenced: bool = False


def split_records(
    lines: Iterable[str], dialect: CsvDialect
) -> Iterator[tuple[TableRow | BadRow, str]]:
    """Yields each record with its source text. A stray quote spoils only the line that it is on."""
    line, reread = 1, 0
    while True:
        lines, ahead = tee(lines)
        reader = csv.reader(
            _within_limit(ahead),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.is_spaced,
            strict=True,
        )
        try:
            record: TableRow | BadRow = TableRow(line, next(reader))
            taken = reader.line_num
        except StopIteration:
            return
        except csv.Error:
            record, taken, reread = BadRow(line, _BAD_QUOTE), 1, reread + reader.line_num - 1
        if reread > 10 * line + 1_000_000:  # keeps the time linear
            raise TuneryError(f"Line {line} and many before it: {_BAD_QUOTE}", code="invalid_csv")
        source = "".join(islice(lines, taken))
        if line > dialect.preamble and not (dialect.is_fenced and source.strip() == "```"):
            yield record, source
        line += taken


def _within_limit(lines: Iterator[str]) -> Iterator[str]:
    length = 0
    while length <= limits.MAX_ROW_CHARACTERS and (text := next(lines, "")):
        length += len(text)
        yield text


def read_delimited(
    file: TextFile, dialect: CsvDialect, data: DataSpec, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    return read_table(_records(file, dialect, note), data, note, ragged=False)


def _records(
    file: TextFile, dialect: CsvDialect, note: Callable[[str], None]
) -> Iterator[TableRow | BadRow]:
    has_noted = False
    for record, source in split_records(file.lines(), dialect):
        if fault := file.fault(source, record.line):
            yield BadRow(record.line, fault)
        elif isinstance(record, BadRow) and dialect.delimiter == "\t" and "\t" in source:
            # Many TSV writers never quote, so a cell may simply begin with a quotation mark.
            if not has_noted:
                has_noted = True
                note(f"Quotes that enclose no whole cell are kept, first at line {record.line}.")
            yield TableRow(record.line, source.removesuffix("\n").split("\t"))
        else:
            yield record
