"""Shows any job and its checkpoints in the form that OpenAI's clients read."""

import math
from collections.abc import Sequence

from sqlalchemy import func, select

from api.openai import results
from api.openai.answers import FineTuningCheckpoint, FineTuningError, FineTuningJob
from api.openai.metrics import renamed
from api.openai.translation import GROUP_SIZE, method_of, their_name
from core.spec.algorithms import kind_of
from core.spec.job import JobSpec
from core.spec.stored import from_stored
from core.spec.trackers import Wandb
from core.store import checkpoints, openai_names, references
from core.store.database import Transaction
from core.store.tables import Checkpoint, Job, Json, Metric

# The client's strict mode knows no other statuses, not even `paused`.
_STATUSES = {"validating": "validating_files", "waiting": "queued", "paused": "queued"}
_WHERE_SETTINGS_GO = ' Tunery\'s own settings go in extra_body={"tunery": {...}}.'


def job_views(tx: Transaction, jobs: Sequence[Job]) -> list[FineTuningJob]:
    is_done = Metric.job_id.in_([job.id for job in jobs if job.status == "succeeded"])
    sums = select(Metric.job_id, func.sum(Metric.values["tokens"].as_float())).where(is_done)
    tokens = {job_id: int(total) for job_id, total in tx.execute(sums.group_by(Metric.job_id))}
    return [_job_view(job, tokens.get(job.id), tx.now) for job in jobs]


def model_of(job: Job) -> str | None:
    if job.status != "succeeded" or not kind_of(job.spec).makes_model:
        return None
    return job.openai[openai_names.KEY] if job.openai else job.id


def _job_view(job: Job, tokens: int | None, now: float) -> FineTuningJob:
    plan, files = job.plan.result, references.file_ids(job.spec)
    spec, left = from_stored(JobSpec, plan["spec"] if plan else job.spec), _seconds_left(job)
    common = _hyperparameters(spec, plan)
    fields = {
        "id": job.id,
        "model": job.openai["model"] if job.openai else job.spec["model"],
        "fine_tuned_model": model_of(job),
        "status": _STATUSES.get(job.status, job.status),
        "tunery_status": job.status,
        "error": _error(job),
        "training_file": files.get("data.train") or files.get("data.train.0.file", ""),
        "validation_file": files.get("data.eval") or files.get("data.eval.0.file"),
        "result_files": results.ids_of(job),
        "method": _method(job, spec, common),
        "hyperparameters": common,
        "seed": spec.training.seed,
        "trained_tokens": tokens,
        "organization_id": job.owner.name,
        "user_provided_suffix": job.name,
        "metadata": spec.metadata or None,
        "integrations": [_integration(each) for each in spec.trackers if isinstance(each, Wandb)],
        "created_at": int(job.created_at),
        "estimated_finish": None if left is None else math.ceil(now + left),
        "finished_at": job.finished_at and int(job.finished_at),
    }
    return FineTuningJob.model_validate(fields)


def _seconds_left(job: Job) -> float | None:
    return job.progress.get("seconds_left") if job.status == "running" else None


def _hyperparameters(spec: JobSpec, plan: Json | None) -> Json:
    training, algorithm = spec.training, spec.trained_objective
    multiplier, epochs = training.learning_rate_multiplier, training.epochs
    if training.learning_rate and algorithm:
        fixed = algorithm.fixed_learning_rate(is_lora=spec.lora is not None)
        multiplier = float(f"{multiplier * training.learning_rate / fixed:.12g}")
    if training.max_steps:
        epochs = training.max_steps / training.epoch_steps(plan["rows"]["train"]) if plan else 0
    return {
        "n_epochs": "auto" if isinstance(epochs, str) or not epochs else math.ceil(epochs),
        "batch_size": training.batch_size,
        "learning_rate_multiplier": multiplier,
    }


def _method(job: Job, spec: JobSpec, common: Json) -> Json | None:
    algorithm, kind = spec.sampling, method_of(spec)
    if kind is None:
        return None
    if algorithm is None:
        beta = spec.algorithm.model_dump(include={"beta"})
        return {"type": kind, kind: {"hyperparameters": common | beta}}
    own = {
        "compute_multiplier": algorithm.group_size / GROUP_SIZE,
        "eval_interval": spec.training.eval_every or "auto",
        "eval_samples": 1,
        "reasoning_effort": "default",
    }
    settings = job.openai and {"grader": job.openai["grader"], "hyperparameters": common | own}
    return {"type": kind, kind: settings}


def _integration(wandb: Wandb) -> Json:
    """Returns a W&B integration. Its project is "" if the job leaves it to the operator's default.

    The client requires a string there.
    """
    settings = wandb.model_dump(exclude={"type"}) | {"project": wandb.project or ""}
    return {"type": "wandb", "wandb": settings}


def _error(job: Job) -> FineTuningError | None:
    if job.error is None:
        return None
    message = job.error["message"] + _WHERE_SETTINGS_GO * bool(job.openai)
    param = their_name(job.error["param"])
    if param == "training_file" and message.startswith("In the held-out data"):
        param = "validation_file"  # `data.columns` serves both files
    return FineTuningError(code=job.error["code"], message=message, param=param)


def checkpoint_views(tx: Transaction, job: Job) -> list[FineTuningCheckpoint]:
    """Returns the job's checkpoints, newest first.

    If the job keeps epoch checkpoints, those that only served for resuming are left out.
    """
    saved = checkpoints.newest_first(tx, job.id)
    if epochs := checkpoints.of_epochs(job, saved):
        chosen = (saved[0].step, checkpoints.result_step(job))
        saved = [each for each in saved if each in epochs or each.step in chosen or each.tag]
    return [_checkpoint_view(tx, job, each) for each in saved]


def _checkpoint_view(tx: Transaction, job: Job, saved: Checkpoint) -> FineTuningCheckpoint:
    metric = tx.get(Metric, (job.id, saved.step))
    name = job.openai and openai_names.of_checkpoint(job.openai[openai_names.KEY], saved.step)
    return FineTuningCheckpoint(
        id=saved.id,
        fine_tuned_model_checkpoint=name or saved.id,
        fine_tuning_job_id=job.id,
        step_number=saved.step,
        metrics={"step": saved.step} | (renamed(metric.values) if metric else {}),
        created_at=int(saved.created_at),
    )
