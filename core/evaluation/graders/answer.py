"""What a grader is given, and what it must give back."""

import math
import reprlib
from dataclasses import dataclass, field
from typing import Any

from core.data.example import Message

THINK, END_THINK = "<think>", "</think>"


class GraderFault(Exception):
    """No score can be given. The message names the cause and the mend, without grader or line."""


@dataclass(frozen=True)
class Answer:
    """One completion, with the row that prompted it."""

    messages: list[Message] = field(default_factory=list)  # the prompt
    completion: str = ""  # all that was sampled, without the stop token
    reference: str | None = None  # the row's own reply
    columns: dict[str, Any] = field(default_factory=dict)
    tokens: int | None = None
    finished: bool = True  # it stopped by itself
    opened_thinking: bool = False  # the prompt ended inside an open <think>
    line: int | None = None

    @property
    def text(self) -> str:
        """The answer alone: without the thinking, and empty if that never closes."""
        return without_thinking(THINK * self.opened_thinking + self.completion)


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
