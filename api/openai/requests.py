"""The request bodies that OpenAI's clients send. As at OpenAI, null means a field is left out."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from api.openai.graders import Grader
from core.spec.base import invalid
from core.spec.chat import ModelName, OpenAiSection
from core.spec.job import Metadata

MethodType = Literal["supervised", "dpo", "reinforcement"]


def _or_auto(kind: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda given: None if given == "auto" else given,
        json_schema_input_type=kind | Literal["auto"] | None,
    )


_Count = Annotated[int, Field(ge=1, le=65_536)]
_Factor = Annotated[float, Field(gt=0, le=100)]
_Compute = Annotated[float, Field(ge=0.25, le=100)]
Count = Annotated[_Count | None, _or_auto(_Count)]
Factor = Annotated[_Factor | None, _or_auto(_Factor)]


class Hyperparameters(OpenAiSection):
    """How to train. Each setting is `auto` unless it is given."""

    n_epochs: Count = None
    """Passes over the file. `auto` is 3; more below 34 rows, and fewer above 8,333."""
    batch_size: Count = None
    """Rows per step. `auto` is one for each 100 rows, up to 32; for reinforcement, 8."""
    learning_rate_multiplier: Factor = None
    """Scales the method's fixed learning rate. `auto` takes a rate that suits the job."""


class DpoHyperparameters(Hyperparameters):
    """How to train with DPO. Each setting is `auto` unless it is given."""

    beta: Factor = None
    """Higher keeps the model nearer to where it started. `auto` is 0.1."""


class ReinforcementHyperparameters(Hyperparameters):
    """How to train with reinforcement. Each setting is `auto` unless it is given."""

    compute_multiplier: Annotated[_Compute | None, _or_auto(_Compute)] = None
    """The completions sampled for each prompt, as a multiple of 8. `auto` is 1."""
    eval_interval: Count = None
    """Steps between validations. `auto` is up to 10 of them, and one after each epoch."""
    eval_samples: Count = None
    """Completions for each validation prompt. Only 1 is supported."""
    reasoning_effort: str | None = None
    """Only `default` is supported."""

    @field_validator("eval_samples")
    @classmethod
    def _refuse_several_samples(cls, samples: int | None) -> int | None:
        if samples not in (None, 1):
            raise invalid(None, "Each validation prompt is answered once. Leave this out.")
        return samples

    @field_validator("reasoning_effort")
    @classmethod
    def _refuse_another_effort(cls, effort: str) -> str:
        if effort != "default":
            raise invalid(
                None,
                "An open model has no such dial. Leave this out; tunery.algorithm.max_new_tokens "
                "bounds its thinking.",
            )
        return effort


class SupervisedMethod(OpenAiSection):
    """Supervised fine-tuning."""

    hyperparameters: Hyperparameters | None = None
    """How to train."""


class DpoMethod(OpenAiSection):
    """Direct preference optimisation."""

    hyperparameters: DpoHyperparameters | None = None
    """How to train."""


class ReinforcementMethod(OpenAiSection):
    """Reinforcement fine-tuning, by GRPO."""

    grader: Grader
    """What scores a completion."""
    hyperparameters: ReinforcementHyperparameters | None = None
    """How to train."""
    response_format: dict[str, Any] | None = None
    """Only `{"type": "text"}` is supported."""

    @field_validator("response_format")
    @classmethod
    def _refuse_a_schema(cls, asked: dict[str, Any]) -> dict[str, Any]:
        if asked != {"type": "text"}:
            raise invalid(
                None,
                "Sampling cannot be held to a format here. Leave this out, and ask for the JSON in "
                "the prompts: sample.output_json reads any answer that is JSON; others score 0.",
            )
        return asked


class Method(OpenAiSection):
    """How to learn from the file."""

    type: MethodType
    """The method."""
    supervised: SupervisedMethod | None = None
    """The settings, if `type` is `supervised`."""
    dpo: DpoMethod | None = None
    """The settings, if `type` is `dpo`."""
    reinforcement: ReinforcementMethod | None = None
    """The settings, required if `type` is `reinforcement`."""

    @property
    def hyperparameters(self) -> Hyperparameters | None:
        return getattr(getattr(self, self.type), "hyperparameters", None)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        for other in sorted(self.model_fields_set - {"type", self.type}):
            raise invalid(other, f"The type is {self.type}, which would ignore this. Change one.")
        if self.type == "reinforcement" and self.reinforcement is None:
            raise invalid("reinforcement", "Required, with a `grader`.")
        return self


class WandbSettings(OpenAiSection):
    """As in a job spec's `wandb` tracker."""

    project: str | None = None
    """The project."""
    entity: str | None = None
    """The team or user that owns the project."""
    name: str | None = None
    """The run's name."""
    tags: list[str] = []
    """The run's tags."""


class Integration(OpenAiSection):
    """A run in Weights & Biases, under the operator's key."""

    type: Literal["wandb"]
    """The tracker."""
    wandb: WandbSettings
    """Where the run goes."""

    def tracker(self) -> dict[str, Any]:
        return {"type": self.type} | self.wandb.model_dump(exclude_unset=True)


class FineTuningRequest(OpenAiSection):
    """A job, in OpenAI's terms."""

    model: ModelName
    """An open model, as in a job spec, or the `ft:` name of a model or checkpoint made here."""
    training_file: str = Field(min_length=1, max_length=100)
    """The training file's id. Every row of it is trained on."""
    validation_file: str | None = Field(None, min_length=1, max_length=100)
    """The validation file's id. Without it nothing is held out, and the report has no verdict."""
    method: Method = Method(type="supervised")
    """How to learn."""
    hyperparameters: Hyperparameters | None = None
    """Where older clients send the hyperparameters of `method`. A value given in both must
    match."""
    seed: int | None = Field(None, ge=0, lt=2**32)
    """The random seed. If null, one is chosen at random."""
    suffix: str | None = Field(None, max_length=64)
    """Part of the model's name, and the job's name."""
    metadata: Metadata = Field({}, max_length=32)
    """Labels to filter by."""
    integrations: list[Integration] = Field([], max_length=1)
    """Where else the metrics go."""
    tunery: dict[str, Any] = {}
    """Any other fields of a job spec: `{"quantization": "nf4"}`. Not part of OpenAI's API."""

    @property
    def settings(self) -> dict[str, Any]:
        """The hyperparameters from the top level and from `method`, except those that are
        `auto`."""
        return _given(self.hyperparameters) | _given(self.method.hyperparameters)

    @model_validator(mode="after")
    def _check_hyperparameters(self) -> Self:
        for name, value in _given(self.hyperparameters).items():
            if self.settings[name] != value:
                problem = f"This is {value}, but {self.settings[name]} under `method`."
                raise invalid(f"hyperparameters.{name}", f"{problem} Leave one out.")
        return self


def _given(hyperparameters: Hyperparameters | None) -> dict[str, Any]:
    return hyperparameters.model_dump(exclude_none=True) if hyperparameters else {}
