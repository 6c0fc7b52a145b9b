"""The `algorithm` section of a job spec: the union of the training algorithms and other jobs."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field

from core.fixes import propose
from core.spec.base import invalid
from core.spec.classification import Classify
from core.spec.data import PROMPT_OPTIONS
from core.spec.diffusion import Diffusion
from core.spec.distillation import Distill
from core.spec.evaluation import EvaluationSpec
from core.spec.job_kind import JobKind
from core.spec.objective import DataKind, Head, Objective
from core.spec.preferences import PreferenceAlgorithm
from core.spec.reinforcement import ReinforcementAlgorithm
from core.spec.weights import LoraSpec

if TYPE_CHECKING:
    from core.spec.job import JobSpec


class Sft(Objective):
    """Supervised fine-tuning: the cross-entropy loss on each row's completions."""

    name: Literal["sft"]
    """The algorithm."""

    head = "tokens"
    data_kind = "replies"
    metrics = ("loss",)
    allows_dropout = True
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5


def _by_name(classes: tuple[Any, ...]) -> dict[str, Any]:
    return {get_args(each.model_fields["name"].annotation)[0]: each for each in classes}


def _needs_no_settings(kind: type[JobKind]) -> bool:
    return not any(f.is_required() for name, f in kind.model_fields.items() if name != "name")


def _or_its_name(union: Any) -> BeforeValidator:
    """Returns a validator that reads `"sft"` as `{"name": "sft"}`, and says so in the schema."""
    kinds = _by_name(get_args(union))
    names: Any = tuple(name for name, kind in kinds.items() if _needs_no_settings(kind))
    return BeforeValidator(
        lambda given: {"name": given} if isinstance(given, str) else given,
        json_schema_input_type=Literal[names] | Annotated[union, Field(discriminator="name")],
    )


_TrainingAlgorithm = (
    Sft | PreferenceAlgorithm | ReinforcementAlgorithm | Diffusion | Classify | Distill
)
OBJECTIVES: dict[str, type[Objective]] = _by_name(get_args(_TrainingAlgorithm))


def usual_objective(head: Head, data_kind: DataKind | None = None) -> Objective:
    """Returns the first algorithm that takes this head and data, with its default settings."""
    return next(
        kind(name=name)
        for name, kind in OBJECTIVES.items()
        if kind.head == head and data_kind in (None, kind.data_kind)
    )


class Merge(JobKind):
    """Trains nothing. It merges the adapter that `model` names into its base, or exports a
    checkpoint of full weights, and checks the result."""

    name: Literal["merge"]
    """The algorithm."""

    trains = False
    makes_model = True
    compares_models = False
    main_data = None
    title = "Merge"

    def check_job(self, job: "JobSpec") -> None:
        if job.data is not None:
            raise invalid("data", "A merge trains on nothing. Leave `data` out.")
        if job.lora not in (None, LoraSpec()):
            raise invalid("lora", "A merge takes the adapter as it is. Leave `lora` out.")
        if job.training.model_dump(exclude_defaults=True, exclude={"max_length"}):
            raise invalid("training", "A merge trains nothing. Leave `training` out.")
        if job.evaluation != EvaluationSpec():
            raise invalid(
                "evaluation",
                ("A merge measures nothing. Use " + propose("algorithm", "evaluate") + "."),
            )


class Evaluate(JobKind):
    """Trains nothing. It compares `model` with a baseline on the rows of `data.eval`, and writes
    the report."""

    name: Literal["evaluate"]
    """The algorithm."""
    baseline: str | None = Field(None, min_length=1, max_length=1000)
    """The model, adapter, job or checkpoint to compare with. If null, a job is compared with the
    model that it started from, an adapter with its base, and a plain model with itself."""
    objective: (
        Annotated[_TrainingAlgorithm, Field(discriminator="name"), _or_its_name(_TrainingAlgorithm)]
        | None
    ) = None
    """Measure the rows as a job of this algorithm would. If null, the algorithm is chosen from the
    kind of model and the shape of the rows."""

    trains = False
    makes_model = False
    compares_models = True
    main_data = "eval"
    title = "Evaluation"

    @property
    def measured_as(self) -> Objective | None:
        return self.objective

    @property
    def named_baseline(self) -> str | None:
        return self.baseline

    def check_job(self, job: "JobSpec") -> None:
        if job.data is None or (job.data.eval is None) == (job.data.train is None):
            raise invalid(
                "data.eval", 'Give the rows to evaluate on, alone: {"eval": "<file id>"}.'
            )
        _check_runs_model_as_it_is(job, "An evaluation")


