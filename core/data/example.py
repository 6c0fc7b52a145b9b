"""The canonical example: what every shape of row becomes, and what every algorithm consumes."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Path = tuple[str, ...]  # the keys that lead from a row to a piece of it, the column first
ITEM = "[]"  # in a path, any item of a list
CALL_ID = "call id"  # in `Origin.keys`, the id of the message's tool calls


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
    tools: NotRequired[str]  # JSON on a system turn, where some templates look for it
    weight: NotRequired[Literal[0]]  # an assistant turn that is context only


@dataclass(frozen=True)
class Row:
    """One record of a source. `line` is where it starts: a line, a sheet row or a row number."""

    line: int
    fields: dict[str, Any]


@dataclass(frozen=True)
class BadRow:
    """A record that cannot be used. `reason` names the cause and the fix, without the line."""

    line: int
    reason: str


@dataclass(frozen=True)
class SkippedRow(BadRow):
    """A well-formed record that its source leaves out. It is counted, and fails no plan."""


@dataclass(frozen=True)
class PredictedRow(Row):
    """A row that a model has answered. That completion takes the place of the row's own."""

    completion: Message
    completion_column: str  # its name in the predictions


class Origin(NamedTuple):
    """Where in its row a message was read."""

    path: Path
    role: str  # of its column
    keys: dict[str, Path]  # where the message's keys were read, if that is known more exactly


class Unused(NamedTuple):
    """A piece of a row that reaches no token."""

    path: Path
    reason: str
    fix: str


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
    # Where each of `turns` and each tool was read, and what else the row held.
    origins: list[Origin] = field(default_factory=list, compare=False)
    tool_paths: list[Path] = field(default_factory=list, compare=False)
    unused: list[Unused] = field(default_factory=list, compare=False)

    @property
    def turns(self) -> list[Message]:
        """All of its messages: `messages`, and then those of each reply."""
        return [*self.messages, *(message for reply in self.replies for message in reply)]
