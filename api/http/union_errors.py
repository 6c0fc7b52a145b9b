"""Merges pydantic's errors for each member of a union into one error for the field."""

import re
from collections.abc import Sequence
from typing import Any

Finding = dict[str, Any]
# How pydantic names a member in a path, as in `literal['a']`, `dict[str,float]` or `int`.
_MEMBER = re.compile(r"[a-z-]+\[.*\]|(constrained-)?(str|int|float|bool)|[A-Z][a-z]+[A-Z]\w+")
_EXPECTED = "Input should be "


def merge_unions(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the findings with no member's name in their paths."""
    merged: list[Finding] = []
    rest = list(findings)
    while rest:
        field = _union_field(rest[0], rest)
        if field is None:
            merged.append(rest.pop(0))
            continue
        size = len(field)
        own = [each for each in rest if _member(each, field)]
        rest = [each for each in rest if not _member(each, field)]
        unnamed = [each | {"loc": (*field, *each["loc"][size + 1 :])} for each in own]
        merged += _most_telling(unnamed, size)
    return merged


def _member(finding: Finding, field: tuple[Any, ...]) -> str | None:
    path = tuple(finding["loc"])
    name = str(path[len(field)]) if path[: len(field)] == field and path != field else ""
    return name if _MEMBER.fullmatch(name) else None


def _union_field(finding: Finding, findings: list[Finding]) -> tuple[Any, ...] | None:
    """Returns the start of the finding's path at which several members have failed."""
    for size in range(len(finding["loc"])):
        field = tuple(finding["loc"][:size])
        if (
            _member(finding, field)
            and len({_member(each, field) for each in findings} - {None}) > 1
        ):
            return field
    return None


def _most_telling(findings: list[Finding], size: int) -> list[Finding]:
    """Returns the errors from members of the value's own type, or else lists what each accepts."""
    fitting = [
        each
        for each in findings
        if len(each["loc"]) > size or not each["type"].endswith(("_type", "literal_error"))
    ]
    if fitting:
        return merge_unions(fitting)
    accepted = dict.fromkeys(each["msg"].removeprefix(_EXPECTED) for each in findings)
    return [findings[0] | {"msg": _EXPECTED + ", or ".join(accepted)}]
