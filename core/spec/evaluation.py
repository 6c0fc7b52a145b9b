"""The parts of a job spec that say how a model is measured, and which checkpoint is the result."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from core.spec.base import Section, SpecSection
from core.spec.graders import Grader, as_panel
from core.spec.storable import check_storable


class EvaluationSpec(SpecSection):
    """What the report measures, and the bounds on its cost. The plan fills in what is null."""

    graders: Annotated[list[Grader], Field(max_length=32), AfterValidator(as_panel)] = []
    """They score the answers that both models generate, and then decide the verdict."""
    max_rows: int | None = Field(None, ge=1, le=10**12)
    """The most held-out examples to measure, drawn by `training.seed`. Null is 200, or a fifth of
    the rows that are trained if that is more; in an `evaluate` job, all."""
    answers: int | None = Field(None, ge=0, le=10**6)
    """How many held-out prompts each model answers. Null goes by the length of training: 100 to
    500 with graders (in an `evaluate` job, all), else 4 to 32. RL answers all of `max_rows`."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The longest answer. Null leaves room for the rows' own replies."""
    temperature: float = Field(0.0, ge=0, le=10)
    """0 takes the likeliest token. Above it, both models get the same random draws."""
    shown: int = Field(10, ge=0, le=1000)
    """How many of the answers the report holds, side by side."""
    general_text: bool = True
    """Measure the loss on a short general text, as a sign of forgetting."""


class KeepBest(SpecSection):
    """Make the checkpoint that does best on the held-out examples the job's result."""

    metric: str | None = Field(None, min_length=1, max_length=200)
    """`loss`; for preferences also `accuracy`; in RL, `reward` or a grader's `reward/NAME`. Null is
    the loss, or in RL the reward."""
    patience: int | None = Field(None, ge=1, le=10**9)
    """Stop after this many held-out measures in a row with no new best. Null trains to the end."""
    min_delta: float = Field(0.0, ge=0)
    """A measure must beat the best by more than this to replace it."""


class Reevaluation(Section):
    """What to change when a job's own evaluation is run again."""

    checkpoint: str | None = Field(None, pattern=r"^ckpt-[\w-]{1,100}$")
    """One of the job's checkpoints, to evaluate in place of its result."""
    evaluation: EvaluationSpec | None = None
    """In place of the job's `evaluation`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_stored(cls, given: Any) -> Any:
        check_storable(given)
        return given
