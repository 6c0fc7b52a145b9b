"""The canonical example: what every shape of row becomes, and what every algorithm consumes."""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    type: Literal["function"]
    function: FunctionCall
    id: NotRequired[str]


class Message(TypedDict):
    """One turn, as chat templates expect it. Optional keys are absent, never null or empty."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[Literal[0]]  # an assistant turn that is context only


@dataclass(frozen=True)
class Row:
    """One record of a source. `line` is where it starts: a line, a sheet row or a row number."""

    line: int
    fields: dict[str, Any]


@dataclass(frozen=True)
class BadRow:
    """A record that cannot be used. `reason` names the cause and the mend, without the line."""

    line: int
    reason: str


@dataclass(frozen=True)
class Example:
    """One row, whatever its shape was.

    | The row was | It sets |
    |---|---|
    | a document | `text` |
    | a conversation, or a prompt with its completion | `messages`, replies included |
    | a prompt alone | `messages`, ending before any reply |
    | a pair or a ranking | `messages` (the shared prompt) and `replies`, best first |
    | a good or bad reply | `messages` (the prompt), one entry in `replies`, and `label` |
    """

    line: int
    shape: str  # the detected shape, for the plan
    text: str | None = None
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    replies: list[list[Message]] = field(default_factory=list)
    label: bool | None = None
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # all, for graders
