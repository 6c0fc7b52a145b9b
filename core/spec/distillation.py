"""The algorithm that distils a teacher into a smaller model."""

from typing import Literal, Self

from pydantic import Field, model_validator

from core.fixes import propose
from core.spec.base import invalid
from core.spec.objective import DataKind, Objective
from core.spec.weights import Quantization

DEFAULT_NEW_TOKENS = 256


class Distill(Objective):
    """Knowledge distillation. The model, as the student, learns a teacher's whole distribution of
    next tokens, on the rows' completions or on completions that it samples itself."""

    name: Literal["distill"]
    """The algorithm."""
    teacher: str = Field(min_length=1, max_length=1000)
    """The model, adapter, job, checkpoint or alias to learn from. It must have the same vocabulary
    as `model`."""
    revision: str | None = Field(None, min_length=1, max_length=200)
    """A branch, tag or commit of a hub `teacher`."""
    quantization: Quantization | None = None
    """Hold the teacher in 4 or 8 bits. An adapter's base is held as it was in training."""
    completions: Literal["data", "student"] = "data"
    """Whose completions are trained on. `data` takes the rows' own. `student` samples one from the
    model for each prompt at each step (on-policy distillation), so the rows need only prompts."""
    beta: float | None = Field(None, ge=0, le=1)
    """The divergence, as in TRL: 0 is the forward KL, 1 is the reverse KL, and a value in between
    is a generalised Jensen-Shannon divergence. If null, it is 0 on the data's completions and 1 on
    the student's."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """Divides both models' logits in the divergence. In training, the student samples at it."""
    sft_weight: float = Field(0.0, ge=0)
    """The weight of an SFT loss on the data's completions, which is added to the divergence."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The most tokens in a completion that the student samples. If null, it is 256."""

    title = "Distillation"
    head = "tokens"
    metrics = ("loss", "agreement")
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5

    @property
    def data_kind(self) -> DataKind:  # type: ignore[override]
        return "prompts" if self.completions == "student" else "replies"

    @property
    def teaching(self) -> Self:
        return self

    @property
    def sampled_tokens(self) -> int:
        return (self.max_new_tokens or DEFAULT_NEW_TOKENS) if self.completions == "student" else 0

    @property
    def held_out_passes(self) -> int:
        return 3  # the student's, and that of a teacher of about twice its size

    @property
    def resolved_beta(self) -> float:
        return float(self.completions == "student") if self.beta is None else self.beta

    @model_validator(mode="after")
    def _check_completions(self) -> Self:
        if self.completions == "student" and self.sft_weight:
            raise invalid(
                "sft_weight", "This would train the student to repeat itself. Leave it out."
            )
        if self.completions == "data" and self.max_new_tokens:
            raise invalid(
                "max_new_tokens",
                "Nothing is sampled. Leave this out, or set "
                + propose("algorithm.completions", "student")
                + ".",
            )
        return self
