"""Requests to a model: chat completions in OpenAI's form, and a reward model's scores."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from core.errors import TuneryError, unsupported
from core.spec.base import Section, invalid
from core.spec.diffusion import SamplerChanges
from core.spec.storable import check_storable

DEFAULT_MAX_TOKENS = 1024
MAX_TOKENS = 32_768
MAX_REQUEST_BYTES = 48 * 2**20  # with images
MAX_TEXT_CHARACTERS = 2**20  # of all that is not an image
ModelName = Annotated[str, Field(min_length=1, max_length=1000)]


class OpenAiSection(Section):
    """Part of an OpenAI request. As in their API, null is the same as leaving a field out."""

    # OpenAI's fields that Tunery does not support, each with the values that have no effect.
    _INERT: ClassVar[dict[str, tuple[Any, ...]]] = {}
    _PATH: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        check_storable(given)
        for name, inert in cls._INERT.items():
            if given.get(name) not in (None, *inert):
                raise unsupported(
                    cls._PATH + name,
                    f"`{name}` cannot be honoured here, as it is given. Leave it out, or serve "
                    "the model with a server such as vLLM.",
                )
        return {k: v for k, v in given.items() if v is not None and k not in cls._INERT}


def _joined(content: Any) -> Any:
    """Checks a list of parts, and joins them into one text unless there is an image among them."""
    if not isinstance(content, list):
        if not isinstance(content, str):
            raise invalid("", "Give text, or a list of text and image parts.")
        return content
    parts = list(map(_checked_part, content))
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _checked_part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"detail": detail}} if detail not in (None, "auto"):
            raise invalid("", "`detail` cannot be honoured here. Leave it out, or scale the image.")
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url.strip():
            return {"type": "image_url", "image_url": {"url": url}}
    kind = str(part.get("type"))[:40] if isinstance(part, dict) else None
    raise invalid(
        "",
        'Each part must be {"type": "text", "text": …} or {"type": "image_url", "image_url": '
        f'{{"url": "data:…"}}}}, and this one of type {kind} is not. Audio and video are not '
        "supported.",
    )


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class ChatMessage(OpenAiSection):
    """One turn of a conversation. It is read in the same way as a turn of training data."""

    _INERT = {"annotations": ([],), "audio": (), "function_call": (), "refusal": ()}
    _PATH = "messages."

    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks. `developer` is treated as `system`."""
    content: Annotated[
        str | list[dict[str, Any]],
        BeforeValidator(_joined, json_schema_input_type=str | list[dict[str, Any]] | None),
    ] = ""
    """Text, or a list of `text` parts and `image_url` parts with `data:` URLs."""
    name: str | None = None
    """The speaker's name, for templates that write one."""
    reasoning_content: str | None = None
    """The assistant's thinking before this message."""
    tool_calls: list[dict[str, Any]] | None = None
    """The tools that the assistant called."""
    tool_call_id: str | None = None
    """The call that a tool answers."""


class StreamOptions(OpenAiSection):
    """What a stream carries besides the completion."""

    _INERT = {"include_obfuscation": (False,)}
    _PATH = "stream_options."

    include_usage: bool = False
    """Send a last chunk with no choices and the token counts."""


class ChatRequest(OpenAiSection):
    """A conversation to complete. The model's own generation config is never used."""

    _INERT = {
        **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_logprobs"], (0,)),
        **dict.fromkeys(["logit_bias", "metadata"], ({},)),
        **dict.fromkeys(["audio", "function_call", "functions", "moderation", "prediction"], ()),
        **dict.fromkeys(["reasoning_effort", "verbosity", "web_search_options"], ()),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"], ()),
        "modalities": (["text"],),
        "parallel_tool_calls": (True,),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("auto",),
    }

    model: ModelName
    """A job's or a checkpoint's id; or a model or an adapter, as in a job spec."""
    messages: list[ChatMessage] = Field(min_length=1)
    """The conversation, ending with a turn of the user or of a tool. With no system message, a
    job's `data.system_prompt` is put first, as it was in training."""
    tools: list[dict[str, Any]] = []
    """Functions that the model may call. Its chat template must support tools."""
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """The most tokens to generate. If null, it is 1,024, or the rest of the context if that is
    less."""
    max_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """The older name of `max_completion_tokens`."""
    temperature: float = Field(1, ge=0, le=2)
    """The sampling temperature. 0 always takes the likeliest token."""
    top_p: float = Field(1, ge=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(0, ge=0, le=2**31)
    """Sample from this many of the likeliest tokens. 0 means all. Not part of OpenAI's API."""
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    """The seed for sampling, which makes it repeatable."""
    n: int = Field(1, ge=1, le=8)
    """How many completions to generate."""
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200)]],
        Field(max_length=16),
        BeforeValidator(_listed, json_schema_input_type=str | list[str] | None),
    ] = []
    """Up to 16 texts that end a completion. They are left out of it."""
    logprobs: bool = False
    """Return the log-probability of each generated token."""
    separate_reasoning: bool = True
    """Give the model's thinking as `reasoning_content`. False leaves it in `content`, with its
    markers, as the model wrote it. Not part of OpenAI's API."""
    diffusion: SamplerChanges | None = None
    """For a diffusion model, changes to its sampler. Not part of OpenAI's API."""
    stream: bool = False
    """Send the completion as server-sent events while it is generated."""
    stream_options: StreamOptions | None = None
    """Options that apply only if `stream` is true."""
    user: str | None = None
    """A label for the caller. It has no effect and is not stored."""
    safety_identifier: str | None = None
    """A label for the caller. It has no effect and is not stored."""

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @model_validator(mode="after")
    def _check_across_fields(self) -> Self:
        if self.max_tokens not in (None, self.most_tokens):
            raise invalid("max_tokens", "Give this or `max_completion_tokens`, not both.")
        if self.stream_options and not self.stream:
            raise invalid("stream_options", 'Only for a stream. Set "stream": true.')
        parts = [
            part
            for each in self.messages
            if isinstance(each.content, list)
            for part in each.content
        ]
        in_images = sum(len(part["image_url"]["url"]) for part in parts if "image_url" in part)
        if len(self.model_dump_json(exclude_unset=True)) - in_images > MAX_TEXT_CHARACTERS:
            message = (
                f"Besides its images, a request may have up to {MAX_TEXT_CHARACTERS:,} characters."
            )
            raise TuneryError(f"{message} Shorten it.", code="too_large", param="messages")
        return self


class ScoreRequest(OpenAiSection):
    """Completions of one prompt, to be scored by a reward model."""

    model: ModelName
    """The id of a `reward` job or of its checkpoint; or a reward model, as in a job spec."""
    messages: list[ChatMessage] = Field(min_length=1)
    """The prompt, ending with a turn of the user or of a tool."""
    completions: list[str] = Field(min_length=1, max_length=256)
    """The completions. Each is scored as the assistant's next turn."""
