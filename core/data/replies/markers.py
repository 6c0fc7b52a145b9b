"""Finding a template's markers in text, whatever white space the model puts around them."""

import os
from functools import lru_cache

import regex


@lru_cache(maxsize=256)
def loosely(marker: str) -> str:
    """Returns a pattern for the marker in which white space is optional."""
    return r"\s*".join(map(regex.escape, marker.split()))


def unfinished_at(pattern: str, text: str) -> int:
    """Returns where the pattern first matches, or where a match may be starting at the end."""
    found = regex.search(pattern, text, partial=True)
    return found.start() if found else len(text)


def shared_start(*texts: str) -> str:
    """Returns the texts' common prefix, cut back so that it does not end inside a tag."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    return regex.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)


def shared_end(*texts: str) -> str:
    return os.path.commonprefix([text[::-1] for text in texts])[::-1]  # noqa: RUF071


def between(text: str, first: str, second: str) -> str:
    """Returns what stands between the first `first` and the next `second`."""
    return text.partition(first)[2].partition(second)[0]
