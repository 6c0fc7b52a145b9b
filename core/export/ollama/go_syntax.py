"""Pieces of Go templates, written so that a Modelfile keeps them."""

import json
import re
from datetime import date


def either(condition: str, then: str, otherwise: str = "") -> str:
    rest = "{{ else }}" + otherwise if otherwise else ""
    return "{{ if " + condition + " }}" + then + rest + "{{ end }}"


def for_each(clause: str, body: str) -> str:
    return "{{ range " + clause + " }}" + body + "{{ end }}"


def write(text: str) -> str:
    """Returns actions that write the text. Today's date in it becomes the date of the request."""
    pieces = text.split(date.today().isoformat())
    return "{{ currentDate }}".join("{{ " + literal(p) + " }}" if p else "" for p in pieces)


def plain(text: str) -> str:
    """Returns the text as it is, unless Go or a Modelfile would change it."""
    is_safe = text.replace("\n", "").isprintable() and not re.search(r'\{\{|\{\Z|"""', text)
    return text if is_safe else write(text)


def literal(text: str) -> str:
    """Returns a Go string. A Modelfile drops unprintable characters, so they are escaped."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
