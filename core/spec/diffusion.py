"""The settings of masked diffusion, and the record that is saved with a diffusion model."""

from typing import Annotated, Literal, Self

from pydantic import Field

from core.spec.base import Record, Section
from core.spec.objective import Objective
from core.spec.weights import Name

NoiseSchedule = Literal["linear", "cosine"]
MAX_REPLY_LENGTH = 2**16


class Sampler(Section):
    """How a diffusion model generates. It appends mask tokens to the prompt, and fills them in over
    several passes."""

    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """How many masks to append. If null, it is the `reply_length` of training."""
    block_size: int = Field(32, ge=1, le=MAX_REPLY_LENGTH)
    """The masks are filled in blocks of this many, from left to right."""
    steps: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """The forward passes for the whole completion: at least one per block, and at most one per
    mask. If null, each pass fills one mask."""
    temperature: float = Field(0.0, ge=0, le=10)
    """The sampling temperature. 0 takes each position's likeliest token. Chat uses the request's
    temperature instead."""
    order: Literal["confidence", "random"] = "confidence"
    """Which of a block's masks a pass fills: those that the model is most confident of, or random
    ones."""
    stops_last: bool = True
    """Fill in a block's stop tokens only when no other token is predicted in it. Otherwise the EOS
    padding, which the model is most confident of, goes in first and cuts completions short."""
    guidance: float = Field(0.0, ge=0, le=100)
    """The strength of classifier-free guidance, which moves the logits away from those for a masked
    prompt. Above 0 it doubles the work."""


class SamplerChanges(Section):
    """Changes to a diffusion model's sampler for one request. A null field keeps the model's own
    setting."""

    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """How many masks to append, which is the longest completion."""
    block_size: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """Masks in a block."""
    steps: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """The forward passes for the whole completion."""
    order: Literal["confidence", "random"] | None = None
    """Which of a block's masks a pass fills."""
    stops_last: bool | None = None
    """Whether stop tokens are filled last."""
    guidance: float | None = Field(None, ge=0, le=100)
    """The strength of classifier-free guidance."""


class Diffusion(Objective):
    """Masked diffusion. The model reads in both directions, and learns to restore the masked tokens
    of a completion."""

    name: Literal["diffusion"]
    """The algorithm."""
    schedule: NoiseSchedule = "linear"
    """The share of a completion that is masked at time t: t for `linear`, and sin(pi t / 2) for
    `cosine`."""
    reply_length: int | None = Field(None, ge=1, le=MAX_REPLY_LENGTH)
    """Shorter completions are padded with EOS to this many tokens, which teaches the model to stop.
    If null, it is the multiple of 8 that holds 95% of the first rows' completions."""
    eval_draws: int = Field(4, ge=1, le=1024)
    """The held-out loss is the mean over this many fixed maskings of each completion."""
    mask_token: Name | Annotated[int, Field(ge=0)] | None = None
    """The mask token, or its id. If null, it is that of the model's family, and a causal model gets
    a new `<|mask|>`."""
    end_of_turn: Name | None = None
    """The token with which the chat template ends a completion. If null, it is that of the model's
    family, or is read from the template."""
    shift_logits: bool | None = None
    """Whether a token is predicted at the position before it, as in a causal model. If null, it
    follows the model's family."""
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
    """What is needed to run a diffusion model, besides its weights."""

    family: str
    """The family of the model that the chain of jobs started from."""
    mask_id: int
    """The id of the mask token."""
    shift_logits: bool
    """Whether a token is predicted at the position before it."""
    stop_ids: list[int]
    """The ids that end a completion."""
    context: int | None
    """The most tokens that the model reads."""
    reply_length: int | None = None
    """The length to which completions were padded in training."""
    sampler: Sampler
    """The sampler's defaults."""

    def changed(self, changes: SamplerChanges | None) -> Self:
        """Returns a copy with a request's changes to the sampler."""
        given = changes.model_dump(exclude_none=True) if changes else {}
        return self.model_copy(update={"sampler": self.sampler.model_copy(update=given)})
