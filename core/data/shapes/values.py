"""Single values of a row: text, emptiness and good/bad labels."""

import json
from typing import Any

from core.data.shapes.faults import ParseError, brief

_GOOD = ("true", "1", "1.0", "+1", "yes", "good", "desirable", "👍")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "👎")
_LABELS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {}


def as_text(value: Any, what: str) -> str:
    """Returns text unchanged, and a number or a boolean as typed. Raises for a list or object."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        raise ParseError(f"{what} must be text, but is {brief(value)}.")
    return written(value)


def written(value: Any) -> str:
    """Returns any value as text: lists and objects as JSON, and null as ""."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def as_label(value: Any) -> bool | None:
    """Returns True for a good label, False for a bad one, and None for any other value."""
    return _LABELS.get(str(value).strip().lower())
