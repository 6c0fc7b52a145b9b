"""xlsx sheets, with every cell as it is shown."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

from core.data import limits
from core.data.example import BadRow, Row
from core.data.readers import cell_formats, table
from core.data.readers.table import TableRow
from core.data.shapes import names
from core.data.shapes.faults import ParseError, brief, listed
from core.errors import TuneryError, did_you_mean
from core.spec.data import DataSpec

_MAX_SHEET_ROWS = 1_048_576
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')


def read_workbook(
    file: IO[bytes], data: DataSpec, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    return table.read_table(_records(file, data, note), data, note, ragged=True)


def _records(
    file: IO[bytes], data: DataSpec, note: Callable[[str], None]
) -> Iterator[TableRow | BadRow]:
    try:
        archive = zipfile.ZipFile(file)
        _check_archive(archive)
        sheet = _choose_sheet(_load(file, data_only=False), data, note)
        yield from _Sheet(file, sheet, _merged_downwards(archive, sheet), note).records()
    except TuneryError:
        raise
    except Exception as error:  # a damaged workbook fails in zip, XML or any of openpyxl's classes
        message = f"The xlsx file is damaged ({brief(str(error))}). Save it again, or as CSV."
        raise TuneryError(message, code="unreadable_file") from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    if "xl/workbook.xml" not in archive.namelist():
        raise TuneryError(
            "The file is a zip archive or a document, but not an xlsx workbook. Upload the data "
            "file inside it, or save it as xlsx, CSV or plain text.",
            code="unsupported_format",
        )
    # zipfile never unpacks more than a member declares, so the declared sizes can be trusted.
    packed = sum(member.compress_size for member in archive.infolist())
    unpacked = sum(member.file_size for member in archive.infolist())
    if fault := limits.unpacking_fault(packed, unpacked, limits.MAX_WORKBOOK_BYTES):
        raise TuneryError(f"{fault} Save the sheet as CSV.", code="file_too_large")


def _load(file: IO[bytes], data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it drops
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers declare too few rows, and openpyxl would stop there
    for line, cells in enumerate(sheet.iter_rows(), 1):
        if line > _MAX_SHEET_ROWS:
            raise ValueError(f"more than {_MAX_SHEET_ROWS:,} rows")
        yield line, cells


def _choose_sheet(book: Any, data: DataSpec, note: Callable[[str], None]) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if data.sheet is not None:
        if data.sheet in sheets:
            return sheets[data.sheet]
        message = f"There is no sheet '{data.sheet}'.{did_you_mean(data.sheet, sheets)}"
        raise TuneryError(
            f"{message} Sheets found: {listed(sheets)}.", code="unknown_sheet", param="data.sheet"
        )
    tops = {title: top for title, sheet in sheets.items() if (top := _first_records(sheet))}
    titles = [title for title in tops if sheets[title].sheet_state == "visible"] or list(tops)
    titles = [title for title in titles if _has_known_header(tops[title], data)] or titles
    if len(titles) > 1:
        message = f"The workbook has several sheets: {listed(titles)}. Set data.sheet to one."
        raise TuneryError(message, code="ambiguous_file", param="data.sheet")
    if others := [title for title in tops if title not in titles]:
        note(
            f"The sheet '{titles[0]}' is read, and not {listed(others)}. data.sheet names another."
        )
    return sheets[titles[0]] if titles else book.worksheets[0]


def _first_records(sheet: Any) -> list[TableRow]:
    records = (
        TableRow(line, ["" if cell.value is None else str(cell.value) for cell in cells])
        for line, cells in _rows(sheet)
    )
    return list(islice((record for record in records if record.filled), table.SAMPLE_RECORDS))


def _has_known_header(records: list[TableRow], data: DataSpec) -> bool:
    expected = table.expected_names(data)
    header = records[table.find_header(records, expected)]
    known = table.count_expected(header, expected)
    is_heading = len(header.filled) == 1 and names.fold(header.filled[0]) == "instructions"
    return known > 0 and table.could_be_header(header) and not is_heading


def _merged_downwards(archive: zipfile.ZipFile, sheet: Any) -> dict[tuple[int, int], int]:
    """Returns the last row of each merged range, keyed by its first row and column index.

    A streaming openpyxl sheet does not report these, and they follow the cells in the XML.
    """
    from openpyxl.utils import column_index_from_string

    merged, text = {}, b""
    with archive.open(sheet._worksheet_path) as xml:
        while chunk := xml.read(limits.MIB):
            text = text[-64:] + chunk
            for column, first, last in _MERGED.findall(text):
                merged[int(first), column_index_from_string(column.decode()) - 1] = int(last)
    return merged


class _Sheet:
    def __init__(
        self,
        file: IO[bytes],
        sheet: Any,
        merged: dict[tuple[int, int], int],
        note: Callable[[str], None],
    ) -> None:
        self._file = file
        self._sheet = sheet
        self._merged = merged
        self._note = note
        self._unknown_formats: set[str] = set()
        self._results: Iterator[tuple[int, Any]] | None = None
        self._carried: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text

    def records(self) -> Iterator[TableRow | BadRow]:
        for line, cells in _rows(self._sheet):
            try:
                if any(cell.data_type == "f" for cell in cells):
                    cells = self._calculated(line, cells)
                yield TableRow(line, self._with_merged(line, [self._text(cell) for cell in cells]))
            except ParseError as error:
                yield BadRow(line, str(error))

    def _calculated(self, line: int, cells: Any) -> Any:
        """Returns a row's cells with each formula replaced by its saved result.

        Raises for a formula without one, which would otherwise look like an empty cell.
        """
        if self._results is None:
            self._results = _rows(_load(self._file, data_only=True)[self._sheet.title])
        results = next(row for number, row in self._results if number == line)
        for cell, result in zip(cells, results, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type != "str":
                raise ParseError(
                    f"Cell {cell.coordinate} is a formula with no saved result. Open the workbook "
                    "and save it, or store the cell as text."
                )
        return results

    def _text(self, cell: Any) -> str:
        value = cell.value
        if value is None:
            return ""
        if cell.data_type == "e":
            raise ParseError(
                f"Cell {cell.coordinate} shows the error {value}. Correct or clear it."
            )
        if isinstance(value, str):
            text = _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
            return text.replace("\r\n", "\n").replace("\r", "\n")
        try:
            return cell_formats.shown(value, cell.number_format)
        except cell_formats.UnknownFormat:
            if cell.number_format not in self._unknown_formats:
                self._unknown_formats.add(cell.number_format)
                self._note(
                    f"The format {brief(cell.number_format)} is not applied: {cell.coordinate} is "
                    f"read as {cell_formats.plain(value)}. Store such cells as text to keep it."
                )
            return cell_formats.plain(value)

    def _with_merged(self, line: int, texts: list[str]) -> list[str]:
        """Copies the text of a cell that is merged over several rows into each of those rows."""
        self._carried = {i: held for i, held in self._carried.items() if held[0] >= line}
        if any(texts):
            for index, (_, text) in self._carried.items():
                texts += [""] * (index + 1 - len(texts))
                texts[index] = text
        for index, text in enumerate(texts):
            if (line, index) in self._merged:
                self._carried[index] = self._merged[line, index], text
        return texts
