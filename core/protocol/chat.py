"""The messages between the API, a worker and its chat process."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from core.protocol.hub import HubUser
from core.protocol.tasks import Access, Failed, Parent
from core.spec.base import Record
from core.spec.chat import ChatRequest, ScoreRequest
from core.spec.hardware import Device
from core.spec.vocabulary import Vocabulary
from core.spec.weights import Dtype

HOST = "cpu"  # the device id of the CPU and host memory, when chat runs there


class Trained(BaseModel):
    """A job or a checkpoint, with the settings from its plan that its files do not record."""

    job_id: str
    parent: Parent
    vocabulary: Vocabulary
    dtype: Dtype
    system_prompt: str | None = None


class Question(BaseModel):
    """A chat or score request, which the API passes to the chat process in a file."""

    request: ChatRequest | ScoreRequest
    trained: Trained | None = None  # None for a hub id or a folder


class ServingTask(BaseModel):
    """What a chat process is started with."""

    access: Access
    jobs_folder: Path
    devices: list[Device]


class Prepare(BaseModel):
    """Asks the chat process to find the model and tokenise. It loads no weights, and sends back
    `Prepared`."""

    kind: Literal["prepare"] = "prepare"
    question: Path
    hub_user: HubUser | None = None  # the caller, as one process serves every user


class Proceed(BaseModel):
    """Asks the chat process to run the request that it last prepared, within this much memory."""

    kind: Literal["proceed"] = "proceed"
    device: str
    memory_bytes: int


class Abandon(BaseModel):
    """Asks the chat process to stop generating, if it is."""

    kind: Literal["abandon"] = "abandon"


class Prepared(BaseModel):
    kind: Literal["prepared"] = "prepared"
    base: str  # equal for requests that one loaded model can serve
    memory_bytes: dict[str, int]  # the estimated peak, on each device that could hold it


class TokenLogprob(Record):
    """A token that was written."""

    token: str
    """Its text."""
    logprob: float
    """Its log-probability at the request's temperature, or at temperature 1 if that is 0."""
    bytes: list[int] | None
    """Its UTF-8 bytes. Null for a token that is part of a character."""
    top_logprobs: list[Any] = []
    """Always empty."""


class FunctionCall(Record):
    """A function, and what to call it with."""

    name: str
    """Its name."""
    arguments: str
    """A JSON object, as text."""


class ToolCall(Record):
    """A call that the model wrote."""

    id: str
    """Give this as the `tool_call_id` of the result."""
    type: Literal["function"] = "function"
    """The kind of tool."""
    function: FunctionCall
    """The call."""


FinishReason = Literal["stop", "length", "tool_calls"]


class Began(BaseModel):
    """The model is loaded."""

    kind: Literal["began"] = "began"
    fingerprint: str


class Piece(BaseModel):
    """The new part of one completion."""

    kind: Literal["piece"] = "piece"
    index: int
    text: str
    reasoning: str = ""
    logprobs: list[TokenLogprob] = []
    tool_calls: list[ToolCall] = []
    finish_reason: FinishReason | None = None


class Done(BaseModel):
    kind: Literal["done"] = "done"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    scores: list[float] = []


Order = Prepare | Proceed | Abandon
Reply = Prepared | Began | Piece | Done | Failed
ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])
