"""Resolves and sizes the models that a job loads but does not train, such as reward models."""

from collections import defaultdict

from core.errors import TuneryError
from core.models.config import load_config, skeleton
from core.models.resolving import ModelQuery, resolve_model, resolve_reward_model
from core.protocol.tasks import PlanTask
from core.sizing.memory import frozen_bytes
from core.sizing.shape import Shape
from core.spec.grader_trial import GraderTrial
from core.spec.inputs import Input, Phase, inputs_of
from core.spec.job import JobSpec
from core.spec.plan import FrozenModel, Start
from core.spec.weights import Dtype


def find_frozen_models(
    spec: JobSpec | GraderTrial, task: PlanTask, phase: Phase
) -> list[FrozenModel]:
    """Pins the frozen models that the spec names for this phase of the job."""
    return [
        _resolve(named, task)
        for named in inputs_of(spec, "model")
        if named.role.frozen and named.role.frozen.phase == phase
    ]


def as_plan_fields(models: list[FrozenModel]) -> dict[str, dict[str, Start]]:
    """Returns the models as the fields in which a plan stores them."""
    fields: dict[str, dict[str, Start]] = defaultdict(dict)
    for model in models:
        assert model.role.frozen
        fields[model.role.frozen.plan_field][model.label] = model.start
    return dict(fields)


def weight_bytes(models: list[FrozenModel], dtype: Dtype) -> int:
    """Returns the memory that the models' weights take together."""
    total = 0
    for start in (model.start for model in models):
        outline = skeleton(start.base, load_config(start.base, start.config_overrides), start.head)
        total += frozen_bytes(Shape.of(outline), dtype, start.adapter_quantization)
    return total


def _resolve(named: Input, task: PlanTask) -> FrozenModel:
    assert named.role.frozen
    grader = getattr(named.section, "label", None)
    revision = getattr(named.section, "revision", None)
    query = ModelQuery(named.value, task.reward_models.get(named.value), revision)
    try:
        if named.role.frozen.head == "score":
            start = resolve_reward_model(query, task.access)
        else:
            start = resolve_model(query, task.access).start
    except TuneryError as error:
        section = named.param.rpartition(".")[0]
        error.param = f"{section}.revision" if error.param == "revision" else named.param
        where = f"the grader '{grader}'" if grader else f"the {named.role.name}"
        error.message = f"In {where}: {error.message}"
        raise
    return FrozenModel(named.role, grader or named.role.name, start)
