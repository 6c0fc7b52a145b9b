"""Finding the final answer that a text marks with `\\boxed{}` or `####`."""

import re
from collections import deque
from dataclasses import dataclass

MAX_CHARACTERS = 1000  # of a final answer
MOST_BOXES = 20  # that are joined into one answer

# "#### 2. Add them up" and "#### Step 2" are Markdown headings.
_MARKER = re.compile(
    r"\\(?:boxed|fbox) *+\{"
    r"|(?<!#)####(?!#)\s*+(?=\S)(?![*_]*+\d++[.)] +\w|[^\n\d\\]{0,40}?[^\W\d_]{3}(?!t?\())"
)
# The box of "\boxed{2}x + 1" holds only a part of the answer.
_GOES_ON = re.compile(
    r" ?[-+*/^] ?(?:[\d({]|\\(?!text|math)[a-z]|[a-z]\b)|(?![mgs])[a-z]\b| ?\\(?:pi|sqrt)"
)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[,;() ]|\\q?quad|\\text\{|\}|\band\b|\bor\b|\b\w ?=)*+")


@dataclass(frozen=True)
class Marked:
    """What a marker holds: the inside of the box, or the rest of the line after `####`."""

    text: str  # empty if the box holds no whole answer, or one over MAX_CHARACTERS long
    is_boxed: bool
    after: str = ""


def last_marked(text: str) -> Marked | None:
    """Returns the last marked answer. Boxes side by side are one answer: a list of them all."""
    markers = deque(_MARKER.finditer(text), maxlen=MOST_BOXES)
    if not markers:
        return None
    last = markers.pop()
    if not last[0].endswith("{"):
        line, _, after = text[last.end() :].partition("\n")
        return Marked(line.strip() if len(line) <= MAX_CHARACTERS else "", False, after)
    end = _closing_brace(text, last.end())
    if end is None or _GOES_ON.match(text, end + 1):
        return Marked("", True)
    boxes, start = [text[last.end() : end].strip()], last.start()
    for earlier in reversed(markers):
        closed = _closing_brace(text, earlier.end()) if earlier[0].endswith("{") else None
        if closed is None or closed > start or "\n\n" in text[closed:start]:
            break
        if not _BETWEEN_BOXES.fullmatch(text, closed + 1, start):
            break
        boxes.insert(0, text[earlier.end() : closed].strip())
        start = earlier.start()
    return Marked(", ".join(dict.fromkeys(boxes)), True, text[end + 1 :])


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + MAX_CHARACTERS]):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return start + brace.start()
    return None
