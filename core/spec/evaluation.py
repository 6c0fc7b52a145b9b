"""The parts of a job spec that say how a model is measured, and which checkpoint is the result."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from core.spec.base import Section, SpecSection
from core.spec.graders import Grader, checked_graders
from core.spec.storable import check_storable

# The measures of each kind of completion that need no grader. The last is the strictest. Labels
# also have `macro_f1`, which is no mean over rows.
AUTOMATIC_MEASURES = {
    "labels": ("exact_match",),
    "json": ("json_valid", "json_equal"),
    "tool_calls": ("right_function", "right_arguments"),
    "text": ("similarity", "exact_match"),
}


class EvaluationSpec(SpecSection):
    """What the report measures, and the limits on its cost. The report compares the starting model
    with the result. The plan fills in each null."""

    graders: Annotated[list[Grader], Field(max_length=32), AfterValidator(checked_graders)] = []
    """Graders that score the completions of both models. If there are any, they decide the
    verdict. If there are none, the report gives the measures that suit the data."""
    max_rows: int | None = Field(None, ge=1, le=10**12)
    """The most held-out examples to measure, drawn with `training.seed`. If null, it is 200 (for a
    classifier 5,000), or a fifth of the rows that are trained on if that is more. An `evaluate` job
    measures all by default."""
    answers: int | None = Field(None, ge=0, le=10**6)
    """For how many held-out prompts each model generates a completion. If null, it depends on the
    length of training: 100 to 500 with graders (all, in an `evaluate` job) or if the rows' own
    completions are short, 20 to 200 for long JSON or tool calls, and 8 to 32 for long text. RL
    generates for all of `max_rows`."""
    max_new_tokens: int | None = Field(None, ge=1, le=2**20)
    """The most tokens in a generated completion. If null, the limit leaves room for the rows' own
    completions."""
    temperature: float = Field(0.0, ge=0, le=10)
    """The sampling temperature. 0 takes the likeliest token. Above 0, both models get the same
    random numbers."""
    shown: int = Field(10, ge=0, le=1000)
    """How many of the completions the report shows side by side."""
    general_text: bool = True
    """Also measure the loss on a short general text, to detect forgetting."""

    @property
    def metric_names(self) -> list[str]:
        """The measures of completions that can choose the best checkpoint."""
        if self.graders:
            return ["grade", *(f"grade/{grader.label}" for grader in self.graders)]
        return list(dict.fromkeys(name for kind in AUTOMATIC_MEASURES.values() for name in kind))


class KeepBest(SpecSection):
    """Makes the checkpoint with the best held-out metric the job's result."""

    metric: str | None = Field(None, min_length=1, max_length=200)
    """The metric: `loss`; for preferences and diffusion also `accuracy`; in RL, `reward` or one
    grader's `reward/NAME`. With `evaluation.graders`, it can be `grade` or `grade/NAME`. Without
    them, it can be a measure that suits the data: `exact_match`, `json_valid`, `json_equal`,
    `right_function`, `right_arguments` or `similarity`. For those and for grades, training
    generates the report's completions at each measurement. A classifier has `accuracy`, `macro_f1`
    and `loss`, and distillation also has `agreement`. If null, it is `reward` in RL, `accuracy` for
    a classifier, and otherwise `loss`."""
    patience: int | None = Field(None, ge=1, le=10**9)
    """Stop after this many held-out measurements in a row without a new best. If null, training
    runs to the end."""
    min_delta: float = Field(0.0, ge=0)
    """A measurement must beat the best by more than this to count as a new best."""


class Reevaluation(Section):
    """What to change when a job's own evaluation is run again."""

    checkpoint: str | None = Field(None, pattern=r"^ckpt-[\w-]{1,100}$")
    """One of the job's checkpoints, to evaluate instead of its result."""
    evaluation: EvaluationSpec | None = None
    """Settings that replace the job's `evaluation`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_stored(cls, given: Any) -> Any:
        check_storable(given)
        return given
