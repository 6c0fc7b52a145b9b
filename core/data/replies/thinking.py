"""The markers around a model's reasoning, and how a prompt or a completion is split at them."""

from dataclasses import dataclass
from typing import Literal

import regex

from core.data.replies.markers import loosely, unfinished_at

Thought = Literal["none", "open", "closed"]
_LONGEST_ENDING = 400  # characters; enough of a prompt's end to hold an empty reasoning block


@dataclass(frozen=True)
class Thinking:
    """The markers of a reasoning block, as the template writes them, with their white space."""

    opening: str
    closing: str
    closes_with_header: bool = False  # the closing is also the header that ends every prompt

    def split_prompt(self, prompt: str) -> tuple[str, Thought]:
        """Returns the prompt without its trailing reasoning block, and that block's state."""
        opening, closing = loosely(self.opening), loosely(self.closing)
        optional = "" if self.closes_with_header else "?"
        ending = rf"(?:(?:{opening}\s*){optional}(?P<closed>{closing})|{opening})\s*\Z"
        found = regex.search(ending, prompt, pos=max(len(prompt) - _LONGEST_ENDING, 0))
        if not found:
            return prompt, "none"
        return prompt[: found.start()], "closed" if found["closed"] else "open"

    def split(self, reply: str, *, has_ended: bool = True) -> tuple[str | None, str]:
        """Returns the completion's leading reasoning, or None, and the text after it.

        In an unfinished completion, text that may yet become a marker is left out of both.
        """
        opening, closing = r"\s*" + loosely(self.opening), loosely(self.closing)
        opened = regex.match(opening, reply, partial=not has_ended)
        if not opened:
            return None, reply
        if opened.partial:
            return None, ""
        rest = reply[opened.end() :]
        if closed := regex.search(closing, rest):
            return rest[: closed.start()].strip(), rest[closed.end() :].lstrip()
        return (rest if has_ended else rest[: unfinished_at(closing, rest)]).strip(), ""

    def is_closed_in(self, text: str) -> bool:
        return regex.search(loosely(self.closing), text) is not None


THINK_TAGS = Thinking("<think>", "</think>")
