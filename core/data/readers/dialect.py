"""Tells a table from prose, and finds its separator.

`csv.Sniffer` cannot do this: it finds a separator in prose, and fails on a broken table.
"""

import io
import re
from dataclasses import dataclass, replace
from itertools import islice

from core.data.readers import table
from core.data.readers.delimited import CsvDialect, split_records
from core.data.readers.table import TableRow
from core.data.shapes.faults import brief, listed
from core.errors import TuneryError
from core.fixes import propose
from core.spec.data import DataSpec

_DELIMITERS = ",\t;|"
_PREAMBLE = re.compile(r'(?P<fence>\s*```(?:csv|tsv)?[ ]*\n)?(?:"?sep=(?P<delimiter>.)"?.*\n)?')
_IDENTIFIER = re.compile(r"[\w.#-]{1,40}")


@dataclass(frozen=True)
class _Reading:
    """The first records of a file, as one separator splits them."""

    dialect: CsvDialect
    header: TableRow
    is_first: bool  # nothing stands above the header
    is_above_gap: bool  # a blank line follows it, as one follows a heading
    expected: int  # how many of the header's cells are known column names
    agreement: float  # the share of the records below that are as wide as the header

    @property
    def rank(self) -> tuple[int, bool, float]:
        return self.expected, len(self.header.filled) > 1, self.agreement

    def is_table(self) -> bool:
        header = self.header
        if len(header.filled) == 1:
            return self.is_first and self.expected == 1 and not self.is_above_gap
        if self.dialect.delimiter == "|" and not header.cells[0].strip():
            return False  # a Markdown table
        if self.expected > 1 or (self.expected and self.is_first and table.could_be_header(header)):
            return True
        are_identifiers = all(_IDENTIFIER.fullmatch(cell) for cell in header.filled)
        if self.dialect.is_spaced:  # prose has spaces after its commas too
            return are_identifiers and self.agreement >= 0.6
        return self.agreement >= 0.6 or (self.is_first and are_identifiers)


def find_dialect(head: str, data: DataSpec) -> CsvDialect | None:
    """Returns the dialect of a file that starts with `head`, or None if it is not a table."""
    preamble = _PREAMBLE.match(head)
    assert preamble is not None  # every part is optional
    given = data.delimiter or preamble["delimiter"]
    if given in ('"', "\n", "\r"):
        message = "A quote or a line break cannot separate cells. Use a character such as , or ;."
        raise TuneryError(message, code="invalid_delimiter", param="data.delimiter")
    base = CsvDialect(given or ",", False, preamble[0].count("\n"), bool(preamble["fence"]))
    tried = [_read(head, replace(base, delimiter=each), data) for each in given or _DELIMITERS]
    readings = [reading for reading in tried if reading]
    is_declared = bool(given) or data.format == "csv"
    tables = [reading for reading in readings if is_declared or reading.is_table()]
    if not tables:
        return base if is_declared else None
    best = max(tables, key=lambda reading: reading.rank)
    _check_unambiguous(best, tables)
    if not is_declared and not best.expected and not table.could_be_header(best.header):
        raise TuneryError(
            (
                f"The file looks like a table without a header: line {best.header.line} starts "
                f"with {brief(best.header.filled[0])}. Add a first row that names the "
                "columns, such as prompt and completion. If the file is plain text, set "
                + propose("data.format", "text", "data.format to text")
                + "."
            ),
            code="invalid_header",
        )
    return best.dialect


def _read(head: str, dialect: CsvDialect, data: DataSpec) -> _Reading | None:
    split = (record for record, _ in split_records(io.StringIO(head), dialect))
    filled = (record for record in split if isinstance(record, TableRow) and record.filled)
    records = list(islice(filled, table.SAMPLE_RECORDS))
    if not records:
        return None
    expected = table.expected_names(data)
    index = table.find_header(records, expected)
    header, below = records[index], records[index + 1 :]
    is_spaced = len(header.filled) > 1 and all(c[:1] == " " for c in header.cells[1 : header.width])
    if is_spaced and not dialect.is_spaced:
        return _read(head, replace(dialect, is_spaced=True), data)
    agreeing = sum(record.width <= header.width <= len(record.cells) for record in below)
    agreement = agreeing / max(len(below), 1)
    is_above_gap = bool(below) and below[0].line > header.line + 1
    known = table.count_expected(header, expected)
    return _Reading(dialect, header, index == 0, is_above_gap, known, agreement)


def _check_unambiguous(best: _Reading, tables: list[_Reading]) -> None:
    tied = [reading.dialect.delimiter for reading in tables if reading.rank == best.rank]
    if len(tied) > 1 and len(best.header.filled) > 1:
        raise TuneryError(
            f"The cells could be separated by any of {listed(tied)}. Set data.delimiter to one.",
            code="ambiguous_file",
            param="data.delimiter",
        )
