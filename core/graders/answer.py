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
    """Raised when a grader cannot give a score.

    The message names the cause and the fix. The caller adds the grader's name and the row's line.
    A grader that was given several completions says in `answers` which of them it failed on.
    """

    def __init__(self, message: str, answers: "list[Answer] | None" = None) -> None:
        super().__init__(message)
        self.answers = answers


@dataclass(frozen=True)
class Answer:
    """One completion, with the row that prompted it."""

    messages: list[Message] = field(default_factory=list)  # the prompt
    completion: str = ""  # all that was sampled, without the stop token
    reference: str | None = None  # the row's own completion
    columns: dict[str, Any] = field(default_factory=dict)
    tokens: int | None = None
    finished: bool = True  # the model stopped before the length limit
    opened_thinking: bool = False  # the prompt ended inside a reasoning block
    line: int | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)  # the tools that the prompt defines
    # The model's own format. `<think>` and `<tool_call>` tags are read too, as a prompt may ask for
    # them.
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    opening: str = ""  # the marker with which the prompt opened the reasoning, if that is known
    reference_calls: list[FunctionCall] = field(default_factory=list)  # the reference's tool calls
    # With an environment: the episode's messages after the prompt, `done` or the limit that ended
    # it, and the sum of a class's rewards. `completion` is then its last, and `tokens` counts all.
    episode: list[dict[str, Any]] = field(default_factory=list)
    ending: str | None = None
    environment_reward: float | None = None
    source_name: str | None = None  # if the data is a list of sources, that of the row

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The messages after the prompt: those of the episode, or else the one completion."""
        alone = {"role": "assistant", "content": self.text, "completion": self.whole}
        return self.episode or [alone]

    @property
    def transcript(self) -> str:
        """The episode after the prompt, each message under its role. Empty if there is none."""
        texts = (f"[{t['role']}]\n{t.get('completion', t['content'])}" for t in self.episode)
        return "\n\n".join(texts)

    @property
    def whole(self) -> str:
        """The whole completion, with the reasoning's opening marker if the prompt wrote that."""
        return (self.opening or THINK * self.opened_thinking) + self.completion

    @property
    def text(self) -> str:
        """The completion without its reasoning. It is empty if the reasoning never closes."""
        return without_thinking(self.reply_format.split(self.whole, None).content)

    @property
    def reasoning(self) -> str | None:
        """The reasoning that the completion starts with, without its markers, or None."""
        return self._thought()[1]

    @property
    def thinks_once_and_answers(self) -> bool:
        """Whether the completion is exactly one non-empty reasoning block, followed by text."""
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
    """Returns a grader's result as a float. Raises GraderFault unless it is a finite number."""
    try:
        score = float(value) if hasattr(type(value), "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array, or a huge integer
        score = math.nan
    if isinstance(value, str) or not math.isfinite(score):
        raise GraderFault(f"It returned {reprlib.repr(value)}. It must return a finite number.")
    return score
