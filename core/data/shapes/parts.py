"""The content of a turn: text, images, reasoning, tool calls and results, in each vendor's form.

A part names its kind in `type`, or, in Gemini's and Bedrock's formats, by the key that it has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from core.data.example import CALL_ID, Message, Path, ToolCall
from core.data.shapes import flags, images
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.ledger import CellPath, Fields
from core.data.shapes.names import fold, folded
from core.data.shapes.tools import CALL_ID_KEYS, NAME_KEYS, parse_calls, read_call
from core.data.shapes.values import as_text, is_blank, written

CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THOUGHT_KEYS = (*REASONING_KEYS, "reasoning_text", *CONTENT_KEYS, "summary")
_RESULT_KEYS = ("content", "output", "response", "result", "value")

_TEXT = folded("text input_text output_text refusal")
_REASONING = folded("thinking reasoning reasoning_content reasoning_text summary_text")
_CALL = folded("tool_use tool_call function_call")
_RESULT = folded("tool_result tool_response function_response function_call_output")
_MEDIA = (*images.IMAGE_PARTS, *folded("audio input_audio"))


@dataclass
class Content:
    """The text, reasoning, tool calls and tool results collected from one turn's parts."""

    is_assistant: bool = False
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    paths: dict[str, Path] = field(default_factory=dict)  # where each key of the message was read
    flags: set[bool | None] = field(default_factory=set)  # each part's loss flag, or None

    def add(self, body: Any, place: CellPath) -> None:
        """Adds a string, a part or a list of parts."""
        is_part = isinstance(body, dict) and ("type" in body or place.path[-1:] == ("parts",))
        if not isinstance(body, list) and not is_part:
            body = as_text(body, "The content")
        for part, at in place.items(body):
            if isinstance(part, dict):
                self._add_flagged(at.open(part))
            elif isinstance(part, str):
                self.text += part
                self.flags.update([None] if part else [])
            else:
                raise ParseError(
                    f"A content part must be an object with text, but is {brief(part)}."
                )

    def add_part(self, part: Fields) -> None:
        kind = _kind(part)
        part.take("type")
        if part.peek("thought") is not None and part.take("thought") is True:
            kind = "reasoning"
        if medium := images.medium_of_type(kind):
            raise images.refusal_of(medium, f"A part of type {brief(kind)}")
        if fold(kind) not in _READERS:
            raise ParseError(
                f"It has a part of type {brief(kind)}, and only text and images are supported."
            )
        _READERS[fold(kind)](self, part, kind)

    def add_reasoning(self, value: Any, place: CellPath) -> None:
        if thought := _thought(value, place):
            self.reasoning += thought
            self.paths["reasoning_content"] = place.path

    def add_calls(self, calls: list[tuple[ToolCall, Path]]) -> None:
        for call, id_path in calls:
            self.calls.append(call)
            if "id" in call:
                self.paths[CALL_ID] = id_path

    def _add_flagged(self, part: Fields) -> None:
        start = len(self.text)
        self.add_part(part)
        if self.is_assistant:
            self.flags.add(flags.take_flags(part, self.text[start:]))
        else:
            flags.take_context_flags(part)


def is_item(value: dict[str, Any]) -> bool:
    """Whether an object is a call, a result or reasoning in the form of OpenAI's Responses."""
    kind = value.get("type")
    if kind == "reasoning":
        return "summary" in value or "encrypted_content" in value
    return kind == "function_call_output" or (kind == "function_call" and "arguments" in value)


def holds_parts(body: Any) -> bool:
    """Whether a tool answered with content parts, and not with data to be shown as JSON."""
    if not isinstance(body, list) or not body:
        return False
    return all(isinstance(item, dict) and _is_result_part(item) for item in body)


def _is_result_part(item: dict[str, Any]) -> bool:
    if isinstance(item.get("type"), str):
        return fold(item["type"]) in (*_TEXT, *_MEDIA, *_RESULT)
    return any(fold(key) in _RESULT and isinstance(item[key], dict) for key in item)


def _kind(part: Fields) -> str:
    if kind := part.peek("type"):
        return str(kind)
    return part.find(*_READERS) or next((k for k, v in part.value.items() if v is not None), "text")


def _thought(value: Any, place: CellPath) -> str:
    """Returns the text of reasoning, which some formats nest or give in several paragraphs."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_thought(*item) for item in place.items(value))))
    if isinstance(value, dict):
        fields = place.open(value)
        fields.take("type")
        return _thought(*fields.enter(*_THOUGHT_KEYS))
    return as_text(value, "The reasoning")


def _read_text(content: Content, part: Fields, _kind: str) -> None:
    content.text += as_text(part.take(*CONTENT_KEYS), "A text part")


def _read_image(content: Content, part: Fields, _kind: str) -> None:
    content.text += images.placeholder(part)


def _read_data(content: Content, part: Fields, kind: str) -> None:
    content.text += written(part.take(kind, "value"))


def _read_reasoning(content: Content, part: Fields, _kind: str) -> None:
    content.add_reasoning(*part.enter(*_THOUGHT_KEYS))


def _read_call(content: Content, part: Fields, kind: str) -> None:
    is_nested = part.peek(kind, "value")
    content.add_calls(parse_calls(*part.enter(kind, "value")) if is_nested else [read_call(part)])


def _read_result(content: Content, part: Fields, kind: str) -> None:
    is_nested = isinstance(part.peek(kind), dict)
    if is_nested:
        nested, place = part.enter(kind)
        part = place.open(nested)
    is_bedrock = is_nested and isinstance(part.peek("content"), list)  # its parts have no type
    body, place = part.enter(*_RESULT_KEYS)
    inner = Content()
    inner.add(body if is_bedrock or holds_parts(body) else written(body), place)
    if inner.results or inner.calls or inner.reasoning:
        raise ParseError("A tool's result can hold only text or data.")
    result: Message = {"role": "tool", "content": inner.text}
    content.results.append(part.place.made(result, take_labels(part, result, CALL_ID_KEYS)))


def take_labels(fields: Fields, message: Message, id_keys: tuple[str, ...]) -> dict[str, Path]:
    """Copies a turn's name and the id of the call that it answers. Returns their paths."""
    paths = {}
    call_id, place = fields.enter(*id_keys)
    if not is_blank(call_id):
        message["tool_call_id"], paths["tool_call_id"] = as_text(call_id, "The id"), place.path
    name, place = fields.enter(*NAME_KEYS)
    if not is_blank(name):
        message["name"], paths["name"] = as_text(name, "The name"), place.path
    return paths


_READERS: dict[str, Callable[[Content, Fields, str], None]] = {
    **dict.fromkeys(_CALL, _read_call),
    **dict.fromkeys(_RESULT, _read_result),
    **dict.fromkeys(_TEXT, _read_text),
    **dict.fromkeys(_REASONING, _read_reasoning),
    "json": _read_data,
    **dict.fromkeys(images.IMAGE_PARTS, _read_image),
}
