"""What a grader is given, and what it must give back."""

import math
import reprlib
from dataclasses import dataclass, field
from typing import Any

from core.data.example import FunctionCall, Message
from core.data.replies.calls import TOOL_CALL_TAGS
from core.data.replies.format import ReplyFormat
from core.data.replies.thinking import THINK_TAGS, Thinking

THINK, END_THINK = THINK_TAGS.opening, THINK_TAGS.closing


class GraderFault(Exception):
    """No score can be given. The message names the cause and the fix, without grader or line."""


@dataclass(frozen=True)
class Answer:
    """One completion, with the row that prompted it."""

    messages: list[Message] = field(default_factory=list)  # the prompt
    completion: str = ""  # all that was sampled, without the stop token
    reference: str | None = None  # the row's own reply
    columns: dict[str, Any] = field(default_factory=dict)
    tokens: int | None = None
    finished: bool = True  # it stopped by itself
    opened_thinking: bool = False  # the prompt ended inside an open thought
    line: int | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # those that the prompt defines
    # The model's own. `<think>` and `<tool_call>` are read too, as a prompt may ask for them.
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    opening: str = ""  # the marker with which the prompt opened the thought, if that is known
    reference_calls: list[FunctionCall] = field(default_factory=list)  # in the row's own reply

    @property
    def whole(self) -> str:
        """The completion as it was written, after the thought's marker if the prompt wrote that."""
        return (self.opening or THINK * self.opened_thinking) + self.completion

    @property
    def text(self) -> str:
        """The answer alone: without the thinking, and empty if that never closes."""
        return without_thinking(self.reply_format.split(self.whole, None).content)

    @property
    def reasoning(self) -> str | None:
        """The thought that the completion starts with, without its markers. None if it has none."""
        return self._thought()[1]

    @property
    def thinks_once_and_answers(self) -> bool:
        """Whether the completion is one thought with text in it, and then an answer."""
        markers, reasoning, rest = self._thought()
        opens_again = markers.opening.strip() in f"{reasoning}{rest}"
        closes_again = not markers.closes_with_header and markers.is_closed_in(rest)
        return bool(reasoning and self.text) and not (opens_again or closes_again)

    @property
    def tool_calls(self) -> list[FunctionCall]:
        """The well-formed calls after the thinking, each with its `name` and `arguments`."""
        own = self.reply_format.split(self.whole, self.tools).calls
        return own or TOOL_CALL_TAGS.split(self.text, self.tools)[1]

    def _thought(self) -> tuple[Thinking, str | None, str]:
        own = self.reply_format.split(self.whole, None)
        if self.reply_format.thinking and own.reasoning is not None:
            return self.reply_format.thinking, own.reasoning, own.content
        return THINK_TAGS, *THINK_TAGS.split(own.content)


def without_thinking(reply: str) -> str:
    after = reply.rpartition(END_THINK)[2]
    return "" if THINK in after else after.strip()


def as_score(value: Any) -> float:
    try:
        score = float(value) if hasattr(type(value), "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array, or a huge integer
        score = math.nan
    if isinstance(value, str) or not math.isfinite(score):
        raise GraderFault(f"It returned {reprlib.repr(value)}. It must return a finite number.")
    return score
