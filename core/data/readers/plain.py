"""Plain text, as sections of one document or as one document a line."""

from collections.abc import Iterator

from core.data.example import BadRow, Row
from core.data.readers.decoding import TextFile

# Long enough to fill a context, and short enough that a book has sections to hold out.
SECTION_CHARACTERS = 32_000


def read_sections(file: TextFile) -> Iterator[Row | BadRow]:
    """Yields the file in consecutive sections. Blank sections and trailing space are dropped."""
    line, text = 1, ""
    with file.open() as stream:
        while text := text + stream.read(SECTION_CHARACTERS + 1 - len(text)):
            cut = _section_end(text)
            section, text = text[:cut], text[cut:]
            if not section.isspace():
                yield _row(file, line, section if text else section.rstrip())
            line += section.count("\n")


def read_lines(file: TextFile) -> Iterator[Row | BadRow]:
    for line, text in enumerate(file.lines(), 1):
        if not text.isspace():
            yield _row(file, line, text.removesuffix("\n"))


def _section_end(text: str) -> int:
    if len(text) <= SECTION_CHARACTERS:
        return len(text)
    for boundary in ("\n\n", "\n", " "):
        at = text.rfind(boundary, SECTION_CHARACTERS // 2, SECTION_CHARACTERS)
        if at >= 0:
            return at + len(boundary)
    return SECTION_CHARACTERS


def _row(file: TextFile, line: int, text: str) -> Row | BadRow:
    fault = file.fault(text, line)
    return BadRow(line, fault) if fault else Row(line, {"text": text})
