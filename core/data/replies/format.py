"""Splitting what a model wrote into its reasoning, its text and its tool calls."""

from dataclasses import dataclass

import regex

from core.data.example import FunctionCall
from core.data.replies.calls import CallFormat, Tools
from core.data.replies.markers import loosely, unfinished_at
from core.data.replies.thinking import Thinking


@dataclass(frozen=True)
class Reply:
    reasoning: str | None  # None if the completion has no reasoning block
    content: str
    calls: list[FunctionCall]


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Thinking | None = None
    # What the template writes around the content: a space, or markers such as a channel's name.
    text_openings: tuple[str, ...] = ()
    text_closings: tuple[str, ...] = ()
    calls: tuple[CallFormat, ...] = ()
    header: str = ""  # the turn's header, if the model must write it itself after a tool's result

    def opening_in(self, prompt: str) -> str:
        """Returns the opening marker if the prompt ends inside a reasoning block, or else ""."""
        stem, thought = self.thinking.split_prompt(prompt) if self.thinking else (prompt, "none")
        return prompt[len(stem) :] if thought == "open" else ""

    def split(self, reply: str, tools: Tools | None, *, has_ended: bool = True) -> Reply:
        """Splits a completion into its reasoning, content and tool calls.

        The caller puts `opening_in(prompt)` before the completion. If `tools` is None, calls stay
        in the text. An unfinished completion gives no calls, and only text that later tokens cannot
        change.
        """
        is_in_header = not has_ended and self.header.startswith(reply)
        reasoning, text = None, "" if is_in_header else reply.removeprefix(self.header)
        if self.thinking:
            reasoning, text = self.thinking.split(text, has_ended=has_ended)
        calls: list[FunctionCall] = []
        for call_format in self.calls if tools is not None else ():
            if not has_ended:
                text = text[: call_format.may_start_at(text)].rstrip()
            elif not calls:
                text, calls = call_format.split(text, tools or [])
        text = self._unwrapped(text, has_ended)
        return Reply(reasoning, text.rstrip() if calls else text, calls)

    def _unwrapped(self, text: str, has_ended: bool) -> str:
        for opening in self.text_openings:
            pattern = regex.escape(opening) if opening.isspace() else rf"\s*{loosely(opening)}\n?"
            if found := regex.match(pattern, text, partial=not has_ended):
                text = text[found.end() :]
                break
        for closing in self.text_closings:
            pattern = rf"\s*{loosely(closing)}\s*\Z"
            if not has_ended:
                text = text[: unfinished_at(pattern, text)]
            elif found := regex.search(pattern, text):
                text = text[: found.start()]
        return text
