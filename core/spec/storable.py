"""Refuses the parts of a request that could not be stored."""

from typing import Any

from core.spec.base import invalid

MAX_NESTING = 32


def check_storable(value: Any, path: tuple[str, ...] = ()) -> None:
    """Refuses values that JSON parsers accept but SQL or JSON writers do not, such as NUL."""
    if len(path) > MAX_NESTING:
        raise invalid(path[0], f"Nested more than {MAX_NESTING} deep. Flatten it.")
    if isinstance(value, dict):
        for key, item in value.items():
            check_storable(key, path)
            check_storable(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_storable(item, (*path, str(index)))
    elif isinstance(value, float) and value - value != 0:
        raise invalid(".".join(path), "Give a finite number.")
    elif isinstance(value, str) and ("\0" in value or not _is_unicode(value)):
        raise invalid(".".join(path), "Holds a NUL or half of a surrogate pair. Remove it.")


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
