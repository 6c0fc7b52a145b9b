"""What the routes for trying models answer, in OpenAI's form."""

from typing import Literal

from core.protocol.chat import FinishReason, TokenLogprob, ToolCall
from core.spec.base import Record
from core.store.catalog import Kind


class ModelView(Record):
    """A model that can be tried."""

    id: str
    """Give this as `model`."""
    object: Literal["model"] = "model"
    """The kind of object."""
    created: int
    """When its weights were written; 0 for a base model."""
    owned_by: str
    """The owner of its job; `system` for a base model."""
    kind: Kind
    """What it is. An `alias` is the `ft:` name of a job or a checkpoint that is listed too."""
    job_id: str | None
    """The job that made it."""
    name: str | None
    """That job's name."""
    algorithm: str | None
    """That job's algorithm. The model of a `reward` job is for `POST /v1/scores`."""
    step: int | None
    """A checkpoint's step."""


class Usage(Record):
    """Counts of tokens."""

    prompt_tokens: int
    """Tokens read, the template's included."""
    completion_tokens: int
    """Tokens written, stop tokens included."""
    total_tokens: int
    """Their sum."""


class Logprobs(Record):
    """How likely an answer's tokens were."""

    content: list[TokenLogprob]
    """One for each token, but for the stop token."""


class AssistantMessage(Record):
    """What the model wrote."""

    role: Literal["assistant"] = "assistant"
    """The speaker."""
    content: str | None
    """The text. Null if the model only called tools."""
    reasoning_content: str | None
    """What the model thought first, if its chat template has a form for reasoning."""
    tool_calls: list[ToolCall] | None
    """The calls, if the request gave `tools` and the model wrote any."""


class Choice(Record):
    """One answer."""

    index: int
    """Its place among the `n`."""
    message: AssistantMessage
    """The answer."""
    logprobs: Logprobs | None
    """If they were asked for."""
    finish_reason: FinishReason
    """`length` if it was cut off at the most tokens."""


class ChatCompletion(Record):
    """The answers to a conversation."""

    id: str
    """Its id. Nothing is kept under it."""
    object: Literal["chat.completion"] = "chat.completion"
    """The kind of object."""
    created: int
    """When it was asked for."""
    model: str
    """The model, as it was named."""
    system_fingerprint: str
    """The kind of device, the precision and any quantisation, such as `cpu-float32-nf4`."""
    choices: list[Choice]
    """The answers."""
    usage: Usage
    """What was read and written."""


class Score(Record):
    """One reply's score."""

    index: int
    """Its place in `completions`."""
    score: float
    """Higher is better. Only scores by one model, for one prompt, can be compared."""


class Scores(Record):
    """A reward model's scores."""

    object: Literal["list"] = "list"
    """The kind of object."""
    data: list[Score]
    """One for each reply, in order."""
    has_more: Literal[False] = False
    """Always false."""
    model: str
    """The model, as it was named."""
    system_fingerprint: str
    """The kind of device, the precision and any quantisation."""
    usage: Usage
    """What was read."""
