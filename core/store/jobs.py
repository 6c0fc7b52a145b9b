"""Creating, changing and deleting jobs, and deleting the files that they read."""

import json
import math

from pydantic import ValidationError
from sqlalchemy import delete, select

from core.errors import TuneryError
from core.protocol.tasks import Progress
from core.spec.algorithms import kind_of
from core.spec.evaluation import Reevaluation
from core.spec.job import JobSpec
from core.spec.stored import from_stored
from core.store import (
    aliases,
    checkpoints,
    deleting,
    dependencies,
    job_handlers,
    plans,
    references,
    states,
    usage,
)
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import File, Job, JobLabel, Json, PlanRequest, User, new_id
from core.trackers import require_trackers

PRIORITIES = {"low": -1, "normal": 0, "high": 1}


def submit(tx: Transaction, user: User, spec: JobSpec, idempotency_key: str | None = None) -> Job:
    given = spec.as_submitted()
    if idempotency_key and (earlier := _submitted_before(tx, user, idempotency_key, given)):
        return earlier
    submitted = aliases.resolved_in(tx, user, given)
    require_trackers(spec.trackers)
    usage.check_devices(tx, user, spec.resources.devices)
    usage.check_can_queue(tx, user)
    job = Job(
        id=new_id("job"),
        owner_id=user.id,
        idempotency_key=idempotency_key,
        name=spec.name,
        status="validating",
        priority=PRIORITIES[spec.resources.priority],
        time_limit_seconds=spec.resources.time_limit_seconds,
        spec=submitted,
        client_handlers=job_handlers.first_entries(spec, submitted),
        progress=Progress(stage=None).model_dump(),
        created_at=tx.now,
    )
    tx.add(job)
    tx.flush()
    tx.add_all(JobLabel(job_id=job.id, key=k, value=v) for k, v in spec.metadata.items())
    plans.request(tx, user, "plan", submitted, job.id)
    states.add_event(tx, job, "status", "Submitted.", status="validating")
    aliases.record(tx, job, given)
    return job


def evaluate_again(
    tx: Transaction, user: User, job: Job, changes: Reevaluation, idempotency_key: str | None
) -> Job:
    """Submits a job that repeats this one's evaluation, with the same rows, settings and base."""
    spec = job.plan.result and job.plan.result["spec"]
    if not spec or not from_stored(JobSpec, spec).trains:
        raise TuneryError(
            "Only a planned job that trains has an evaluation to repeat. Submit a job with "
            '"algorithm": "evaluate" and a file.',
            code="conflict",
        )
    own = {checkpoint.id for checkpoint in checkpoints.newest_first(tx, job.id)}
    if changes.checkpoint and changes.checkpoint not in own:
        message = f"{job.id} has no such checkpoint: see GET /v1/jobs/{{id}}/checkpoints."
        raise TuneryError(message, code="invalid_reference", param="checkpoint")
    used = ("max_length", "seed", "micro_batch_tokens")
    again = {
        "model": changes.checkpoint or job.id,
        "algorithm": {"name": "evaluate", "objective": spec["algorithm"]},
        "data": spec["data"] | ({"train": None} if spec["data"]["eval"] else {}),
        "training": {field: spec["training"][field] for field in used},
        "evaluation": changes.evaluation or spec.get("evaluation", {}),
        "dtype": spec["dtype"],
        "attention": spec["attention"],
    }
    try:
        return submit(tx, user, JobSpec.model_validate(again), idempotency_key)
    except ValidationError as error:
        [problem, *_] = error.errors()
        param = problem.get("ctx", {}).get("field")
        raise TuneryError(problem["msg"], code="invalid_value", param=param) from error


def _submitted_before(tx: Transaction, user: User, key: str, spec: Json) -> Job | None:
    job = tx.scalar(select(Job).filter_by(owner_id=user.id, idempotency_key=key))
    if job and not aliases.was_submitted_with(tx, job, spec):
        raise TuneryError(
            f"This Idempotency-Key was used for {job.id}, whose spec differs. Use a new key.",
            code="conflict",
            param="Idempotency-Key",
        )
    return job


def change(tx: Transaction, job: Job, changes: Json) -> None:
    """Applies `changes`, which may hold `name`, `shared`, `priority` and `time_limit_seconds`."""
    if job.status == "succeeded" and changes.keys() - {"name", "shared"}:
        message = "The job has succeeded. Only `name` and `shared` can change."
        raise TuneryError(message, code="conflict")
    for field, value in changes.items():
        setattr(job, field, PRIORITIES[value] if field == "priority" else value)
        message = f"{field} is now {json.dumps(value, ensure_ascii=False)}."
        states.add_event(tx, job, "changed", message, **{field: value})
    if "time_limit_seconds" in changes and job.stop_reason == "time_limit":
        job.stop_reason = None  # it is stopped again if it reaches the new limit


def retry(tx: Transaction, job: Job) -> None:
    if job.status not in ("failed", "cancelled"):
        message = f"The job's status is {job.status}. Only a failed or cancelled job is retried."
        raise TuneryError(message, code="conflict")
    has_done_its_steps = job.progress["step"] == job.progress["total_steps"]
    is_trained = has_done_its_steps and kind_of(job.spec).makes_model
    if job.seconds_used >= (job.time_limit_seconds or math.inf) and not is_trained:
        raise TuneryError(
            f"The job has used {job.seconds_used:.0f} s, and its limit is {job.time_limit_seconds}"
            ". Raise time_limit_seconds with PATCH /v1/jobs/{id} first.",
            code="conflict",
        )
    usage.check_can_queue(tx, job.owner)
    if job.plan.status == "succeeded":
        usage.check_can_store(tx, job.owner, max(job.disk_bytes - job.stored_bytes, 0), "The job")
    else:
        plans.reopen(tx, job.plan)
    states.retry(tx, job)


def delete_job(tx: Transaction, storage: Storage, job: Job) -> None:
    if job.status not in states.ENDED:
        raise TuneryError(f"The job is {job.status}. Cancel it first.", code="conflict")
    _check_no_plan_reads(tx, job.id, "this job's predictions")
    deleting.check_aliases(tx, job)
    given_up = deleting.check_dependents(tx, job)
    storage.discard(tx, storage.job(job.id))
    deleting.detach(tx, given_up, job.id)
    tx.execute(delete(Job).where(Job.id == job.id))


def delete_file(tx: Transaction, storage: Storage, file: File) -> None:
    """Deletes an upload, unless a plan has yet to read it. A planned job has its own tokens."""
    _check_no_plan_reads(tx, file.id, "this file")
    storage.discard(tx, storage.file(file.id))
    tx.delete(file)


def _check_no_plan_reads(tx: Transaction, source_id: str, what: str) -> None:
    for plan in tx.scalars(select(PlanRequest).where(dependencies.is_unsettled())):
        sources = references.file_ids(plan.spec) | references.prediction_ids(plan.spec)
        if source_id in sources.values():
            raise TuneryError(
                f"{plan.job_id or plan.id} has still to be planned from {what}. Wait for it, "
                "or cancel it.",
                code="conflict",
            )


def job_exists(tx: Transaction, job_id: str) -> bool:
    return tx.scalar(select(Job.id).where(Job.id == job_id)) is not None
