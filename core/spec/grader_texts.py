"""The texts in a grader: references and patterns that name columns, and JSON schemas."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, cast

import regex

from core.spec.base import invalid

_QUICK_PATTERN_NODES = 20_000
_REFERENCE_PART = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}|[{}]")
# Escapes come first, so that \p{L} and \{ are not taken for columns. Nor is a count, as in \d{3}.
_PATTERN_PART = re.compile(r"\\[pPN]\{[^{}]*\}|\\.|\{(?P<column>[^\W\d][\w .-]*)\}", re.DOTALL)
ANSWER_PARTS = ("@text", "@json", "@calls")
PATH_STEP = re.compile(r"\.(?P<key>[^.\[\]{}]+)|\[(?P<index>-?[0-9]{1,9})\]")


def split_path(name: str) -> list[str | int]:
    """Splits `a.b[0]` into a, b and 0. A name that is not such a path is returned whole."""
    if PATH_STEP.sub("", f".{name}"):
        return [name]
    return [step["key"] or int(step["index"]) for step in PATH_STEP.finditer(f".{name}")]


def fill_reference(template: str, column: Callable[[str], str]) -> str:
    """Replaces each `{name}` with its column's text. Unlike `str.format`, it evaluates nothing."""

    def fill(part: re.Match[str]) -> str:
        if len(part[0]) == 1:
            raise invalid(
                None, "A brace stands alone. Write {name} for a column, {{ or }} for a brace."
            )
        return column(part["column"]) if part["column"] else part[0][0]

    return _REFERENCE_PART.sub(fill, template)


def names_in_template(template: str) -> list[str]:
    """Returns the names that `fill_reference` would fill in."""
    return [part["column"] for part in _REFERENCE_PART.finditer(template) if part["column"]]


def fill_pattern(template: str, column: Callable[[str], str]) -> str:
    """Replaces each `{name}` in a pattern with its column's text, escaped to match literally."""

    def fill(part: re.Match[str]) -> str:
        return f"(?:{regex.escape(column(part['column']))})" if part["column"] else part[0]

    return _PATTERN_PART.sub(fill, template)


def compiles_quickly(pattern: str) -> bool:
    """Whether the pattern is sure to be cheap to compile.

    `regex` unrolls repeats, so even a short pattern can fill the memory.
    """
    if re.search(r"\(\?[\w-]*x", pattern):  # comments may split a count
        return False
    counts = [int(count[:9]) + 1 for count in re.findall(r"\{0*([0-9]+)", pattern)]
    return len(pattern) * math.prod(counts) * 2 ** pattern.count("+") <= _QUICK_PATTERN_NODES


def pattern_problem(template: str) -> str | None:
    """Returns why the pattern does not compile, or None if it does."""
    try:
        regex.compile(fill_pattern(template, str), cache_pattern=False)
    except (MemoryError, RecursionError):
        return "The pattern is too large to compile. Use smaller counts, and less nesting."
    except Exception as error:  # flags that clash are not a regex.error
        return f"Not a regular expression: {error}. Fix the pattern."
    return None


@functools.lru_cache(maxsize=256)  # a spec is validated again whenever its job is read
def schema_problem(text: str) -> str | None:
    """Returns why the text is not a usable JSON Schema, or None if it is one."""
    # Slow to import, and few jobs need it.
    import jsonschema

    schema = json.loads(text)
    draft: Any = jsonschema.Draft202012Validator
    try:
        if "$schema" in schema:
            draft = jsonschema.validators.validator_for(schema, default=cast(Any, None))
        if draft is None:
            return "`$schema` names no known draft. Leave it out to get draft 2020-12."
        draft.check_schema(schema)
        return _reference_problem(schema)
    except jsonschema.SchemaError as error:
        return f"Not a JSON Schema: at {error.json_path[:200]}, {error.message[:300]}. Fix it."
    except Exception as error:  # such as an $id that is no URI, or too much nesting
        return f"Not a usable JSON Schema: {str(error)[:300]}. Fix it."


def _reference_problem(schema: dict[str, Any]) -> str | None:
    import referencing.exceptions
    import referencing.jsonschema

    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    pending = [(root, referencing.Registry().resolver_with_root(root))]
    while pending:
        part, resolver = pending.pop()
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(part.contents, dict) and keyword in part.contents:
                try:
                    resolver.lookup(part.contents[keyword])
                except referencing.exceptions.Unresolvable:
                    return (
                        f"The {keyword} '{part.contents[keyword][:200]}' is not in this schema, "
                        "and none is ever fetched. Put what it names under `$defs`."
                    )
        pending += [(inner, resolver.in_subresource(inner)) for inner in part.subresources()]
    return None
