"""The config of masked diffusion, and what a diffusion model carries with it."""

from typing import Annotated, Literal, Self

from pydantic import Field

from core.spec.base import Record, Section
from core.spec.objective import Objective
from core.spec.weights import Name

NoiseSchedule = Literal["linear", "cosine"]
MAX_REPLY_LENGTH = 2**16


class Sampler(Section):
    """How a diffusion model writes: it appends masks to the prompt, and fills them in."""

    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """How many masks to append. Null is the `reply_length` of training."""
    block_size: int = Field(32, ge=1, le=MAX_REPLY_LENGTH)
    """The masks are filled in blocks of this many, from left to right."""
    steps: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """Forward passes for the whole reply: at least one a block, at most one a mask. Null fills one
    mask a pass."""
    temperature: float = Field(0.0, ge=0, le=10)
    """0 takes each position's likeliest token. In chat, the request's own holds."""
    order: Literal["confidence", "random"] = "confidence"
    """Which of a block's masks a step fills: those whose token is likeliest, or any."""
    stops_last: bool = True
    """Fill a block's stop tokens only once nothing else is predicted in it. Otherwise the EOS fill,
    which is the surest of all, goes in first and cuts replies short."""
    guidance: float = Field(0.0, ge=0, le=100)
    """Classifier-free guidance: how far to move the logits away from those of a masked prompt.
    Above 0 it doubles the work."""


class SamplerChanges(Section):
    """For one request. Null keeps the model's own `sampler` setting of that name."""

    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """How many masks to append, and so the longest answer."""
    block_size: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """Masks in a block."""
    steps: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """Forward passes for the whole answer."""
    order: Literal["confidence", "random"] | None = None
    """Which of a block's masks a step fills."""
    stops_last: bool | None = None
    """Whether stop tokens are filled last."""
    guidance: float | None = Field(None, ge=0, le=100)
    """The strength of classifier-free guidance."""


class Diffusion(Objective):
    """Masked diffusion: restore the masked tokens of a reply, reading in both directions."""

    name: Literal["diffusion"]
    """The algorithm."""
    schedule: NoiseSchedule = "linear"
    """The share of a reply that is masked at time t: t, or sin(pi t / 2)."""
    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """A shorter reply is filled up to this many tokens with EOS, which teaches the model to stop.
    Null takes the multiple of 8 that holds 95% of the first rows' replies."""
    eval_draws: int = Field(4, ge=1, le=1024)
    """How many fixed maskings of each held-out reply the held-out loss is a mean over."""
    mask_token: Name | Annotated[int, Field(ge=0)] | None = None
    """The mask token, or its id. Null is the family's; a causal model is given `<|mask|>`."""
    end_of_turn: Name | None = None
    """The token with which the chat template ends a reply. Null is the family's, or is read from
    the template."""
    shift_logits: bool | None = None
    """Whether a token is predicted at the position before it. Null is the family's way."""
    sampler: Sampler = Sampler()
    """The sampler's settings in the report, and its defaults in chat and in the exports."""

    title = "Diffusion"
    head = "masks"
    data_kind = "replies"
    metrics = ("loss", "accuracy")
    allows_dropout = True
    lora_learning_rate = 3e-4
    full_learning_rate = 5e-5

    @property
    def masking(self) -> Self:
        return self

    @property
    def held_out_passes(self) -> int:
        return self.eval_draws


class Denoiser(Record):
    """What must be known, besides its weights, to run a diffusion model."""

    family: str
    """The family of the model that the chain started from."""
    mask_id: int
    """The id of the mask token."""
    shift_logits: bool
    """Whether a token is predicted at the position before it."""
    stop_ids: list[int]
    """The ids that end a reply."""
    context: int | None
    """How many tokens the model reads at most."""
    reply_length: int | None = None
    """What its replies were filled to in training."""
    sampler: Sampler
    """The sampler's defaults."""

    def changed(self, changes: SamplerChanges | None) -> Self:
        given = changes.model_dump(exclude_none=True) if changes else {}
        return self.model_copy(update={"sampler": self.sampler.model_copy(update=given)})
