"""What CSV files and sheets share: finding the header, and naming the cells below it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from core.data import limits
from core.data.example import BadRow, Row
from core.data.shapes import names
from core.data.shapes.faults import brief
from core.data.shapes.template import placeholders
from core.errors import TuneryError
from core.spec.data import DataSpec

SAMPLE_RECORDS = 100
_HEADER_WITHIN = 20
_SENTENCE = re.compile(r"\s.*[.?!]$|[。？！]$|\n.*\n")


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        """The number of cells, up to the last that is filled."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width


def expected_names(data: DataSpec) -> frozenset[str]:
    """Returns the folded column names that mark a header: the known ones and the spec's."""
    mapped = data.columns.model_dump(exclude_none=True).values() if data.columns else ()
    given = [*mapped, *placeholders(data.prompt_template or "")]
    return names.KNOWN | {names.fold(name) for name in given if name}


def count_expected(record: TableRow, expected: frozenset[str]) -> int:
    return len({names.fold(cell) for cell in record.filled if len(cell) < 200} & expected)


def could_be_header(record: TableRow) -> bool:
    return all(len(cell) <= 60 and not _SENTENCE.search(cell) for cell in record.filled)


def find_header(records: list[TableRow], expected: frozenset[str]) -> int:
    """Returns the index of the header among records that are not blank."""
    usual = Counter(len(record.filled) for record in records).most_common()
    width = max(count for count, times in usual if times == usual[0][1])
    top = records[:_HEADER_WITHIN]
    counts = [count_expected(record, expected) for record in top]
    # A title row has one cell. A header may be one name short, as pandas' index column has none.
    wide = [i for i, r in enumerate(top) if len(r.filled) >= max(min(width, 2), width - 1)]
    first = wide[0] if wide else 0
    for index, record in enumerate(top):
        follows_gap = index > 0 and record.line > top[index - 1].line + 1
        stands_out = counts[index] > 1 or (follows_gap and could_be_header(record))
        if counts[index] and (index == first or stands_out):
            return index
    return 0 if counts[0] and not any(counts[1:]) else first


def read_table(
    records: Iterable[TableRow | BadRow],
    data: DataSpec,
    note: Callable[[str], None],
    *,
    ragged: bool,
) -> Iterator[Row | BadRow]:
    """Finds the header, and yields the rows below it.

    `ragged` allows rows shorter than the header, since a sheet's rows end at their last value.
    """
    remaining = (r for r in records if isinstance(r, BadRow) or any(map(str.strip, r.cells)))
    head = list(islice(remaining, SAMPLE_RECORDS))
    readable = [record for record in head if isinstance(record, TableRow)]
    if not readable:
        yield from (record for record in chain(head, remaining) if isinstance(record, BadRow))
        return
    header = readable[find_header(readable, expected_names(data))]
    start = head.index(header)
    _check_above(head[:start], header, note)
    columns = _column_names(header)
    if len(columns) == 1 and not ragged:
        note(f"The file is read as a table with the one column {brief(columns[0])}.")
    titles, repeats = [cell.strip("\ufeff ") for cell in header.cells], 0
    for record in chain(head[start + 1 :], remaining):
        if isinstance(record, BadRow):
            yield record
        elif [cell.strip("\ufeff ") for cell in record.cells] != titles:
            yield _row(record, columns, ragged)
        elif (repeats := repeats + 1) == 1:
            note(f"Rows that repeat the header are skipped, first at line {record.line}.")


def _check_above(
    above: list[TableRow | BadRow], header: TableRow, note: Callable[[str], None]
) -> None:
    if above and isinstance(above[0], BadRow):
        message = f"Line {above[0].line}, at the top of the table: {above[0].reason}"
        raise TuneryError(message, code="invalid_header")
    if above and isinstance(above[0], TableRow):
        note(
            f"Line {header.line} is read as the header. The text above it is skipped, "
            f"starting with {brief(above[0].filled[0])}."
        )


def _column_names(header: TableRow) -> list[str]:
    cells = enumerate(header.cells[: header.width], 1)
    columns = [cell.replace("\ufeff", "").strip() or f"column {number}" for number, cell in cells]
    name, times = Counter(columns).most_common(1)[0]
    if times > 1:
        message = f"The header at line {header.line} has {brief(name)} {times} times. Rename one."
        raise TuneryError(message, code="invalid_header")
    return columns


def _row(record: TableRow, columns: list[str], ragged: bool) -> Row | BadRow:
    line, cells = record
    if len(cells) > len(columns) and record.width > len(columns):
        fix = "Name the column." if ragged else "Put quotes around cells that hold the separator."
        return BadRow(line, f"The row has {record.width} cells, the header {len(columns)}. {fix}")
    if len(cells) < len(columns) and not ragged:
        return BadRow(
            line,
            f"The row has {len(cells)} of the header's {len(columns)} cells. Add the missing "
            "ones, and put quotes around cells that hold a line break.",
        )
    if sum(map(len, cells)) > limits.MAX_ROW_CHARACTERS:
        return BadRow(line, limits.TOO_LONG)
    return Row(line, dict(zip(columns, cells + [""] * (len(columns) - len(cells)), strict=False)))
