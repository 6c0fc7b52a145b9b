"""Reads from a chat template how it writes reasoning, by rendering probes."""

import regex

from core.data.dialect import (
    ASK,
    CALL,
    CONTENT,
    PLAIN_REPLY,
    QUESTION,
    REASONING,
    TOOLS,
    Dialect,
    Tools,
)
from core.data.example import Message
from core.data.replies.markers import shared_start
from core.data.replies.thinking import THINK_TAGS, Thinking

_THOUGHT_TAG = regex.compile(r"</?([\w:]*(?:think|thought|reason)[\w:]*)>(\s*)\Z")
_LAST_TAG = regex.compile(r"[<\[][^<\[]*\Z")
_FIRST_TAG = regex.compile(r"[^>\]]*[>\]]")


def read_thinking(dialect: Dialect) -> Thinking | None:
    """Returns the template's reasoning markers, or None if it does not support reasoning."""
    if dialect.reasoning_key:
        return _around_field(dialect)
    # A template without a reasoning key may still open a reasoning block in the prompt, or strip
    # one from earlier turns.
    if tag := _THOUGHT_TAG.search(dialect.probe([ASK], [])):
        return _as_tags(tag[1], "\n" * ("\n" in tag[2]))
    inline = f"{THINK_TAGS.opening}{REASONING}{THINK_TAGS.closing}{CONTENT}"
    written = dialect.probe([ASK, {"role": "assistant", "content": inline}, ASK], [])
    return _as_tags("think", "\n") if CONTENT in written and REASONING not in written else None


def _as_tags(name: str, newline: str) -> Thinking:
    return Thinking(f"<{name}>{newline}", f"{newline}</{name}>{newline * 2}")


def _around_field(dialect: Dialect) -> Thinking | None:
    def written(messages: list[Message], tools: Tools) -> str:
        return dialect.probe(messages, tools).partition(QUESTION)[2]

    reasoned = written([ASK, {**PLAIN_REPLY, "reasoning_content": REASONING}], [])
    if REASONING not in reasoned:
        reasoned = written([ASK, {**CALL, "reasoning_content": REASONING}], TOOLS)
    before, _, after = reasoned.partition(REASONING)
    plain = written([ASK, PLAIN_REPLY], [])
    header = shared_start(before, written([ASK], []), plain, written([ASK, PLAIN_REPLY, ASK], []))
    opening = before.removeprefix(header)
    if not opening.strip():  # every turn opens with reasoning, so the header took the marker
        opening = tag[0] if (tag := _LAST_TAG.search(before)) else ""
    if CONTENT in after:
        closing = after.partition(CONTENT)[0]
        # Text that precedes the content even without reasoning, such as a channel's name, is not
        # part of the closing marker.
        own = closing.removesuffix(plain.partition(CONTENT)[0].removeprefix(header).lstrip())
        closing = own if own.strip() else closing
    else:
        closing = tag[0] if (tag := _FIRST_TAG.match(after)) else ""
    if not (opening.strip() and closing.strip()):
        return None
    return Thinking(opening, closing, header.rstrip().endswith(closing.strip()))
