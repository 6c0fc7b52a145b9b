"""Conversations: lists of turns in each vendor's form, and Human/Assistant transcripts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from core.data.example import Message
from core.data.shapes import flags, images
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath, Fields
from core.data.shapes.names import SYNONYMS, fold, folded
from core.data.shapes.parts import (
    CONTENT_KEYS,
    REASONING_KEYS,
    Content,
    holds_parts,
    is_item,
    take_labels,
)
from core.data.shapes.tools import parse_calls
from core.data.shapes.values import is_blank, written

Role = Literal["system", "user", "assistant", "tool"]

_CALLERS = folded("function_call tool_call")  # speakers whose text is a call
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": folded("system developer"),
    "user": folded("user human prompter"),
    "assistant": folded("assistant gpt chatgpt chatbot bot model ai bard bing") + _CALLERS,
    "tool": folded(
        "tool function observation function_response tool_response tool_result ipython environment"
    ),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_ROLE_KEYS = ("role", "from", "speaker")
_CALL_KEYS = ("tool_calls", "function_call")
_BODY_KEYS = frozenset(map(fold, (*CONTENT_KEYS, *_CALL_KEYS))) - {"message"}
# An exchange is one object for a prompt and its completion, as ms-swift and XTuner write them.
_EXCHANGE_KEYS: dict[Role, tuple[str, ...]] = {
    "system": ("system",),
    "user": ("human", "user", "input", "query", "prompt", "question"),
    "assistant": ("assistant", "gpt", "bot", "output", "response", "answer"),
}

_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def is_turn(value: Any) -> bool:
    """Whether a value is a message, and not an object that merely has a `role`."""
    if not isinstance(value, dict):
        return False
    fields = Fields(value, CellPath())
    speaker = fields.peek(*_ROLE_KEYS)
    if fields.find("message") and fold(str(speaker)) in _ROLES:  # as Cohere's first API has it
        return True
    return not is_blank(speaker) and not _BODY_KEYS.isdisjoint(map(fold, value))


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    ends_as_a_response = is_turn(value[-1]) and value[-1].get("type") == "message"
    return is_turn(value[0]) or is_item(value[0]) or ends_as_a_response


def is_transcript(value: Any) -> bool:
    return (
        isinstance(value, str)
        and _TRANSCRIPT_START.match(value) is not None
        and "\n\nAssistant:" in value
    )


def parse_transcript(transcript: str, place: CellPath) -> list[Message]:
    pieces = _TRANSCRIPT_TURN.split("\n\n" + transcript.lstrip())
    return [
        place.made({"role": _ROLES[speaker.lower()], "content": content})
        for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True)
    ]


def parse_turns(value: Any, what: str, place: CellPath | None = None) -> list[Message]:
    """Returns the messages in a list of turns, a single turn or a transcript.

    A list or a turn may also be given as JSON text.
    """
    place = place or CellPath()
    if is_transcript(value):
        return parse_transcript(value, place)
    value = decoded(value, what)
    if not isinstance(value, list | dict):
        raise ParseError(f"{what} must be a list of messages, but is {brief(value)}.")
    turns: list[_Turn] = []
    messages: list[Message] = []
    number = 0
    try:
        for number, (given, at) in enumerate(place.items(value), 1):
            for turn in _turns_of(given, at, number):
                if turns and turns[-1].is_continued_by(turn):
                    turns[-1].join(turn)
                else:
                    turns.append(turn)
        for turn in turns:
            number = turn.number
            messages += turn.messages()
    except ParseError as error:
        raise ParseError(f"{what}, message {number}: {error}") from None
    return messages


def content_text(value: Any, place: CellPath) -> str:
    """Returns the text of a string, of a list of text parts, or of a turn that holds either."""
    if isinstance(value, dict) and ("parts" in value or is_turn(value)):
        turn = place.open(value)
        turn.take(*_ROLE_KEYS)
        value, place = turn.enter(*CONTENT_KEYS)
    content = Content()
    content.add(value, place)
    if (
        content.calls
        or content.results
        or content.reasoning
        or images.has_placeholder(content.text)
    ):
        raise ParseError("It can hold only text.")
    return content.text


@dataclass
class _Turn:
    """A turn while it is read. Some formats spread an assistant's turn over several objects."""

    number: int
    place: CellPath
    message: Message
    content: Content
    joins_previous: bool = False
    joins_next: bool = False

    def is_continued_by(self, other: "_Turn") -> bool:
        both_answer = self.content.is_assistant and other.content.is_assistant
        return both_answer and (self.joins_next or other.joins_previous)

    def join(self, other: "_Turn") -> None:
        own, more = self.content, other.content
        own.text = "\n\n".join(filter(None, (own.text, more.text)))
        own.reasoning = "\n\n".join(filter(None, (own.reasoning, more.reasoning)))
        own.calls += more.calls
        own.results += more.results
        own.flags |= more.flags
        own.paths |= more.paths
        self.message.update(other.message)
        self.joins_next = other.joins_next

    def messages(self) -> list[Message]:
        content, message = self.content, self.message
        message["content"] = content.text
        if not content.is_assistant and (content.calls or content.reasoning):
            raise ParseError("Only the assistant's turns can hold tool calls or reasoning.")
        if content.reasoning:
            message["reasoning_content"] = content.reasoning
        if content.calls:
            message["tool_calls"] = content.calls
        if False in content.flags:
            if len(content.flags) > 1:
                raise ParseError(flags.PARTLY_TRAINED)
            message["weight"] = 0
        role = message["role"]
        if is_blank(content.text) and not (content.calls or content.reasoning):
            if content.results or (role == "system" and "tools" not in message):
                return content.results
            if role in ("user", "assistant") and "weight" not in message:
                raise ParseError(f"The {role}'s content is empty. Fill it in or remove the turn.")
        return [*content.results, self.place.made(message, content.paths)]


