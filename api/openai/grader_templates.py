"""OpenAI's `{{item.name}}` templates, and their translation into Tunery's."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from core.spec.base import invalid
from core.spec.grader_base import NO_CONTROL_CODES
from core.spec.grader_texts import PATH_STEP

_VARIABLE = re.compile(r"\{\{\s*(?P<variable>[^{}]*?)\s*\}\}|[{}]")
_SAMPLE_PARTS = {"output_text": "@text", "output_json": "@json", "output_tools": "@calls"}
_NAMED = re.compile(
    rf"(item\.|sample\.(?P<part>{'|'.join(_SAMPLE_PARTS)})\b)(?P<path>.*)", re.DOTALL
)
_FIRST_CHOICE = {
    "sample.choices[0].message.content": "sample.output_text",
    "sample.choices[0].message.tool_calls": "sample.output_tools",
}


def native(template: str) -> str:
    """Returns the template in Tunery's form, and refuses a variable that has none."""

    def translate(found: re.Match[str]) -> str:
        if found["variable"] is None:
            return found[0] * 2
        variable = found["variable"]
        for long, short in _FIRST_CHOICE.items():
            variable = variable.replace(long, short)
        named = _NAMED.fullmatch(variable)
        if not named or PATH_STEP.sub("", named["path"] if named["part"] else f".{named['path']}"):
            raise invalid(
                None,
                f"{found[0][:100]} cannot be read. Use item.NAME, sample.output_text, "
                "sample.output_json or sample.output_tools, followed by any .key and [0].",
            )
        return f"{{{_SAMPLE_PARTS.get(named['part'], '')}{named['path']}}}"

    return _VARIABLE.sub(translate, template)


def _checked(template: str) -> str:
    native(template)
    return template


Template = Annotated[str, Field(min_length=1, max_length=5000), AfterValidator(_checked)]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=NO_CONTROL_CODES)]
LongTemplate = Annotated[str, Field(min_length=1, max_length=25_000), AfterValidator(_checked)]
