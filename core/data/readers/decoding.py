"""Decodes a file's bytes to text with `\n` line ends. A code page is never guessed."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from core.data import limits
from core.data.readers.packing import open_bytes
from core.errors import TuneryError

_UNDECODED = re.compile("[\ud800-\udfff]")  # what Python's error handlers leave for bad bytes
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gbk", "cp932", "cp949", "big5", "mac_roman")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None  # None: nothing declares one, and UTF-8 is assumed

    def open(self) -> TextIO:
        encoding = self.encoding or "utf-8"
        errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(open_bytes(self.path), encoding, errors)

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            chunks = iter(lambda: stream.readline(limits.MAX_ROW_CHARACTERS + 1), "")
            for number, line in enumerate(chunks, 1):
                if len(line) > limits.MAX_ROW_CHARACTERS:
                    raise TuneryError(f"Line {number}: {limits.TOO_LONG}", code="row_too_long")
                yield line

    def fault(self, text: str, line: int) -> str | None:
        """Returns an error message if `text`, which starts at `line`, has undecodable bytes.

        If no encoding was declared it raises instead, as the whole file may be in a code page.
        """
        if text.isascii() or not (undecoded := _UNDECODED.search(text)):
            return None
        if self.encoding is None:
            raise _not_utf8(text, undecoded.start(), line)
        encoding = self.encoding.removesuffix("-sig")
        return f"The row has bytes that are not {encoding}. Retype it, or correct data.encoding."


def text_file(path: Path, start: bytes, given: str | None, note: Callable[[str], None]) -> TextFile:
    """Chooses a file's encoding from its first bytes (`start`) and `data.encoding` (`given`)."""
    found, named = json.detect_encoding(start), _codec_name(given) if given else None
    if found in ("utf-8-sig", "utf-16", "utf-32"):  # a byte-order mark leaves no doubt
        encoding: str = found
    elif named in ("utf-16", "utf-32"):  # these codecs refuse a file without a mark
        encoding = found if found.startswith(named) else f"{named}-le"
    elif named:
        encoding = "utf-8" if _is_utf8_beyond_ascii(path) else named
    elif found == "utf-8":
        return TextFile(path, None)
    else:
        encoding = found
    if named and not encoding.startswith(named):
        note(f"The file is {encoding.removesuffix('-sig')}, so data.encoding is not applied.")
    elif encoding not in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        note(f"The file is read as {encoding}. Check the accents in the preview.")
    return TextFile(path, encoding)


def _codec_name(given: str) -> str:
    try:
        "a".encode(given, "surrogateescape")  # refuses zlib and idna, which are not for files
        if "escape" in (name := codecs.lookup(given).name):
            raise LookupError(name)
    except (LookupError, ValueError):
        message = f"'{given}' is not a known encoding. Use a name such as {', '.join(_CODE_PAGES)}."
        raise TuneryError(message, code="unknown_encoding", param="data.encoding") from None
    return name


def _is_utf8_beyond_ascii(path: Path) -> bool:
    """Whether the file is valid UTF-8 and has non-ASCII characters.

    Such a file overrides `data.encoding`: that one setting applies to both of a job's files, and a
    code page would garble UTF-8 without an error.
    """
    with io.TextIOWrapper(open_bytes(path), "utf-8") as stream:
        try:
            return sum(not text.isascii() for text in iter(lambda: stream.read(limits.MIB), "")) > 0
        except UnicodeDecodeError:
            return False


def _not_utf8(text: str, at: int, line: int) -> TuneryError:
    line += text.count("\n", 0, at)
    excerpt = text[max(at - 12, text.rfind("\n", 0, at) + 1) : at + 40].partition("\n")[0]
    raw = excerpt.encode("utf-8", "surrogateescape")
    readings = "; ".join(f"{page}: {raw.decode(page, 'ignore')!r}" for page in _CODE_PAGES)
    return TuneryError(
        f"Line {line} is not UTF-8. Save the file as UTF-8, or set data.encoding to the code page "
        f"that reads it right ({readings}). If it is UTF-8 with damaged rows, set data.encoding to "
        "utf-8, and they count as bad rows.",
        code="unknown_encoding",
        param="data.encoding",
    )
