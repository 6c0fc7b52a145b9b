"""Finds tool calls in a completion, by the text that a template writes around them.

Every format is `opening CALL (separator CALL)* closing`. Formats differ in those three texts, and
in the notation of one call.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import regex

from core.data.example import FunctionCall
from core.data.replies.markers import unfinished_at

NAME = r"[\w.:/-]+"
Tools = list[dict[str, Any]]
_MOST_TRIES = 2000  # parse attempts in one completion, so that one full of markers is quick


@dataclass(frozen=True)
class JsonObject:
    """A call written as `{"name": "find", "arguments": {"place": "Oslo"}}`. The keys may differ."""

    name_key: str = "name"
    arguments_key: str = "arguments"

    def read(self, text: str, _: Tools) -> tuple[Any, Any]:
        call = json.loads(text)
        return call[self.name_key], call[self.arguments_key]


@dataclass(frozen=True)
class NameThenArguments:
    """A call written as a name and then its arguments, in JSON or in Python.

    Examples are `find{"place": "Oslo"}` and `find(place="Oslo"`. The last bracket of the Python
    form belongs to the format's `closing`.
    """

    after_name: str  # a pattern
    language: Literal["json", "python"]
    quote: str | None = None  # the string delimiter, for JSON with unquoted keys

    def read(self, text: str, _: Tools) -> tuple[Any, Any]:
        name, arguments = _name_and_rest(self.after_name, text)
        if self.language == "python":
            return name, _python_arguments(arguments)
        if self.quote is None:
            return name, json.loads(arguments)
        settings = {"unquoted_keys": True, "string_delims": [[self.quote, self.quote]]}
        return name, _parse(arguments, "json", settings)


@dataclass(frozen=True)
class TaggedArguments:
    """A call written as `find<key>place</key><value>Oslo</value>`. Strings have no quotes."""

    after_name: str  # a pattern
    argument: str  # a pattern with the groups `key` and `value`, and `is_text` if it can tell

    def read(self, text: str, tools: Tools) -> tuple[Any, Any]:
        name, rest = _name_and_rest(self.after_name, text)
        arguments, position = {}, 0
        while rest[position:].strip():
            found = regex.match(self.argument, rest, pos=position, flags=regex.DOTALL)
            if not found:
                raise ValueError("This is not an argument.")
            key, position = found["key"], found.end()
            is_text = found.groupdict().get("is_text") or _takes_text(tools, name, key)
            arguments[key] = found["value"] if is_text else _typed(found["value"])
        return name, arguments


@dataclass(frozen=True)
class CallFormat:
    """How a template writes tool calls.

    `opening`, `separator` and `closing` are regular expressions. With an empty `opening`, a call is
    the whole completion.
    """

    opening: str
    separator: str | None  # None if a completion can hold only one call
    closing: str
    notation: JsonObject | NameThenArguments | TaggedArguments

    def split(self, text: str, tools: Tools) -> tuple[str, list[FunctionCall]]:
        """Returns the text with its well-formed calls removed, and the calls. Broken ones stay."""
        kept, position, tries = "", 0, iter(range(_MOST_TRIES))
        calls: list[FunctionCall] = []
        for opened in regex.finditer(self.opening or r"\A", text):
            if opened.start() < position:
                continue
            found, end = self._block(text, opened.end(), tools, tries)
            if found:
                kept += text[position : opened.start()]
                calls, position = calls + found, end
        return kept + text[position:], calls

    def may_start_at(self, text: str) -> int:
        """Returns where a call starts, or may be starting, in an unfinished completion."""
        return unfinished_at(self.opening or r"\A\s*\{", text)

    def _block(
        self, text: str, start: int, tools: Tools, tries: Iterator[int]
    ) -> tuple[list[FunctionCall], int]:
        """Returns the consecutive calls from `start`, and the position where their block ends.

        Calls that no `closing` follows are left out.
        """
        calls: list[FunctionCall] = []
        closed_calls, end = 0, 0
        while found := self._call_at(text, start, tools, tries):
            call, end_of_call = found
            calls.append(call)
            if closed := regex.match(self._closing, text, pos=end_of_call):
                closed_calls, end = len(calls), closed.end()
            separated = self.separator and regex.match(self.separator, text, pos=end_of_call)
            if not separated:
                break
            start = separated.end()
        return calls[:closed_calls], end

    def _call_at(
        self, text: str, start: int, tools: Tools, tries: Iterator[int]
    ) -> tuple[FunctionCall, int] | None:
        """Returns the call at `start` and its end, or None if there is no well-formed call.

        It tries each possible end, because a closing marker may also occur inside a string.
        """
        endings = "|".join(filter(None, [self._closing, self.separator]))
        for _, end in zip(tries, regex.finditer(endings, text, pos=start), strict=False):
            try:
                name, arguments = self.notation.read(text[start : end.start()], tools)
                json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
            except (ValueError, KeyError, TypeError, RecursionError):
                continue
            if isinstance(name, str) and isinstance(arguments, dict):
                return {"name": name, "arguments": arguments}, end.start()
        return None

    @property
    def _closing(self) -> str:
        return self.closing or r"\Z"


TOOL_CALL_TAGS = CallFormat("<tool_call>", None, "</tool_call>", JsonObject())


def _name_and_rest(after_name: str, text: str) -> tuple[str, str]:
    found = regex.match(rf"\s*({NAME})\s*{after_name}", text)
    if not found:
        raise ValueError("The call has no name.")
    return found[1], text[found.end() :]


def _takes_text(tools: Tools, name: str, key: str) -> bool:
    """Whether the tool's schema allows a string for this argument, so `75001` stays text."""
    for function in (tool["function"] for tool in tools):
        if function["name"] == name:
            try:
                schema = function["parameters"]["properties"][key]
                choices = [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])]
                return any("string" in choice.get("type", "") for choice in choices)
            except (KeyError, TypeError, AttributeError):
                return False
    return False


def _typed(value: str) -> Any:
    """Reads a value as JSON, or as Python, which some templates write. Any other is a string."""
    try:
        return json.loads(value)
    except ValueError:
        try:
            return _python_arguments(f"value={value}")["value"]
        except ValueError:
            return value


def _python_arguments(text: str) -> Any:
    [call] = _parse(f"[call({text})]", "python-call-list", {})
    return call["arguments"]


def _parse(text: str, parser: str, settings: dict[str, Any]) -> Any:
    # Not at the top: importing transformers would slow the start of each grader's process.
    from transformers.utils.chat_parsing.content_parsers import parse_content

    return parse_content(text, parser, settings)
