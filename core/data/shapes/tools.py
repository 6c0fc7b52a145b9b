"""Tool definitions and tool calls, from each vendor's form to OpenAI's."""

from typing import Any

from core.data.example import Message, ToolCall
from core.data.shapes.faults import RowError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.values import is_blank

_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")


def parse_tools(value: Any) -> list[dict[str, Any]]:
    return [_tool(decoded(item, "A tool")) for item in _items(value, "The list of tools")]


def parse_calls(value: Any) -> list[ToolCall]:
    return [_call(decoded(item, "A tool call")) for item in _items(value, "A tool call")]


def drop_padded_arguments(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Removes nulls that a tool does not declare: Arrow exports give each call the others' keys."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call["function"]
        declared = schemas.get(function["name"], {}).get("properties")
        if isinstance(declared, dict):
            arguments = function["arguments"].items()
            function["arguments"] = {k: v for k, v in arguments if v is not None or k in declared}


def _items(value: Any, what: str) -> list[Any]:
    value = None if is_blank(value) else decoded(value, what)
    if is_blank(value):
        return []
    return value if isinstance(value, list) else [value]


def _named_function(item: Any, what: str) -> dict[str, Any]:
    function = decoded(item.get("function") or item, what) if isinstance(item, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if function is None or not isinstance(name, str) or is_blank(name):
        raise RowError(f"{what} must be a function with a name, but is {brief(item)}.")
    return function


def _tool(item: Any) -> dict[str, Any]:
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in _named_function(item, "A tool").items()
        if value is not None and key != "type"
    }
    if "parameters" in function:
        what = f"The parameters of the tool {brief(function['name'])}"
        function["parameters"] = _without_padding(_as_object(function["parameters"], what))
    return {"type": "function", "function": function}


def _without_padding(schema: dict[str, Any]) -> dict[str, Any]:
    """In a JSON schema, null means something only as a default or a constant."""
    return {
        key: _without_padding(value) if isinstance(value, dict) and key != "default" else value
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _call(item: Any) -> ToolCall:
    function = _named_function(item, "A tool call")
    given = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    arguments = _as_object(given, f"The arguments of the call to {brief(function['name'])}")
    call: ToolCall = {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
    if not is_blank(item.get("id")):
        call["id"] = str(item["id"])
    return call


def _as_object(value: Any, what: str) -> dict[str, Any]:
    for _ in range(2):  # some exporters encode twice
        value = {} if is_blank(value) else decoded(value, what)
    if not isinstance(value, dict):
        raise RowError(f"{what} must be a JSON object, but are {brief(value)}.")
    return value
