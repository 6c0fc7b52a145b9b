"""The `algorithm` section of a job spec: the union of the training algorithms and other jobs."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from core.spec.base import invalid
from core.spec.diffusion import Diffusion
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


_TrainingAlgorithm = Sft | PreferenceAlgorithm | ReinforcementAlgorithm | Diffusion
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
            raise invalid("evaluation", 'A merge measures nothing. Use "algorithm": "evaluate".')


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
        if job.lora not in (None, LoraSpec()):
            raise invalid("lora", "An evaluation takes the model as it is. Leave `lora` out.")
        if job.exports:
            raise invalid("exports", 'An evaluation exports nothing. Use "algorithm": "merge".')
        used = {"max_length", "whole_context", "seed", "micro_batch_tokens"}
        for field in job.training.model_dump(exclude_defaults=True, exclude=used):
            raise invalid(f"training.{field}", "An evaluation trains nothing. Leave this out.")


_AnyJobKind = _TrainingAlgorithm | Merge | Evaluate
JOB_KINDS: dict[str, type[JobKind]] = _by_name(get_args(_AnyJobKind))
AlgorithmSpec = Annotated[_AnyJobKind, Field(discriminator="name"), _or_its_name(_AnyJobKind)]


def kind_of(stored_spec: dict[str, Any]) -> type[JobKind]:
    """Returns the declarations of a stored spec's algorithm, without validating the spec."""
    algorithm = stored_spec.get("algorithm", "sft")
    return JOB_KINDS[algorithm["name"] if isinstance(algorithm, dict) else algorithm]
