"""What a grader on your own machine is given."""

from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(frozen=True)
class Answer:
    """One completion, with the row that prompted it. It has the attributes that a plug-in gets.

    The service works them all out. To try a grader yourself, give those that it reads:
    `grade(Answer(text="SELECT 1"))`.
    """

    text: str = ""
    """The completion without its thinking. It is empty if the thinking never ends."""
    completion: str = ""
    """All that was sampled, without the end-of-turn token."""
    whole: str = ""
    """The same, with the opening thinking marker if the prompt wrote that."""
    reasoning: str | None = None
    """The thinking, without its markers."""
    thinks_once_and_answers: bool = False
    """Whether the completion is one block of thinking that is not empty, followed by text."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The completion's well-formed tool calls, each with its `name` and `arguments`."""
    tokens: int | None = None
    """The completion's length."""
    finished: bool = True
    """Whether the model stopped before the length limit."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The prompt."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The tools that the prompt defines."""
    opened_thinking: bool = False
    """Whether the prompt ended inside a block of thinking."""
    opening: str = ""
    """The marker with which the prompt opened that block, if it is known."""
    reference: str | None = None
    """The row's own completion."""
    reference_calls: list[dict[str, Any]] = field(default_factory=list)
    """The tool calls of the row's own completion."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's columns."""
    line: int | None = None
    """The row's line in its file."""
    episode: list[dict[str, Any]] = field(default_factory=list)
    """With an environment, all messages after the prompt. `completion` is then the model's last."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    """The same or, without an environment, the completion as one message."""
    transcript: str = ""
    """The episode as one text."""
    ending: str | None = None
    """With an environment, `done` or the limit that ended the episode."""
    environment_reward: float | None = None
    """The sum of the rewards that the environment's class gave."""
    source_name: str | None = None
    """If the data is a list of sources, the name of the row's own."""

    @classmethod
    def from_payload(cls, attributes: dict[str, Any]) -> Self:
        """Returns the answer that the service sent. Attributes of a newer service are kept."""
        known = {each.name for each in fields(cls)}
        answer = cls(**{name: attributes[name] for name in known & attributes.keys()})
        vars(answer).update(attributes)
        return answer
