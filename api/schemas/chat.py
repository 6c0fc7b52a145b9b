"""The responses of the chat, score and model routes, in OpenAI's form."""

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
    """What it is. An `alias` is another name of a job or a checkpoint: one that a user has set, or
    the `ft:` name that OpenAI's routes gave it."""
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
    """Tokens generated, including end-of-turn tokens."""
    total_tokens: int
    """Their sum."""


class Logprobs(Record):
    """The log-probabilities of a completion's tokens."""

    content: list[TokenLogprob]
    """One for each token, except the end-of-turn token."""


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
    """One completion."""

    index: int
    """Its index among the `n` completions."""
    message: AssistantMessage
    """The completion."""
    logprobs: Logprobs | None
    """Its tokens' log-probabilities, if they were asked for."""
    finish_reason: FinishReason
    """Why it ended. `length` means that it reached the token limit."""


class ChatCompletion(Record):
    """The completions of a conversation."""

    id: str
    """Its id. The completion is not stored, so the id cannot be looked up."""
    object: Literal["chat.completion"] = "chat.completion"
    """The kind of object."""
    created: int
    """When it was asked for."""
    model: str
    """The model, as it was named."""
    system_fingerprint: str
    """The kind of device, the precision and any quantisation, such as `cpu-float32-nf4`."""
    choices: list[Choice]
    """The completions."""
    usage: Usage
    """The tokens read and generated."""


class Score(Record):
    """One completion's score."""

    index: int
    """Its index in `completions`."""
    score: float
    """Higher is better. Only scores by one model, for one prompt, can be compared."""


class Scores(Record):
    """A reward model's scores."""

    object: Literal["list"] = "list"
    """The kind of object."""
    data: list[Score]
    """One for each completion, in order."""
    has_more: Literal[False] = False
    """Always false."""
    model: str
    """The model, as it was named."""
    system_fingerprint: str
    """The kind of device, the precision and any quantisation."""
    usage: Usage
    """The tokens read."""
