"""The request to try graders on a sample completion, and its result."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from core.spec.base import Record, Section
from core.spec.graders import Graders


class TrialMessage(Section):
    """One turn of a prompt."""

    role: Literal["system", "user", "assistant", "tool"]
    """Who speaks."""
    content: str = Field(max_length=1_000_000)
    """What is said."""


_Prompt = Annotated[
    Annotated[str, Field(max_length=1_000_000), Tag("<text>")]
    | Annotated[list[TrialMessage], Field(max_length=1000), Tag("<messages>")],
    Discriminator(lambda given: "<messages>" if isinstance(given, list) else "<text>"),
]


class GraderTrial(Section):
    """Graders, and a sample completion to try them on."""

    graders: Graders
    """The graders, as in a job's `algorithm.graders`."""
    completion: str = Field(max_length=1_000_000)
    """What a model might write, including its thinking."""
    prompt: _Prompt | None = None
    """The user's text, or a list of messages. Reward models and plug-ins read it."""
    reference: str | None = Field(None, max_length=1_000_000)
    """The row's own completion."""
    columns: dict[str, Any] = {}
    """The row's other columns."""
    tokens: int | None = Field(None, ge=0, le=10**9)
    """The completion's length in tokens, for a `length` grader that counts them."""
    opened_thinking: bool = False
    """Whether the chat template ends the prompt with `<think>`, so that the completion starts
    inside the thinking."""


class GraderTrialResult(Record):
    """The graders' scores for a sample completion."""

    reward: float
    """The weighted sum of the scores."""
    scores: dict[str, float]
    """Each grader's score before weighting, by name."""
    answer: str
    """What the graders saw: the completion without its thinking."""
