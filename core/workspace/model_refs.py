"""Which weights stand for each of the two models that a report compares."""

from pathlib import Path

from core.models import sources
from core.protocol.tasks import Parent, PlanTask
from core.spec.plan import ModelRef, Plan, merged_start


def named_by(plan: Plan) -> ModelRef:
    """Returns the model in the spec of a job that trains nothing."""
    return _as_planned(plan, plan.spec.model).model_copy(update={"adapter": plan.start.adapter})


def start_of(plan: Plan, job_folder: Path) -> ModelRef:
    """Returns the model that a job started from, or for a merge the base under its adapter."""
    start = plan.start
    if not plan.spec.trains:
        return _as_planned(plan, start.base.name)
    ref = _as_planned(plan, plan.spec.model)
    if start.adapter_use == "merge":
        ref.base = sources.local(merged_start(job_folder), remote_code=start.base.remote_code)
    elif start.adapter_use == "train":
        ref.adapter = start.adapter
    return ref


def default_baseline(plan: Plan, task: PlanTask) -> ModelRef:
    """Returns what the job in `model` started from, an adapter's base, or else the model itself."""
    parent = task.parent
    if not (isinstance(parent, Parent) and parent.plan and parent.job_folder):
        return _as_planned(plan, plan.start.base.name)
    made_by = parent.plan.evaluation
    # A merge job stands for the job that trained its checkpoint, and has recorded that job's
    # starting model.
    ref = (made_by and made_by.baseline) or start_of(parent.plan, parent.job_folder)
    # The operator may have stopped allowing the model's remote code since then.
    base = ref.base.model_copy(update={"remote_code": plan.start.base.remote_code})
    return ref.model_copy(update={"base": base})


def _as_planned(plan: Plan, name: str) -> ModelRef:
    return ModelRef(
        name=name,
        base=plan.start.base,
        quantization=plan.spec.quantization,
        config_overrides=plan.start.config_overrides,
    )
