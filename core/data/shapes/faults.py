"""The error for a row that cannot be parsed, and helpers that quote its values in messages."""

import reprlib
from collections.abc import Iterable
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2
_MOST_NAMES = 30


class ParseError(Exception):
    """Raised where a row proves unusable. Its message becomes the reason of a `BadRow`."""


def brief(value: Any) -> str:
    """Returns a value's repr, shortened to fit in a message."""
    return _BRIEF.repr(value)


def listed(names: Iterable[str]) -> str:
    """Returns the names quoted and joined with commas, shortened if there are many."""
    shown = [brief(name) for name in names]
    more = f" and {len(shown) - _MOST_NAMES} more" if len(shown) > _MOST_NAMES else ""
    return ", ".join(shown[:_MOST_NAMES]) + more or "none"
