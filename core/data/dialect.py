"""Gives messages to a chat template in the keys and types that it reads.

Templates drop what they do not know without an error, so every choice is made by rendering a probe:
a short conversation with a mark in the part that is being tested.
"""

import json
from functools import cached_property
from itertools import product
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from core.data.example import Message, ToolCall
from core.data.images import marks
from core.data.template import RowError, render

Tools = list[dict[str, Any]]
Part = Literal[
    "system messages",
    "tool definitions",
    "tool calls",
    "several tool calls in one reply",
    "tool results",
]

MARK, QUESTION, CONTENT, REASONING = "QQmark", "QQquestion", "QQcontent", "QQreasoning"
FUNCTION, CALL_ID = "QQfunction", "QQcall00"  # one more digit gives Mistral's id length
ASK: Message = {"role": "user", "content": QUESTION}
PLAIN_REPLY: Message = {"role": "assistant", "content": CONTENT}
RESULT: Message = {"role": "tool", "content": MARK, "name": FUNCTION, "tool_call_id": f"{CALL_ID}1"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


def probe_tool(name: str = FUNCTION) -> dict[str, Any]:
    place = {"place": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": place, "required": ["place"]}
    function = {"name": name, "description": "Finds it.", "parameters": parameters}
    return {"type": "function", "function": function}


def probe_calls(*arguments: dict[str, Any]) -> Message:
    """Returns an assistant message that calls the probe's tool once with each set of arguments."""
    calls: list[ToolCall] = [
        {
            "type": "function",
            "id": f"{CALL_ID}{number}",
            "function": {"name": FUNCTION, "arguments": each},
        }
        for number, each in enumerate(arguments, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


TOOLS, CALL = [probe_tool()], probe_calls({"place": "QQplace"})
_PROBES: dict[Part, tuple[list[Message], Tools]] = {
    "system messages": ([{"role": "system", "content": MARK}, ASK], []),
    "tool definitions": ([ASK], [probe_tool(MARK)]),
    "tool calls": ([ASK, probe_calls({"place": MARK})], TOOLS),
    "several tool calls in one reply": (
        [ASK, probe_calls({"place": "here"}, {"place": MARK}, {"place": "there"})],
        TOOLS,
    ),
    "tool results": ([ASK, CALL, RESULT], TOOLS),
}


class Dialect:
    """Renders conversations with one tokenizer's template. `arguments` are its variables."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any] | None = None
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments or {}

    def render(self, messages: list[Message], tools: Tools, *, prompt: bool) -> str:
        """Returns the conversation as text. With `prompt`, it ends where a completion starts."""
        return self._run([self._translated(message) for message in messages], tools, prompt)

    def probe(self, messages: list[Message], tools: Tools) -> str:
        """Renders a probe, or returns "" if the template refuses it.

        The probe is rendered as a prompt unless its last message is the assistant's.
        """
        return self._try([self._translated(message) for message in messages], tools)

    def keeps(self, part: Part) -> bool:
        """Whether the template writes this part of a conversation, and does not drop it."""
        return _shows_mark(self.probe(*_PROBES[part]))

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message key from which the template reads reasoning, or None.

        A tool call is tried too, because some templates write reasoning only before one.
        """
        for (reply, tools), key in product([(PLAIN_REPLY, []), (CALL, TOOLS)], _REASONING_KEYS):
            if REASONING in self._try([dict(ASK), {**reply, key: REASONING}], tools):
                return key
        return None

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Whether content must be a list of parts, as in the templates of some vision models."""
        exchange: list[dict[str, Any]] = [dict(ASK), dict(PLAIN_REPLY)]

        def is_written(messages: list[dict[str, Any]]) -> bool:
            try:
                text = render(self._tokenizer, messages, [], self._arguments, prompt=False)
            except RowError:
                return False
            return QUESTION in text and CONTENT in text

        return not is_written(exchange) and is_written(list(map(_with_parts, exchange)))

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be JSON text, and whether its content must be null."""
        [ask, call], tools = _PROBES["tool calls"]
        for is_null, is_text in product([False, True], repeat=2):
            if _shows_mark(self._try([dict(ask), _as_call(dict(call), is_text, is_null)], tools)):
                return is_text, is_null
        return False, False

    def _translated(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = dict(message)
        if "reasoning_content" in fields and self.reasoning_key:
            fields[self.reasoning_key] = fields.pop("reasoning_content")
        return _as_call(fields, *self._call_form) if "tool_calls" in fields else fields

    def _try(self, messages: list[dict[str, Any]], tools: Tools) -> str:
        try:
            return self._run(messages, tools, messages[-1]["role"] != "assistant")
        except RowError:
            return ""

    def _run(self, messages: list[dict[str, Any]], tools: Tools, prompt: bool) -> str:
        messages = [
            _with_parts(message)
            if self._reads_only_parts or marks.OPEN in (message["content"] or "")
            else message
            for message in messages
        ]
        return render(self._tokenizer, messages, tools, self._arguments, prompt=prompt)


def parts_used(messages: list[Message], tools: Tools) -> list[Part]:
    """Returns the optional parts, such as tool calls, that a conversation has."""
    used: dict[Part, bool] = {
        "system messages": any(message["role"] == "system" for message in messages),
        "tool calls": any("tool_calls" in message for message in messages),
        "several tool calls in one reply": any(m.get("tool_calls", [])[1:] for m in messages),
        "tool definitions": bool(tools),
        "tool results": any(message["role"] == "tool" for message in messages),
    }
    return [part for part, is_used in used.items() if is_used]


def _shows_mark(text: str) -> bool:
    # Python's own notation for a dict is not JSON, and no server would parse it.
    return MARK in text and f"'{MARK}'}}" not in text


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = marks.as_parts(message["content"] or "")
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _as_call(message: dict[str, Any], is_text: bool, is_null: bool) -> dict[str, Any]:
    calls = [_with_text_arguments(call) if is_text else call for call in message["tool_calls"]]
    content = (message["content"] or None) if is_null else message["content"]
    return {**message, "content": content, "tool_calls": calls}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
