"""From bytes to text with `\\n` line ends. A code page is never guessed."""

import codecs
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from core.data import limits
from core.data.readers.packing import open_bytes
from core.errors import TuneryError

# Stands before bytes that did not decode. Decoded text never holds a lone surrogate.
_UNDECODED = "\ud800"
_MARKING = "tunery.mark_undecoded"
_MARKS = (  # UTF-32 first: its little-endian mark starts like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "gbk", "cp932", "cp949", "big5", "mac_roman")


def _mark_undecoded(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    escaped = "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end])
    return _UNDECODED + escaped, error.end


codecs.register_error(_MARKING, _mark_undecoded)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None  # None: nothing declares one, and UTF-8 is assumed

    def open(self) -> TextIO:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding or "utf-8", _MARKING)

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            chunks = iter(lambda: stream.readline(limits.MAX_ROW_CHARACTERS + 1), "")
            for number, line in enumerate(chunks, 1):
                if len(line) > limits.MAX_ROW_CHARACTERS:
                    raise TuneryError(f"Line {number}: {limits.TOO_LONG}", code="row_too_long")
                yield line

    def fault(self, text: str, line: int) -> str | None:
        """Why `text`, which starts at `line`, is damaged. Raises if it may be a code page."""
        if _UNDECODED not in text:
            return None
        if self.encoding is None:
            raise _not_utf8(text, line)
        encoding = self.encoding.removesuffix("-sig")
        return f"The row has bytes that are not {encoding}. Retype it, or correct data.encoding."


def text_file(path: Path, start: bytes, given: str | None, note: Callable[[str], None]) -> TextFile:
    """`start` is the file's first bytes, and `given` is `data.encoding`."""
    given = given and _codec_name(given)
    evident = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if not evident and given in (None, "utf-16") and (evident := _unmarked_utf16(start)):
        note(f"The file has no byte-order mark, and is read as {evident}.")
    if not evident and given in ("utf-16", "utf-32"):
        evident = f"{given}-le"  # Python's plain codecs refuse a stream without a mark
    if given and not given.startswith("utf"):
        # One option serves both files, and UTF-8 read as a code page is garbled without an error.
        evident = evident or ("utf-8" if _is_utf8_beyond_ascii(path) else None)
        if evident:
            note(f"The file is {evident.removesuffix('-sig')}, so data.encoding is not applied.")
        else:
            note(f"The file is read as {given}. Check the accents in the preview.")
    return TextFile(path, evident or given)


def _codec_name(given: str) -> str:
    try:
        "a".encode(given)  # refuses codecs such as zlib, which are not for text
        b"\xff\xfe".decode(given, _MARKING)
        name = codecs.lookup(given).name
        if "escape" in name or name == "utf-7":  # these can spell lone surrogates
            raise LookupError(name)
    except (LookupError, ValueError):
        message = f"'{given}' is not a known encoding. Use a name such as {', '.join(_CODE_PAGES)}."
        raise TuneryError(message, code="unknown_encoding", param="data.encoding") from None
    return name


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(4, len(start) // 20) or 10 * min(even, odd) > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _is_utf8_beyond_ascii(path: Path) -> bool:
    decoder, beyond_ascii = codecs.getincrementaldecoder("utf-8")(), False
    with open_bytes(path) as stream:
        try:
            while chunk := stream.read(limits.MIB):
                beyond_ascii |= not decoder.decode(chunk).isascii()
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return beyond_ascii


def _not_utf8(text: str, line: int) -> TuneryError:
    at = text.index(_UNDECODED)
    line += text.count("\n", 0, at)
    excerpt = text[max(at - 12, text.rfind("\n", 0, at) + 1) : at + 40].partition("\n")[0]
    raw = excerpt.replace(_UNDECODED, "").encode("utf-8", "surrogateescape")
    readings = "; ".join(f"{page}: {raw.decode(page, 'ignore')!r}" for page in _CODE_PAGES)
    return TuneryError(
        f"Line {line} is not UTF-8. Save the file as UTF-8, or set data.encoding to the code page "
        f"that reads it right ({readings}). If it is UTF-8 with damaged rows, set data.encoding to "
        "utf-8, and they count as bad rows.",
        code="unknown_encoding",
        param="data.encoding",
    )
