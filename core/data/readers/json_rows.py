"""JSONL, JSON arrays, pretty-printed objects one after another, and a wrapped list of rows."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from core.data.example import BadRow, Row
from core.data.readers.decoding import TextFile
from core.data.readers.json_scanner import Scanner, TooLong
from core.data.shapes import names
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import check_decoded
from core.data.shapes.turns import is_conversation, is_turn
from core.errors import TuneryError

_REMARKS = ("//", "#", "```")
_OPENING = re.compile(
    r"""\{\s*(["'“}]|\w+\s*:|\Z)|\[\s*([{]|\[\s*[{"]|\]\s*\Z|\Z|"[^\n]*"\s*[,\]])"""
)
_JSON_LINE = re.compile(r"""[\[\]{},\s]+$|"[^"]*"\s*:|\[?\{\s*["'].*[}\]],?$""")
_ROW_END = re.compile(r"""[ \t]*(\n|\Z|[{\]\ufeff\x1a]|//|,\s*(?!\s|"[^"\n]*"\s*:))""")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_LIST_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from|content|value)"')
_USUAL_WRAPPERS = ("data", "rows", "examples", "items", "records", "train")


def looks_like_json(head: str) -> bool:
    """Whether a file's start looks like JSON, even broken JSON, which must never pass as text."""
    lines = [line.strip() for line in head.split("\n", 200)[:200]]
    lines = [line for line in lines if line and not line.startswith(_REMARKS)]
    if _OPENING.match("\n".join(lines[:5])):
        return True
    return 2 * sum(_JSON_LINE.match(line) is not None for line in lines) >= max(len(lines), 1)


def read_json(file: TextFile, note: Callable[[str], None]) -> Iterator[Row | BadRow]:
    with file.open() as stream:
        yield from _Reader(file, Scanner(stream), note).rows()


class _Reader:
    def __init__(self, file: TextFile, scanner: Scanner, note: Callable[[str], None]) -> None:
        self._file = file
        self._scanner = scanner
        self._note = note
        self._has_noted_remarks = False
        self._row_type: type | None = None  # of the first row
        self._one_per_line = False

    def rows(self) -> Iterator[Row | BadRow]:
        if self._next() == "{" and (key := _wrapped_key(self._file)) is not None:
            yield from self._wrapped(key)
        holds_lists = None
        while first := self._next():
            if holds_lists is None and first in "[{":
                holds_lists = first == "[" and not self._is_at_conversation()
            if first == "[" and holds_lists:
                yield from self._list()
            else:
                yield from self._record(in_list=False)

    def _next(self) -> str:
        """Returns the next value's first character, skipping commas, comments and code fences."""
        scanner = self._scanner
        while (first := scanner.peek()) and first in ",/#`":
            if first == ",":
                scanner.advance(1)
                continue
            if not scanner.ahead(3).startswith(_REMARKS):
                break
            if not self._has_noted_remarks:
                self._has_noted_remarks = True
                self._note(f"Comments and code fences are skipped, first at line {scanner.line}.")
            scanner.skip_line()
        return first

    def _is_at_conversation(self) -> bool:
        """Whether the list ahead is one conversation, and not a list of rows."""
        if not _LIST_OF_TURNS.match(self._scanner.ahead()):
            return False
        try:
            return is_conversation(self._scanner.decode()[0])
        except TooLong:
            return False
        except ParseError:
            return '"role"' in self._scanner.ahead()

    def _list(self) -> Iterator[Row | BadRow]:
        self._scanner.advance(1)
        row: Row | BadRow | None = None
        while (first := self._next()) not in ("]", ""):
            for row in self._record(in_list=True):
                yield row
        if first:
            self._scanner.advance(1)
        elif not isinstance(row, BadRow):
            reason = "The file is cut short: its list has no closing ]. Save it again."
            yield BadRow(self._scanner.line, reason)

    def _wrapped(self, key: str) -> Iterator[Row | BadRow]:
        self._note(f"The rows are read from the list under {brief(key)}.")
        for member in _members(self._scanner):
            if member == key:
                yield from self._list()
            elif _LIST_OF_OBJECTS.match(self._scanner.ahead()):
                raise TuneryError(
                    f"The file has lists of rows under both {brief(key)} and {brief(member)}. "
                    "Save each list as its own file.",
                    code="ambiguous_file",
                )
            else:
                _pass_value(self._scanner)

    def _record(self, in_list: bool) -> Iterator[Row | BadRow]:
        scanner, line = self._scanner, self._scanner.line
        try:
            value, source = scanner.decode()
            if not scanner.matches_after(_ROW_END, len(source)):
                raise ParseError(
                    f"The row is not valid JSON: more follows its end, at {brief(source[-30:])}. "
                    "Check its brackets and quotes."
                )
        except ParseError as error:
            yield from self._broken(str(error), in_list)
            return
        scanner.advance(len(source))
        self._one_per_line = scanner.line == line
        try:
            if fault := self._file.fault(source, line):
                raise ParseError(fault)
            check_decoded(value, source)
            yield Row(line, self._fields(value, in_list))
        except ParseError as error:
            yield BadRow(line, str(error))

    def _broken(self, reason: str, in_list: bool) -> Iterator[BadRow]:
        scanner, indent = self._scanner, self._scanner.indent()
        if in_list and indent is None:
            raise TuneryError(
                f"Line {scanner.line}: {reason} The rows after it cannot be found, because they "
                "do not start on lines of their own.",
                code="invalid_json",
            )
        # In some code pages a letter's second byte is a backslash, which breaks the JSON.
        damage = self._file.fault(scanner.ahead(4096).partition("\n")[0], scanner.line)
        yield BadRow(scanner.line, damage or reason)
        opens = scanner.peek() in ("{", "[")
        if scanner.skip_line() in ("{", "[", ",") and opens and not self._one_per_line:
            scanner.skip_block(indent or 0)

    def _fields(self, value: Any, in_list: bool) -> dict[str, Any]:
        if isinstance(value, dict):
            self._row_type = self._row_type or dict
            return value
        if is_conversation(value):
            return {"messages": value}
        if isinstance(value, str) and in_list and self._row_type is not dict:
            return {"text": value}
        raise ParseError(f'A row must be an object such as {{"prompt": …}}, but is {brief(value)}.')


