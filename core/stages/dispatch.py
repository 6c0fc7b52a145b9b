"""The work that a worker gives to child processes, by name. Each stage gets its own process."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from core.errors import TuneryError
from core.evaluation.comparison import evaluate
from core.planning.correction import make_corrected_plan
from core.planning.downloads import check_room_to_download, download_weights
from core.planning.modules import list_modules
from core.planning.reuse import plan_with_reuse
from core.protocol.tasks import Failed, Finished, JobTask, Outcome, PlanTask, Reporter, Stopped
from core.sizing.peak import process_peak_bytes, report_if_out_of_memory
from core.spec.plan import Plan
from core.spec.report import Report
from core.stages.export import check_exports, write_exports
from core.stages.grade import run_trial
from core.stages.predict import predict
from core.training.launch import train_on_ranks
from core.training.run import observe_adapter, train
from core.workspace.job import Job


def run_stage(
    stage: str, task: dict[str, Any], report: Reporter, stop: Callable[[], bool]
) -> Outcome:
    """Runs one stage. It never raises: an error becomes a `Failed` that names its cause."""
    try:
        result = _run(stage, task, report, stop)
    except Exception as error:
        if not isinstance(error, TuneryError):
            traceback.print_exc()
        report_if_out_of_memory(error, report)
        return Failed.of(error)
    if result is None:
        return Stopped()
    return Finished(result=result, peak_memory_bytes=process_peak_bytes())


def _run(
    stage: str, task: dict[str, Any], report: Reporter, stop: Callable[[], bool]
) -> dict[str, Any] | None:
    match stage:
        case "plan":
            request = PlanTask.model_validate(task)
            plan = plan_with_reuse(request, make_corrected_plan, report)
            check_room_to_download(plan, request)
            return plan.model_dump(mode="json")
        case "modules":
            return list_modules(PlanTask.model_validate(task)).model_dump(mode="json")
        case "grade":
            return run_trial(PlanTask.model_validate(task)).model_dump(mode="json")
        case "download":
            download_weights(Plan.model_validate(task), report)
            return {}
        case "train":
            weights = _train(JobTask.model_validate(task), report, stop)
            return None if weights is None else {"weights": str(weights)}
        case "export":
            write_exports(Job(JobTask.model_validate(task)), Path(task["weights"]))
            return {}
        case "evaluate":
            job, weights = Job(JobTask.model_validate(task)), task.get("weights")
            _yield_to_plans(job.task)
            return evaluate(job, Path(weights) if weights else None, report).model_dump(mode="json")
        case "predict":
            job = Job(JobTask.model_validate(task))
            _yield_to_plans(job.task)
            return predict(job, report).model_dump(mode="json")
        case "check":
            job, evaluated = Job(JobTask.model_validate(task)), Report(**task["evaluated"])
            return check_exports(job, evaluated, report).model_dump(mode="json")
    raise ValueError(f"There is no stage named {stage}.")


def _yield_to_plans(task: JobTask) -> None:
    if task.plan.device.kind == "cpu":
        os.nice(10)  # it fills every core, and someone is waiting for each plan


def _train(task: JobTask, report: Reporter, stop: Callable[[], bool]) -> Path | None:
    spec = task.plan.spec
    _yield_to_plans(task)
    if not spec.trains:
        return observe_adapter(Job(task))
    if spec.resources.devices > 1 and spec.resources.strategy != "layers":
        return train_on_ranks(task, report, stop)
    return train(Job(task), report, stop)
