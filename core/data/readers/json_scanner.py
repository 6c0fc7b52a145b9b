"""Takes JSON values one at a time from a stream of any length, counting lines.

The standard decoder works on a sliding window. Unlike an event parser such as ijson, it keeps C
speed, knows each value's line, and can go on after a broken one.
"""

import json
import re
from typing import Any, TextIO

from core.data import limits
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import DECODER

_CHUNK = 1 << 16
_LOOKAHEAD = 256  # longer than any token that the window's end could cut into a wrong one
_SPACE = re.compile(r"[\s\ufeff\x1a\x1e]*")  # joined files keep their BOMs and end-of-file marks
_INDENT = re.compile(r"[ \t]*")


class TooLong(ParseError):
    def __init__(self) -> None:
        super().__init__(limits.TOO_LONG)


class Scanner:
    def __init__(self, stream: TextIO) -> None:
        self.line = 1
        self._stream = stream
        self._window = "\n"  # so that the first line starts as the others do
        self._at = 1
        self._ended = False

    def ahead(self, count: int = _LOOKAHEAD) -> str:
        while len(self._window) - self._at < count and self._extend():
            pass
        return self._window[self._at : self._at + count]

    def advance(self, count: int) -> None:
        self.line += self._window.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """Skips white space and returns the next character, or nothing at the end."""
        while True:
            start, at = self._at, _end_of(_SPACE, self._window, self._at)
            self.advance(at - start)
            if at < len(self._window):
                return self._window[at]
            if not self._extend():
                return ""

    def decode(self) -> tuple[Any, str]:
        """Returns the next value and its source text, without consuming it. `advance` does that."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._window, self._at)
                if self._ended or end + _LOOKAHEAD <= len(self._window):
                    if end - self._at > limits.MAX_ROW_CHARACTERS:
                        raise TooLong
                    return value, self._window[self._at : end]
            except json.JSONDecodeError as error:
                near_end = error.pos + _LOOKAHEAD > len(self._window)
                if self._ended or not (near_end or error.msg.startswith("Unterminated")):
                    raise ParseError(self._describe(error)) from None
            except RecursionError:
                raise ParseError(limits.TOO_DEEP) from None
            except ValueError:
                raise ParseError("The row has a number with too many digits. Quote it.") from None
            if len(self._window) - self._at > limits.MAX_ROW_CHARACTERS + _LOOKAHEAD:
                raise TooLong
            self._extend()

    def matches_after(self, pattern: re.Pattern[str], offset: int) -> bool:
        return pattern.match(self._window, self._at + offset) is not None

    def indent(self) -> int | None:
        """Returns the next value's indentation, or None if it is not the first on its line."""
        before = self._window[max(0, self._at - _LOOKAHEAD) : self._at]
        _, newline, prefix = before.rpartition("\n")
        return len(prefix) if newline and not prefix.strip("\ufeff \t") else None

    def skip_line(self) -> str:
        """Skips the rest of the line, and returns its last character that is not a space."""
        last = ""
        while True:
            end = self._window.find("\n", self._at)
            rest = self._window[self._at : end + 1 if end >= 0 else None]
            last = rest.rstrip()[-1:] or last
            self.advance(len(rest))
            if end >= 0 or not self._extend():
                return last

    def skip_block(self, indent: int) -> None:
        """Skips the remaining lines of a pretty-printed value that opened at `indent`."""
        while start := self.ahead():
            depth = _end_of(_INDENT, start, 0)
            first = start[depth : depth + 1]
            if (first == "{" and depth <= indent) or (first == "]" and depth < indent):
                return
            if first == "}" and depth <= indent:
                self.advance(depth + 1)
                return
            self.skip_line()

    def _extend(self) -> bool:
        """Reads more of the stream, and returns False at its end.

        It doubles the unread part of the window, so that a long value costs linear time.
        """
        kept = min(self._at, _LOOKAHEAD)
        chunk = "" if self._ended else self._stream.read(max(_CHUNK, len(self._window) - self._at))
        self._window, self._at = self._window[self._at - kept :] + chunk, kept
        self._ended = not chunk
        return bool(chunk)

    def _describe(self, error: json.JSONDecodeError) -> str:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if cause == "Invalid control character":
            return (
                f"The row is not valid JSON: a string is still open at a line break or tab after "
                f"{brief(self._window[max(self._at, error.pos - 30) : error.pos])}. "
                "Close its quote, or write the character as \\n or \\t."
            )
        before = self._window[max(self._at, error.pos - _LOOKAHEAD) : error.pos].rstrip()
        if before.endswith(",") and self._window[error.pos : error.pos + 1] in ("}", "]"):
            cause = "a comma stands before a closing bracket"
        near = self._window[max(self._at, error.pos - 25) : error.pos + 25]
        return f"The row is not valid JSON: {cause}, near {brief(near)}. Correct or remove it."


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
