"""Finds the pieces of a conversation that the chat template leaves out.

A piece is changed and the conversation is rendered again. If the text stays the same, the template
never wrote it. Templates treat like pieces alike, so each kind of piece is tried only once.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from core.data.chat import ChatFormat
from core.data.example import CALL_ID, Message, Path
from core.data.template import RowError

Tools = list[dict[str, Any]]
INLINE_REASONING = "inline reasoning"
_END_OF_THINKING = "</think>"
_MARK = "QQchanged"
# `ChatFormat` refuses a row or a template that loses these, and a weight is not for the template.
_CHECKED_ELSEWHERE = ("role", "content", "tool_calls", "weight")
_MOST_KINDS = 2000  # bounds the renderings for schemas whose keys all differ


class TemplateDrops:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._is_dropped: dict[Hashable, bool] = {}

    def in_messages(
        self, messages: list[Message], tools: Tools, replies: list[int]
    ) -> Iterator[tuple[int, str]]:
        """Yields (message index, piece) for each piece that no completion or prompt contains.

        `replies` holds the indices of the trained turns. For a prompt alone, it holds the prompt's
        length.
        """
        start = 0
        for reply in replies:
            asked = max(
                (i for i in range(start, reply) if messages[i]["role"] == "user"), default=0
            )
            for index in range(start, min(reply + 1, len(messages))):
                message = messages[index]
                # Templates keep more of a turn while it is the last, or after the last request.
                standing = (index == reply, index < asked, "tool_calls" in message)
                for piece in _pieces(message, is_trained=index == reply):
                    kind = (message["role"], piece, standing)
                    if kind not in self._is_dropped:
                        before = messages[: reply + 1] if index == reply else messages[:reply]
                        after = [*before[:index], _changed(message, piece), *before[index + 1 :]]
                        self._is_dropped[kind] = self._render_alike(
                            (before, tools), (after, tools), prompt=index < reply
                        )
                    if self._is_dropped[kind]:
                        yield index, piece
            start = reply + 1

    def in_tool(self, prompt: list[Message], tools: Tools, index: int) -> Iterator[Path]:
        """Yields the path of each key in a tool's definition that the prompt does not show."""

        def is_dropped_without(keys: Path) -> bool:
            changed = [*tools[:index], _without(tools[index], keys), *tools[index + 1 :]]
            return self._render_alike((prompt, tools), (prompt, changed), prompt=True)

        return self._in_schema(tools[index]["function"], ("function",), (), is_dropped_without)

    def _in_schema(
        self, schema: dict[str, Any], keys: Path, path: Path, is_dropped: Callable[[Path], bool]
    ) -> Iterator[Path]:
        """Yields the paths in a tool's schema that the template drops.

        `keys` lead to the schema. `path` is the same, with `*` for each parameter's name.
        """
        for key, value in schema.items():
            if key == "type" or value in ("", [], {}):
                continue
            kind = (path, key, str(schema.get("type")))
            if kind not in self._is_dropped and len(self._is_dropped) < _MOST_KINDS:
                self._is_dropped[kind] = is_dropped((*keys, key))
            if self._is_dropped.get(kind):
                yield (*path, key)
            elif key == "properties" and isinstance(value, dict):
                for name, inner in value.items():
                    if isinstance(inner, dict):
                        below = (*keys, key, name), (*path, key, "*")
                        yield from self._in_schema(inner, *below, is_dropped)
            elif key in ("parameters", "items") and isinstance(value, dict):
                yield from self._in_schema(value, (*keys, key), (*path, key), is_dropped)

    def _render_alike(
        self, one: tuple[list[Message], Tools], other: tuple[list[Message], Tools], *, prompt: bool
    ) -> bool:
        try:
            return self._chat.text(*one, prompt=prompt) == self._chat.text(*other, prompt=prompt)
        except RowError:  # a template that refuses the change has read the piece
            return False


def _pieces(message: Message, *, is_trained: bool) -> list[str]:
    pieces = [key for key in message if key not in _CHECKED_ELSEWHERE]
    if message["role"] in ("assistant", "tool") and not is_trained and message["content"].strip():
        pieces.append("content")
        if _END_OF_THINKING in message["content"]:
            pieces.append(INLINE_REASONING)
    if any("id" in call for call in message.get("tool_calls", ())):
        pieces.append(CALL_ID)
    return pieces


def _changed(message: Message, piece: str) -> Message:
    fields: dict[str, Any] = dict(message)
    if piece == CALL_ID:
        fields["tool_calls"] = [{**call, "id": _MARK} for call in message["tool_calls"]]
    elif piece == INLINE_REASONING:
        fields["content"] = message["content"].replace(_END_OF_THINKING, _MARK + _END_OF_THINKING)
    else:
        fields[piece] += _MARK
    return cast(Message, fields)


def _without(value: dict[str, Any], keys: Path) -> dict[str, Any]:
    if len(keys) == 1:
        return {key: held for key, held in value.items() if key != keys[0]}
    return {**value, keys[0]: _without(value[keys[0]], keys[1:])}
