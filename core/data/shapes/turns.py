"""Conversations: OpenAI and ShareGPT turns, content parts, and Human/Assistant transcripts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from core.data.example import Message, ToolCall
from core.data.shapes.faults import RowError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.names import MEDIA
from core.data.shapes.tools import parse_calls
from core.data.shapes.values import as_label, as_text, is_blank, written

Role = Literal["system", "user", "assistant", "tool"]

_CALLERS = ("function_call", "tool_call")  # ShareGPT turns whose text is a call
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", *_CALLERS),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")

_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass
class _Content:
    """What the parts of one turn add up to."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def is_turn(value: Any) -> bool:
    """Whether a value is a message, and not an object that merely has a `role`."""
    if not isinstance(value, dict):
        return False
    turn = _lowered(value)
    has_body = any(key in turn for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))
    return has_body and _first(turn, _ROLE_KEYS) is not None


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def is_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and _TRANSCRIPT_START.match(value) is not None
        and "\n\nAssistant:" in value
    )


def parse_transcript(transcript: str) -> list[Message]:
    pieces = _TRANSCRIPT_TURN.split("\n\n" + transcript.lstrip())
    return [
        {"role": _ROLES[speaker.lower()], "content": content}
        for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True)
    ]


def parse_turns(value: Any, what: str) -> list[Message]:
    """The messages of a list of turns, of one turn, of a transcript, or of either as JSON text."""
    if is_transcript(value):
        return parse_transcript(value)
    value = decoded(value, what)
    if not isinstance(value, list | dict):
        raise RowError(f"{what} must be a list of messages, but is {brief(value)}.")
    messages: list[Message] = []
    for number, turn in enumerate(value if isinstance(value, list) else [value], 1):
        try:
            messages.extend(_messages_of(turn))
        except RowError as error:
            raise RowError(f"{what}, message {number}: {error}") from None
    return messages


def content_text(value: Any) -> str:
    """The text of a string, or of a list of text parts."""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    return _content(value).text


def _lowered(turn: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in turn.items()}


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := turn.get(key)) is not None and value != "":
            return value
    return None


def _messages_of(turn: Any) -> Iterator[Message]:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = decoded(turn, "It")
    if not isinstance(turn, dict):
        raise RowError(f'It must be like {{"role": "user", "content": "…"}}, but is {brief(turn)}.')
    turn = _lowered(turn)
    if media := next((key for key in turn if key in MEDIA and not is_blank(turn[key])), None):
        raise RowError(f"It holds {media}, and only text can be trained. Remove it.")
    speaker = _speaker(turn)
    content = _content_of(turn, speaker)
    yield from content.results
    message = _message(turn, _ROLES[speaker], content)
    if not is_blank(content.text) or content.calls or content.reasoning:
        yield message
    elif content.results or message["role"] == "system":
        return
    elif message["role"] == "tool" or "weight" in message:
        yield message
    else:
        raise RowError(f"The {message['role']}'s content is empty. Fill it in or remove the turn.")


def _speaker(turn: dict[str, Any]) -> str:
    given = _first(turn, _ROLE_KEYS)
    speaker = str(given).strip().lower()
    if speaker not in _ROLES:
        fault = "It has no role" if given is None else f"The role {brief(given)} is unknown"
        raise RowError(f"{fault}. Use system, user, assistant or tool.")
    return speaker


def _content_of(turn: dict[str, Any], speaker: str) -> _Content:
    body = _first(turn, _CONTENT_KEYS)
    if speaker in _CALLERS:
        content = _Content(calls=parse_calls(body))
    else:
        content = _Content(_result_text(body)) if _ROLES[speaker] == "tool" else _content(body)
    content.calls += parse_calls(turn.get("tool_calls") or turn.get("function_call"))
    content.reasoning += as_text(_first(turn, _REASONING_KEYS), "The reasoning")
    if _ROLES[speaker] != "assistant" and (content.calls or content.reasoning):
        raise RowError("Only the assistant's turns can hold tool calls or reasoning.")
    return content


def _message(turn: dict[str, Any], role: Role, content: _Content) -> Message:
    message: Message = {"role": role, "content": content.text}
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if not is_blank(turn.get("tool_call_id")):
        message["tool_call_id"] = as_text(turn["tool_call_id"], "The tool_call_id")
    if not is_blank(turn.get("name")):
        message["name"] = as_text(turn["name"], "The name")
    if role == "assistant" and (weight := _first(turn, _WEIGHT_KEYS)) is not None:
        if as_label(weight) is None or weight == -1:
            raise RowError(f"Its weight must be 0 (context only) or 1, but is {brief(weight)}.")
        if not as_label(weight):
            message["weight"] = 0
    return message


def _result_text(body: Any) -> str:
    """A tool answers with content parts, or with data that the model sees as JSON."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio")
    items = body if isinstance(body, list) else []
    if items and all(isinstance(item, dict) and item.get("type") in kinds for item in items):
        return _content(body).text
    return written(body)


def _content(body: Any) -> _Content:
    if isinstance(body, dict) and "type" in body:
        body = [body]
    if not isinstance(body, list):
        return _Content(as_text(body, "The content"))
    content = _Content()
    texts = [part if isinstance(part, str) else _add_part(part, content) for part in body]
    content.text = "".join(texts)
    return content


def _add_part(part: Any, content: _Content) -> str:
    """Files one content part under `content`, and returns the text that it shows."""
    if not isinstance(part, dict):
        raise RowError(f"A content part must be an object with text, but is {brief(part)}.")
    kind = part.get("type") or next((key for key in part if part[key] is not None), "text")
    if kind in ("thinking", "reasoning") or part.get("thought") is True:
        content.reasoning += as_text(_first(part, (*_REASONING_KEYS, "text")), "The reasoning")
    elif kind in _TEXT_PARTS:
        return as_text(_first(part, _CONTENT_KEYS), "A text part")
    elif kind == "tool_use":
        content.calls += parse_calls(part)
    elif kind == "tool_result":
        result: Message = {"role": "tool", "content": _result_text(part.get("content"))}
        if not is_blank(part.get("tool_use_id")):
            result["tool_call_id"] = str(part["tool_use_id"])
        content.results.append(result)
    else:
        raise RowError(f"It has a part of type {brief(kind)}, and only text can be trained.")
    return ""
