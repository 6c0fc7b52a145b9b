"""Describes a Python function as a tool, from its type annotations and its docstring.

transformers has such a function too, but the client is installed without transformers.
"""

import inspect
import re
import types
from collections.abc import Callable
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tunery.errors import TuneryError

_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?:(.*(?:\n\1 .*)*)", re.MULTILINE)


def invalid_environment(message: str) -> TuneryError:
    return TuneryError(message, code="invalid_environment", param="algorithm.environment")


def tool_definition(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns a function's definition in OpenAI's form. A method's `self` is left out."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not name.isidentifier():
        raise invalid_environment(
            f"The tool {function!r} is not a function with a name. Use `def`."
        )
    description, described = _read_docstring(inspect.getdoc(function) or "")
    hints, properties, required = get_type_hints(function), {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if key == "self":
            continue
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not by_name or (schema := _schema(hints.get(key))) is None:
            raise invalid_environment(
                f"The model cannot be told what to give the tool {name} as `{key}`. Make it a "
                "named parameter, annotated as str, int, float, bool, list, dict or Literal."
            )
        # Some chat templates fail on a tool or a parameter that has no description.
        properties[key] = schema | {"description": described.get(key, "")}
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Returns the text before any section, and each argument's description under `Args:`."""
    description, *sections = _SECTION.split(text)
    titled = dict(zip(sections[::2], sections[1::2], strict=True))
    arguments = _ARGUMENT.findall(titled.get("Args") or titled.get("Arguments") or "")
    return description.strip(), {name: " ".join(about.split()) for _, name, about in arguments}


def _schema(hint: Any) -> dict[str, Any] | None:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is Literal and type(arguments[0]) in _TYPES:
        return {"type": _TYPES[type(arguments[0])], "enum": list(arguments)}
    if origin in (Union, types.UnionType):
        choices = [each for each in arguments if each is not type(None)]
        schema = _schema(choices[0]) if len(choices) == 1 else None
        return schema and schema | {"nullable": True}
    if origin is list and arguments and arguments[0] is not Any:
        items = _schema(arguments[0])
        return items and {"type": "array", "items": items}
    return {"type": _TYPES[origin]} if origin in _TYPES else None
