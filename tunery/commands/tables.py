"""Tables. On a terminal they fit its width; in a pipe every cell is whole."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from tunery.commands.output import Styled, is_terminal, safe, say, styled

GAP = "  "
LEAST_WIDTH = 24
# These columns are shortened in the middle, because sweep and folder names differ at the end.
_SHORTENED = ("NAME", "MODEL")


def table(header: list[str], rows: Iterable[Sequence[Any]], spare: Sequence[str] = ()) -> None:
    """Prints a table. A narrow terminal drops `spare` columns in order, and wraps the last one."""
    lines: list[list[str]] = [[styled(name, bold=True) for name in header]] if header else []
    lines += [[_cell(value) for value in row] for row in rows]
    widths = dict(enumerate(max(map(_width, column)) for column in zip(*lines, strict=True)))
    if widths and is_terminal(sys.stdout):
        widths = _fitted(widths, header, spare)
    for line in lines:
        *first, (last, room) = (
            (_shortened(line[at], most) if header and header[at] in _SHORTENED else line[at], most)
            for at, most in widths.items()
        )
        start = "".join(text + " " * (most - _width(text)) + GAP for text, most in first)
        for piece in _wrapped(last, room):
            say(Styled((start + piece).rstrip()))
            start = " " * _width(start)


def fields(rows: dict[str, Any]) -> None:
    table([], [[styled(name, bold=True), value] for name, value in rows.items() if value])


def _fitted(widths: dict[int, int], header: list[str], spare: Sequence[str]) -> dict[int, int]:
    loose = {at for at, name in enumerate(header) if name in _SHORTENED} | {max(widths)}
    fitted = {at: min(most, LEAST_WIDTH) if at in loose else most for at, most in widths.items()}
    room = shutil.get_terminal_size().columns + len(GAP)

    def left() -> int:
        return room - sum(most + len(GAP) for most in fitted.values())

    for name in spare:
        if left() < 0:
            del fitted[header.index(name)]
    for at in fitted:
        fitted[at] = min(widths[at], fitted[at] + max(left(), 0))
    return fitted


def _cell(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    return safe(value if isinstance(value, str) else str(value))


def _width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(re.sub("\x1b\\[[0-9;]*m", "", text))


def _shortened(text: str, most: int) -> str:
    kept, short = most, text
    while _width(short) > most:
        kept -= 1
        short = f"{text[: kept // 3]}…{text[len(text) - (kept - kept // 3) :]}"
    return short


def _wrapped(text: str, most: int) -> list[str]:
    """Wraps text at spaces only, so that a path or a URL stays whole and can be copied."""
    if _width(text) <= most:
        return [text]
    return textwrap.wrap(text, most, break_long_words=False, break_on_hyphens=False) or [""]