class Predict(JobKind):
    """Trains nothing. It has `model` answer every row of `data.eval`, and writes the artifact
    `predictions`. Its `graders`, `max_new_tokens` and `temperature` are those of `evaluation`."""

    name: Literal["predict"]
    """The algorithm."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(0, ge=0, le=10**9)
    """Sample from this many of the likeliest tokens. 0 means all."""
    stop: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field([], max_length=32)
    """Texts that end a completion, in addition to the model's stop tokens. They stay in the
    completion."""

    trains = False
    makes_model = False
    compares_models = False
    main_data = "eval"
    answers_rows = True
    inherits_data = True
    title = "Predictions"

    @property
    def prediction(self) -> Self:
        return self

    @classmethod
    def _fix_for(cls, unknown: list[str]) -> str:
        if unknown[0] in _OF_EVALUATION:
            return f"Give it as evaluation.{unknown[0]}."
        return super()._fix_for(unknown)

    def check_job(self, job: "JobSpec") -> None:
        if job.data is None or job.data.eval is None or job.data.train is not None:
            raise invalid("data.eval", 'Give the rows to answer, alone: {"eval": "<file id>"}.')
        for at, source in enumerate(job.data.listed("eval")):
            for option in source.reading_options().keys() & PROMPT_OPTIONS:
                raise invalid(
                    f"data.eval.{at}.{option}",
                    "The predictions are one table, so all their prompts are made in one way. Set "
                    "this under `data`, or give this source a job of its own.",
                )
        _check_runs_model_as_it_is(job, "A predict job")
        for field in job.evaluation.model_dump(exclude_defaults=True, exclude=_OF_EVALUATION):
            raise invalid(
                f"evaluation.{field}",
                "A predict job answers every row, and compares no models. Leave this out. To "
                "answer only the first rows, give data.max_rows.",
            )
        if (self.top_k or self.top_p < 1) and not job.evaluation.temperature:
            raise invalid(
                "evaluation.temperature",
                "At 0 the likeliest token is taken, so top_p and top_k would do nothing. Raise it.",
            )


_OF_EVALUATION = {"graders", "max_new_tokens", "temperature"}


def _check_runs_model_as_it_is(job: "JobSpec", kind: str) -> None:
    """Refuses the settings that only a job which trains or exports could use."""
    if job.lora not in (None, LoraSpec()):
        raise invalid("lora", f"{kind} takes the model as it is. Leave `lora` out.")
    if job.exports:
        raise invalid(
            "exports", f"{kind} exports no model. Use " + propose("algorithm", "merge") + "."
        )
    used = {"max_length", "whole_context", "seed", "micro_batch_tokens"}
    for field in job.training.model_dump(exclude_defaults=True, exclude=used):
        raise invalid(f"training.{field}", f"{kind} trains nothing. Leave this out.")


_AnyJobKind = _TrainingAlgorithm | Merge | Evaluate | Predict
JOB_KINDS: dict[str, type[JobKind]] = _by_name(get_args(_AnyJobKind))
AlgorithmSpec = Annotated[_AnyJobKind, Field(discriminator="name"), _or_its_name(_AnyJobKind)]


def kind_of(stored_spec: dict[str, Any]) -> type[JobKind]:
    """Returns the declarations of a stored spec's algorithm, without validating the spec."""
    algorithm = stored_spec.get("algorithm", "sft")
    return JOB_KINDS[algorithm["name"] if isinstance(algorithm, dict) else algorithm]
