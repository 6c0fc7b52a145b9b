"""The canonical example: what every shape of row becomes, and what every algorithm consumes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Path = tuple[str, ...]  # the keys that lead from a row to a piece of it, the column first
ITEM = "[]"  # in a path, any item of a list
CALL_ID = "call id"  # the key in `Origin.keys` for the ids of a message's tool calls
ReadFile = Callable[[str], bytes]  # returns the file that a row names, or raises ParseError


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
    content: str  # An image stands in it as a mark: see `core.data.images.marks`.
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


@dataclass(frozen=True, eq=False)
class RowWithFiles(Row):
    """A row of a table that came with files, which its cells may name.

    It is compared as a `Row` is, since each reading of a table makes a new `read_file`.
    """

    __slots__ = ("read_file",)  # This keeps it out of `vars(row)`, from which rows are hashed.
    read_file: ReadFile


@dataclass(frozen=True)
class BadRow:
    """A record that cannot be used. `reason` names the cause and the fix, without the line."""

    line: int
    reason: str


@dataclass(frozen=True)
class SkippedRow(BadRow):
    """A well-formed record that its source leaves out. It is counted, and fails no plan."""


@dataclass(frozen=True)
class PredictedRow(RowWithFiles):
    """A row with a model's prediction, which replaces the row's own completion."""

    completion: Message
    completion_column: str  # the completion's column in the predictions


class ImageFile(NamedTuple):
    title: str  # how an error about it begins
    content: bytes
    paths: tuple[str, ...] = ()  # by which the row names it, unless it is in the row itself


class ImageSpan(TypedDict):
    """An image's place in a sequence: from its first token that takes a feature, to its last.

    `end` is exclusive.
    """

    key: str
    start: int
    end: int


class Origin(NamedTuple):
    """The place in a row from which a message was read."""

    path: Path
    role: str  # the role of its column
    keys: dict[str, Path]  # where the message's keys were read, if that is known more exactly


class Unused(NamedTuple):
    """A piece of a row that does not end up in the tokens, with the reason and the fix."""

    path: Path
    reason: str
    fix: str


@dataclass(frozen=True)
class Example:
    """One row in the canonical form, whatever its shape in the file.

    A document sets `text`. A conversation, or a prompt with its completion, sets `messages`,
    completions included. A prompt alone sets `messages`, without a final assistant turn.

    A pair or a ranking sets `messages` to the shared prompt and `replies` to the completions, best
    first. A completion labelled good or bad sets `messages` to the prompt, one entry in `replies`,
    and `label`.
    """

    line: int
    shape: str  # the detected shape, for the plan
    text: str | None = None
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    replies: list[list[Message]] = field(default_factory=list)
    label: bool | None = None
    images: dict[str, ImageFile] = field(default_factory=dict, compare=False)  # by key
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # the raw row, for graders
    # Where each of `turns` and each tool was read, and what else the row held.
    origins: list[Origin] = field(default_factory=list, compare=False)
    tool_paths: list[Path] = field(default_factory=list, compare=False)
    unused: list[Unused] = field(default_factory=list, compare=False)
    source_name: str | None = field(default=None, compare=False)  # if its source is in a list

    @property
    def turns(self) -> list[Message]:
        """All messages of the example: `messages`, and then those of each completion."""
        return [*self.messages, *(message for reply in self.replies for message in reply)]
