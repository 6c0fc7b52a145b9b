"""Fills in `data.prompt_template`, which takes column names in braces and cannot run code."""

import re
from typing import Any

from core.data.shapes import names
from core.data.shapes.faults import ParseError, brief, listed
from core.data.shapes.values import is_blank, written
from core.errors import TuneryError, did_you_mean

# Not str.format, which would read attributes, and split names such as `a.b` or `Q: text`.
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_BRACE_FIX = "Write a literal brace twice: {{ or }}."


def placeholders(template: str) -> list[str]:
    return [token[1] for token in _TOKEN.finditer(template) if token[1]]


class PromptTemplate:
    """A template whose placeholders have been checked against a file's columns."""

    def __init__(
        self, template: str, found: list[str], prompt_column: str | None, has_images: bool = False
    ) -> None:
        """With `has_images`, the template may be one fixed request about each row's images."""
        self._template = template
        if any(token[0] in ("{", "}", "{}") for token in _TOKEN.finditer(template)):
            raise _refusal(f"The template has a brace that encloses no column. {_BRACE_FIX}")
        self._columns = {
            name: _column(name, found, prompt_column) for name in placeholders(template)
        }
        self.columns = list(self._columns.values())
        if not self.columns and not has_images:
            raise _refusal(
                "The template names no column, so every prompt would be the same. Put one in "
                f"single braces, such as {{{found[0]}}}. Columns found: {listed(found)}."
            )
        if prompt_column and prompt_column not in self.columns:
            raise _refusal(
                f"The template replaces the prompt but leaves out its column. Add "
                f"{{{prompt_column}}} to it, or remove `prompt` from data.columns."
            )

    def render(self, fields: dict[str, Any]) -> str:
        values = {}
        for name, column in self._columns.items():
            key = names.find(column, list(fields))
            if key is None:
                raise ParseError(
                    f"The row has no {brief(column)}, which the prompt template needs."
                )
            values[name] = written(fields[key])
        if values and all(is_blank(value) for value in values.values()):
            raise ParseError(f"The prompt template's columns ({listed(self.columns)}) are empty.")
        return _TOKEN.sub(lambda t: values[t[1]] if t[1] else t[0][0], self._template)


def _column(name: str, found: list[str], prompt_column: str | None) -> str:
    column = names.find(name, found) or (prompt_column if name == "prompt" else None)
    if column is None:
        raise _refusal(
            f"The template names {brief(name)}, which is not a column.{did_you_mean(name, found)} "
            f"Columns found: {listed(found)}. {_BRACE_FIX}"
        )
    return column


def _refusal(message: str) -> TuneryError:
    return TuneryError(message, code="invalid_prompt_template", param="data.prompt_template")
