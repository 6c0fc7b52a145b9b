"""JSON decoding whose results are safe for every later stage, for files and for cells alike."""

import ast
import json
import math
import re
from collections import Counter
from typing import Any, Self

from core.data import limits
from core.data.shapes.faults import ParseError, brief

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_LONGEST_PYTHON_LITERAL = 1_000_000  # Python's parser takes some 100 bytes for each character


class _SpelledFloat(float):
    """A number that stays `19.90` when it is used as text."""

    spelling: str

    def spelled(self, spelling: str) -> Self:
        self.spelling = spelling
        return self

    def __str__(self) -> str:
        return self.spelling


def _float(spelling: str) -> float | str:
    number = float(spelling)
    if not math.isfinite(number):
        return spelling
    return number if repr(number) == spelling else _SpelledFloat(number).spelled(spelling)


def _constant(spelling: str) -> str | None:
    return None if spelling == "NaN" else spelling  # pandas writes NaN for a missing value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ParseError(f"The key {brief(key)} appears twice in one object. Keep one of them.")
    return members


DECODER = json.JSONDecoder(parse_float=_float, parse_constant=_constant, object_pairs_hook=_object)


def check_decoded(value: Any, source: str) -> None:
    """Raises if a decoded value is too deep or has a lone surrogate, which would crash later.

    Its JSON text, `source`, shows cheaply whether the value needs checking at all.
    """
    if source.count("{") + source.count("[") > limits.MAX_NESTING and limits.is_too_deep(value):
        raise ParseError(limits.TOO_DEEP)
    if _SURROGATE_ESCAPE.search(source):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise ParseError(
                f"The text holds half of a character ({half}), as a cut emoji leaves. Remove it."
            ) from None


def decoded(value: Any, what: str) -> Any:
    """Parses a string as JSON, or as the Python literal that pandas writes.

    A value that is not a string is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    try:
        structure = DECODER.decode(value)
    except RecursionError:
        raise ParseError(limits.TOO_DEEP) from None
    except ValueError as error:
        as_json = _python_literal_as_json(value)
        if as_json is None:
            raise ParseError(
                f"{what} must be valid JSON, but is {brief(value)}: {error}."
            ) from None
        structure, value = DECODER.decode(as_json), as_json
    check_decoded(structure, value)
    return structure


def _python_literal_as_json(text: str) -> str | None:
    if len(text) > _LONGEST_PYTHON_LITERAL or not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.dumps(ast.literal_eval(text.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
