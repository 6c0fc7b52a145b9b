"""OpenAI's graders that ask a model, and their translation into a `judge` grader."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from api.openai.grader_templates import LongTemplate, Name, native
from core.spec.base import invalid
from core.spec.chat import OpenAiSection
from core.spec.judge import JudgeGrader
from core.store.openai_names import is_hosted
from core.store.tables import Json

# The field that a fault in the judge's settings comes from, where their names differ.
_THEIR_FIELDS = {"messages": "input", "endpoint": "model"}


class GraderMessage(OpenAiSection):
    """One message to the model that grades."""

    role: Literal["user", "assistant", "system", "developer"]
    """Who speaks."""
    content: LongTemplate
    """Text, or text parts, with variables such as `{{sample.output_text}}`."""
    type: Literal["message"] = "message"
    """The kind of input."""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise invalid(None, "A judge reads only text. Leave out images and audio.")
        return "\n".join(map(str, texts))


class GraderSampling(OpenAiSection):
    """How the model that grades is sampled."""

    max_completions_tokens: int | None = Field(None, ge=4, le=10**6)
    """The most tokens in its response."""
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z]{1,20}$")
    """How long a reasoning model thinks."""
    seed: int | None = Field(None, ge=0, le=2**63 - 1)
    """The seed."""
    temperature: float | None = Field(None, ge=0, le=2)
    """The temperature."""
    top_p: float | None = Field(None, gt=0, le=1)
    """The top-p."""


class _ModelGrader(OpenAiSection):
    name: Name = "grader"
    """Its name in metrics."""
    model: str = Field(min_length=1, max_length=1000)
    """An endpoint that the operator has listed, or a model that runs on this box."""
    input: list[GraderMessage] = Field(min_length=1, max_length=100)
    """What that model is shown."""

    def tunery_graders(self, endpoints: Collection[str] = ()) -> list[Json]:
        """Returns the judge. `endpoints` are the names that the operator has listed."""
        where = "endpoint" if self.model in endpoints or is_hosted(self.model) else "model"
        messages = [
            {"role": each.role.replace("developer", "system"), "content": native(each.content)}
            for each in self.input
        ]
        judge = {"type": "judge", "name": self.name, where: self.model, "messages": messages}
        return [judge | self._verdict()]

    def shown(self) -> Json:
        return self.model_dump(exclude_none=True)

    @property
    def has_threshold(self) -> bool:
        return "pass_threshold" in self.model_fields_set

    def _verdict(self) -> Json:
        raise NotImplementedError

    @model_validator(mode="after")
    def _check_as_a_judge(self) -> Self:
        try:
            JudgeGrader.model_validate(self.tunery_graders()[0])
        except ValidationError as error:
            [problem, *_] = error.errors()
            field = str(problem.get("ctx", {}).get("field") or problem["loc"][0])
            message = problem["msg"].replace("{@text}", "{{sample.output_text}}")
            raise invalid(_THEIR_FIELDS.get(field, field), message) from None
        return self


class ScoreModel(_ModelGrader):
    """Has a model give a number."""

    type: Literal["score_model"]
    """The kind of grader."""
    range: list[float] = Field([0, 1], min_length=2, max_length=2)
    """The lowest and the highest score."""
    sampling_params: GraderSampling | None = None
    """How the model is sampled."""
    pass_threshold: float | None = None
    """The pass mark in OpenAI's evals. It does not change the reward, and a job warns of that."""

    def _verdict(self) -> Json:
        sampling = (self.sampling_params or GraderSampling()).model_dump(exclude_none=True)
        if tokens := sampling.pop("max_completions_tokens", None):
            sampling["max_tokens"] = tokens
        return {"range": self.range, "normalize": False} | sampling


class LabelModel(_ModelGrader):
    """Has a model choose a label, and scores 1 for a passing one."""

    type: Literal["label_model"]
    """The kind of grader."""
    labels: list[Name] = Field(min_length=2, max_length=100)
    """The labels to choose from."""
    passing_labels: list[Name] = Field(min_length=1, max_length=100)
    """Those that score 1."""

    def _verdict(self) -> Json:
        for label in sorted({*self.passing_labels} - {*self.labels}):
            raise invalid("passing_labels", f"'{label}' is not one of `labels`. Add it there.")
        return {"labels": {label: float(label in self.passing_labels) for label in self.labels}}