def _turns_of(given: Any, place: CellPath, number: int) -> Iterator[_Turn]:
    if isinstance(given, str) and given.startswith("{"):
        given = decoded(given, "It")
    if not isinstance(given, dict):
        example = '{"role": "user", "content": "…"}'
        raise ParseError(f"It must be like {example}, but is {brief(given)}.")
    for key in given.keys() - ("role", "content"):
        if (medium := images.unsupported_medium(key)) and not is_blank(given[key]):
            raise images.refusal_of(medium, "It")
    fields = place.open(given)
    if not is_blank(speaker := fields.take(*_ROLE_KEYS)):
        yield _spoken_turn(fields, speaker, number)
    elif fields.peek("type") not in (None, "message") and not fields.find("text"):
        yield _item_turn(fields, number)
    elif fields.find(*_EXCHANGE_KEYS["user"]):
        yield from _exchange(fields, number)
    else:
        raise ParseError("It has no role. Use system, user, assistant or tool.")


def _new_turn(role: Role, place: CellPath, number: int) -> _Turn:
    return _Turn(number, place, {"role": role, "content": ""}, Content(role == "assistant"))


def _spoken_turn(fields: Fields, given: Any, number: int) -> _Turn:
    speaker = fold(str(given))
    if speaker not in _ROLES:
        raise ParseError(
            f"The role {brief(given)} is unknown. Use system, user, assistant or tool."
        )
    turn = _new_turn(_ROLES[speaker], fields.place, number)
    content = turn.content
    body, place = fields.enter(*CONTENT_KEYS)
    content.paths["content"] = place.path
    if speaker in _CALLERS:
        content.add_calls(parse_calls(body, place))
        turn.joins_previous = True
    elif fields.peek("channel") == "analysis" and content.is_assistant:  # gpt-oss's reasoning
        fields.take("channel")
        content.add_reasoning(body, place)
        turn.joins_next = True
    else:
        is_data = _ROLES[speaker] == "tool" and not holds_parts(body)
        content.add(written(body) if is_data else body, place)
    if not fields.is_spent:  # most turns have only a role and a text
        _read_other_keys(fields, turn)
    _read_flags(fields, content)
    return turn


def _read_other_keys(fields: Fields, turn: _Turn) -> None:
    content, message = turn.content, turn.message
    in_parts = len(content.calls), len(content.reasoning)
    content.add_calls(parse_calls(*fields.enter(*_CALL_KEYS)))
    content.add_reasoning(*fields.enter(*REASONING_KEYS))
    if (len(content.calls), len(content.reasoning)) != in_parts:
        content.flags.add(None)  # the flags of the parts do not cover these
    content.text = images.placeholders(*fields.enter(*SYNONYMS["images"])) + content.text  # Ollama
    content.paths |= take_labels(fields, message, ("tool_call_id",))
    if message["role"] == "tool" and len(content.results) == 1:  # the turn only wraps its result
        take_labels(fields, content.results[0], ("tool_call_id",))
    if message["role"] == "system" and not is_blank(fields.peek("tools")):  # as Phi-4 reads them
        tools, place = fields.enter("tools")
        message["tools"], content.paths["tools"] = written(tools), place.path


def _read_flags(fields: Fields, content: Content) -> None:
    """Reads a turn's loss flags into `content`. A part without a flag inherits the turn's."""
    if not content.is_assistant:
        flags.take_context_flags(fields)
        return
    of_turn = flags.take_flags(fields, content.text)
    if of_turn is False and True in content.flags:
        raise ParseError(
            "It is marked as not to be trained, and a part of it as trained. Keep one."
        )
    content.flags = {of_turn if own is None else own for own in content.flags or {None}}


def _item_turn(fields: Fields, number: int) -> _Turn:
    """Reads an item of OpenAI's Responses: a call, a result or reasoning that has no role."""
    turn = _new_turn("assistant", fields.place, number)
    turn.content.add_part(fields)
    if turn.content.results:
        turn.message["role"], turn.content.is_assistant = "tool", False
    turn.joins_previous = turn.joins_next = True
    _read_flags(fields, turn.content)
    return turn


def _exchange(fields: Fields, number: int) -> Iterator[_Turn]:
    for role, keys in _EXCHANGE_KEYS.items():
        if fields.find(*keys):
            body, place = fields.enter(*keys)
            turn = _new_turn(role, place, number)
            turn.content.add(body, place)
            if role == "assistant":
                _read_flags(fields, turn.content)
            yield turn
