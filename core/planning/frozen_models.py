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
from core.spec.judge import JudgeGrader
from core.spec.plan import FrozenModel, Start
from core.spec.weights import Dtype
from core.workspace.judge import JudgeFormat, cache_room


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
    """Returns the memory that the models' weights take together, with a judge's room to write."""
    total = 0
    for role, _, start in models:
        outline = skeleton(start.base, load_config(start.base, start.config_overrides), start.head)
        shape = Shape.of(outline)
        total += frozen_bytes(shape, dtype, start.adapter_quantization)
        if role.grader_type == "judge":  # its cache, and as much again to read prompts and sample
            total += 2 * cache_room(shape, dtype)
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
        if isinstance(named.section, JudgeGrader):
            JudgeFormat(named.section, start)  # which refuses a model that cannot judge
    except TuneryError as error:
        section = named.param.rpartition(".")[0]
        error.param = f"{section}.revision" if error.param == "revision" else named.param
        where = f"the grader '{grader}'" if grader else f"the {named.role.name}"
        error.message = f"In {where}: {error.message}"
        raise
    return FrozenModel(named.role, grader or named.role.name, start)