def _members(scanner: Scanner) -> Iterator[str]:
    """Yields the keys of the object ahead. The caller must consume each key's value."""
    scanner.advance(1)
    while (first := scanner.peek()) not in ("}", ""):
        if first == ",":
            scanner.advance(1)
            continue
        key = _pass_value(scanner)
        if not isinstance(key, str) or scanner.peek() != ":":
            message = f"Line {scanner.line} is not valid JSON: a key and a colon must come next."
            raise TuneryError(message, code="invalid_json")
        scanner.advance(1)
        scanner.peek()
        yield key
    scanner.advance(len(first))


def _pass_value(scanner: Scanner) -> Any:
    try:
        value, source = scanner.decode()
    except ParseError as error:
        raise TuneryError(f"Line {scanner.line}: {error}", code="invalid_json") from None
    scanner.advance(len(source))
    return value


def _wrapped_key(file: TextFile) -> str | None:
    """Returns the key of the list of rows, if the file is one object around such a list."""
    with file.open() as stream:
        scanner = _at_first_object(Scanner(stream))
        is_broken = False
        try:
            value, source = scanner.decode()
            scanner.advance(len(source))
            if scanner.peek() not in ("", "`"):
                return None
            _refuse_columns(value)
        except ParseError as error:
            is_broken = not isinstance(error, TooLong)
    with file.open() as stream:
        key = _first_list_of_rows(_at_first_object(Scanner(stream)))
    return None if is_broken and key not in _USUAL_WRAPPERS else key


def _at_first_object(scanner: Scanner) -> Scanner:
    while scanner.peek() not in ("{", ""):
        scanner.skip_line()
    return scanner


def _first_list_of_rows(scanner: Scanner) -> str | None:
    try:
        for key in _members(scanner):
            if _LIST_OF_OBJECTS.match(scanner.ahead()):
                scanner.advance(1)
                scanner.peek()
                is_usual = key in _USUAL_WRAPPERS
                is_row = not is_usual and is_turn(_pass_value(scanner))
                return None if is_row or names.fold(key) in names.SYNONYMS["tools"] else key
            _pass_value(scanner)
            if names.fold(key) in names.SYNONYMS["prompt"]:
                break
    except TuneryError:
        pass  # not a wrapper; reading it as a row reports the fault with its line
    return None


def _refuse_columns(value: dict[str, Any]) -> None:
    """Raises if the object is a table saved by column, which is pandas' default.

    It would otherwise be read as a single row.
    """
    if value and all(isinstance(cells, dict) and "0" in cells for cells in value.values()):
        raise TuneryError(
            "The file holds a table column by column. Save it row by row: in pandas, "
            'to_json(orient="records", lines=True).',
            code="unreadable_file",
        )
