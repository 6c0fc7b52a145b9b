"""Tool definitions and tool calls, from each vendor's form to OpenAI's."""

from collections.abc import Iterator
from typing import Any

from core.data.example import Message, Path, ToolCall
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath, Fields
from core.data.shapes.names import fold, folded
from core.data.shapes.values import is_blank

NAME_KEYS = ("name", "tool_name")
CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "id")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_FUNCTION_KEYS = ("function", "tool_spec")  # OpenAI's and Bedrock's wrappers around a function
_GROUP_KEYS = ("function_declarations", "tools")  # Gemini's and Bedrock's, around several
_SCHEMA_KEYS = folded("parameters input_schema parameters_json_schema")
_SCHEMA_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def parse_tools(value: Any, place: CellPath | None = None) -> list[dict[str, Any]]:
    return list(_tools(value, place or CellPath()))


def parse_calls(value: Any, place: CellPath) -> list[tuple[ToolCall, Path]]:
    """Returns each call, with the path of its id."""
    what = "A tool call"
    return [read_call(_opened(item, at, what)) for item, at in _items(value, place, what)]


def read_call(item: Fields) -> tuple[ToolCall, Path]:
    """Returns the call that an object describes, with the path of its id."""
    function, name = _named_function(item, "A tool call")
    what = f"The arguments of the call to {brief(name)}"
    arguments = _as_object(function.take(*_ARGUMENT_KEYS), what)
    call: ToolCall = {"type": "function", "function": {"name": name, "arguments": arguments}}
    call_id, place = item.enter(*CALL_ID_KEYS)
    if not is_blank(call_id):
        call["id"] = str(call_id)
    return call, place.path


def drop_padded_arguments(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Removes null arguments that the tool does not declare.

    Arrow exports pad each call with the keys of all the others.
    """
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call["function"]
        function["arguments"] = _declared(function["arguments"], schemas.get(function["name"]))


def has_undeclared_null(call: ToolCall, tools: list[dict[str, Any]]) -> bool:
    """Whether the arguments hold a null that may be padding, because no schema declares it."""
    function = call["function"]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    arguments = function["arguments"]
    return _declared(arguments, schemas.get(function["name"]), strict=True) != arguments


def _declared(value: Any, schema: Any, *, strict: bool = False) -> Any:
    """Returns the value without the nulls that its schema leaves out.

    Where a schema lists no properties, nulls stay, unless `strict` is set.
    """
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_declared(item, schema.get("items"), strict=strict) for item in value]
    properties = schema.get("properties")
    if not isinstance(value, dict) or not (strict or isinstance(properties, dict)):
        return value
    properties = properties if isinstance(properties, dict) else {}
    return {
        key: _declared(held, properties.get(key), strict=strict)
        for key, held in value.items()
        if held is not None or key in properties
    }


def _items(value: Any, place: CellPath, what: str) -> list[tuple[Any, CellPath]]:
    value = None if is_blank(value) else decoded(value, what)
    return [] if is_blank(value) else place.items(value)


def _opened(value: Any, place: CellPath, what: str) -> Fields:
    value = decoded(value, what)
    if not isinstance(value, dict):
        raise ParseError(f"{what} must be a function with a name, but is {brief(value)}.")
    return place.open(value)


def _named_function(item: Fields, what: str) -> tuple[Fields, str]:
    item.take("type")
    function = _opened(*item.enter(*_FUNCTION_KEYS), what) if item.peek(*_FUNCTION_KEYS) else item
    name = function.take(*NAME_KEYS)
    if not isinstance(name, str) or is_blank(name):
        raise ParseError(f"{what} must be a function with a name, but is {brief(item.value)}.")
    return function, name


def _tools(value: Any, place: CellPath) -> Iterator[dict[str, Any]]:
    for given, at in _items(value, place, "The list of tools"):
        item = _opened(given, at, "A tool")
        if item.find(*_GROUP_KEYS) and not item.find(*NAME_KEYS, *_FUNCTION_KEYS):
            yield from _tools(*item.enter(*_GROUP_KEYS))
        else:
            yield _tool(item)


def _tool(item: Fields) -> dict[str, Any]:
    fields, name = _named_function(item, "A tool")
    function = {
        "parameters" if fold(key) in _SCHEMA_KEYS else key: value
        for key, value in fields.take_all().items()
        if value is not None and key != "type"
    }
    function["name"] = name
    if "parameters" in function:
        what = f"The parameters of the tool {brief(name)}"
        schema = _as_object(function["parameters"], what)
        if "json" in schema and "inputSchema" in fields.value:  # Bedrock wraps the schema
            schema = _as_object(fields.place.at("inputSchema").open(schema).take("json"), what)
        function["parameters"] = _as_json_schema(schema)
    item.place.ledger.tool_paths.append(fields.place.path)
    return {"type": "function", "function": function}


def _as_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops padding, and writes Gemini's types (`OBJECT`) in lower case, as templates expect.

    In a JSON schema, null means something only as a default or a constant.
    """
    cleaned = {
        key: _as_json_schema(value) if isinstance(value, dict) and key != "default" else value
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
    if cleaned.get("type") in _SCHEMA_TYPES:
        cleaned["type"] = schema["type"].lower()
    return cleaned


def _as_object(value: Any, what: str) -> dict[str, Any]:
    for _ in range(2):  # some exporters encode twice
        value = {} if is_blank(value) else decoded(value, what)
    if not isinstance(value, dict):
        raise ParseError(f"{what} must be a JSON object, but are {brief(value)}.")
    return value
