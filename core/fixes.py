"""Settings that an error or a warning proposes, as data for a form or a command line.

Join a proposal to a message with `+`. An f-string would keep the text and lose the setting:

    "To train by epochs, set " + propose("training.max_steps", None) + "."
"""

import json
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, JsonValue


class Fix(BaseModel, use_attribute_docstrings=True):
    """A setting that a message proposes."""

    field: str
    """The field of the spec, such as `data.on_bad_row`."""
    value: JsonValue
    """The value to give it."""
    quote: str
    """The words of the message that propose it, which a client may replace with its own."""


class Proposal(str):
    """A string that carries the fixes it proposes, and keeps them when `+` adds more text."""

    fixes: tuple[Fix, ...]

    def __new__(cls, text: str, fixes: Iterable[Fix] = ()) -> Self:
        made = super().__new__(cls, text)
        made.fixes = tuple(fixes)
        return made

    def __add__(self, after: str) -> "Proposal":
        return Proposal(f"{self}{after}", (*self.fixes, *fixes_of([after])))

    def __radd__(self, before: str) -> "Proposal":
        return Proposal(f"{before}{self}", self.fixes)

    def __str__(self) -> str:
        return self  # So `str(error)` keeps the fixes too.


def propose(field: str, value: Any, words: str | None = None) -> Proposal:
    """Returns words that propose a value for a field of the spec: by default, `"name": value`."""
    words = words or f'"{field.rpartition(".")[2]}": {json.dumps(value, ensure_ascii=False)}'
    try:
        words.encode()
    except UnicodeEncodeError:  # A lone surrogate, which no request could send back.
        return Proposal(words)
    return Proposal(words, [Fix(field=field, value=value, quote=words)])


def fixes_of(messages: Iterable[str]) -> list[Fix]:
    """Returns the fixes that the messages carry, each once."""
    carried = (fix for text in messages if isinstance(text, Proposal) for fix in text.fixes)
    return list({fix.quote: fix for fix in carried}.values())
