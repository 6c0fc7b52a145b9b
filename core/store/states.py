"""The state machine of a job. Nothing else sets `Job.status`.

validating --> queued --> running --> succeeded
  |     ^         ^----------'  it yielded, or its worker or its process was lost
  v     |  the jobs that it needs have succeeded
  waiting --> queued, once the graders in its owner's process have passed their trial
queued --> validating, if the files that its plan prepared are lost
every state that has not ended --> paused | failed | cancelled
paused, failed, cancelled --> validating | waiting | queued, as far as its plan has come
"""

from typing import Any

from sqlalchemy import delete, select

from core.errors import TuneryError
from core.spec.algorithms import kind_of
from core.spec.client_handlers import described
from core.spec.hardware import Device
from core.store import dependencies, job_handlers, notices, usage
from core.store.database import Transaction
from core.store.tables import (
    Attempt,
    Dependency,
    Event,
    Job,
    JobStatus,
    Json,
    PlanRequest,
    StopReason,
)

ENDED: tuple[JobStatus, ...] = ("succeeded", "failed", "cancelled")
_HALTS: tuple[JobStatus, ...] = ("paused", "failed", "cancelled")
_NEXT: dict[JobStatus, tuple[JobStatus, ...]] = {
    "validating": ("waiting", "queued", *_HALTS),
    "waiting": ("validating", "queued", *_HALTS),
    "queued": ("running", "validating", *_HALTS),
    "running": ("queued", "succeeded", *_HALTS),
    "paused": ("validating", "waiting", "queued", "failed", "cancelled"),
    "failed": ("validating", "waiting", "queued"),
    "cancelled": ("validating", "waiting", "queued"),
}
_STOPS: dict[StopReason, str] = {
    "pause": "It was paused.",
    "drain": "Its worker is being drained.",
    "time_limit": "Its time limit is reached.",
    "priority": "It yields to a job of higher priority.",
    "time_slice": "Its time slice is over, and it yields to a user who has had less.",
    "reservation": "It yields to a job that has reserved several devices.",
}


def add_event(
    tx: Transaction, job: Job, type: str, message: str, level: str = "info", **data: Any
) -> None:
    tx.add(
        Event(job_id=job.id, type=type, level=level, message=message, data=data, created_at=tx.now)
    )


def set_progress(job: Job, **changes: Any) -> None:
    job.progress = job.progress | changes  # a new object, or SQLAlchemy sees no change


def follow_plan(tx: Transaction, job: Job, why: str = "") -> None:
    """Gives the job the status that its plan has reached. A paused job stays paused."""
    if job.status != "paused":
        _move_to_plan(tx, job, why)
    elif job.plan.status != "running":
        set_progress(job, stage=None)


def _move_to_plan(tx: Transaction, job: Job, why: str) -> None:
    if job.plan.status != "succeeded":
        _move(tx, job, "validating", f"{why}Planning.")
    elif job.plan.is_provisional:
        awaited = " and ".join(sorted(name for name, _ in dependencies.unfinished(tx, job.plan)))
        _move(tx, job, "waiting", f"{why}Checked, and waiting for {awaited} to succeed.")
    elif untried := job_handlers.untried(job.client_handlers):
        awaited = " and the ".join(map(described, untried))
        _move(tx, job, "waiting", f"{why}Planned, and waiting to try the {awaited}.")
    else:
        _move(tx, job, "queued", f"{why}Planned, and waiting for a device.")


def start(
    tx: Transaction,
    job: Job,
    worker_id: str,
    devices: list[Device],
    lease_seconds: float,
    is_borrowing: bool,
) -> None:
    where = devices[0].name if len(devices) == 1 else f"{len(devices)} x {devices[0].name}"
    _move(tx, job, "running", f"Attempt {job.attempt + 1} started on {where}.")
    job.attempt += 1
    job.lease_expires_at = tx.now + lease_seconds
    job.started_at = job.started_at or tx.now
    set_progress(job, stage="loading")
    tx.add(
        Attempt(
            job_id=job.id,
            number=job.attempt,
            worker_id=worker_id,
            devices=[device.model_dump() for device in devices],
            started_at=tx.now,
            is_borrowing=is_borrowing,
        )
    )
    notices.wake_feeds(tx, job)


def ask_to_stop(tx: Transaction, job: Job, reason: StopReason) -> None:
    """Asks a running job to stop. It runs on until its worker sees this and the step is saved."""
    job.stop_reason = reason
    add_event(tx, job, "stopping", f"{_STOPS[reason]} Stopping after this step.", reason=reason)


def stopped(tx: Transaction, job: Job) -> None:
    """Records that a job has stopped as asked: it is requeued, paused or, at its limit, failed."""
    if job.stop_reason == "time_limit":
        message = (
            f"The job reached its time limit of {job.time_limit_seconds} s at step "
            f"{job.progress['step']}. Raise the limit with PATCH /v1/jobs/{{id}}, and retry it."
        )
        error = {"message": message, "code": "time_limit", "param": "resources.time_limit_seconds"}
        return fail(tx, job, error)
    why = _STOPS[job.stop_reason] if job.stop_reason else "It was stopped, as when its worker is."
    requeue(tx, job, job.stop_reason or "interrupted", why)


def requeue(tx: Transaction, job: Job, outcome: str, why: str, level: str = "info") -> None:
    status: JobStatus = "paused" if job.stop_reason == "pause" else "queued"
    _move(tx, job, status, f"{why} The job will go on from its last checkpoint.", outcome, level)


def pause(tx: Transaction, job: Job) -> None:
    if job.status == "running":
        if job.stop_reason != "pause":
            ask_to_stop(tx, job, "pause")
    elif job.status != "paused":
        _move(tx, job, "paused", "Paused.")


def resume(tx: Transaction, job: Job) -> None:
    if job.status in ENDED:
        fix = "" if job.status == "succeeded" else " Retry it: POST /v1/jobs/{id}/retry."
        message = f"The job's status is {job.status}, so it cannot be resumed.{fix}"
        raise TuneryError(message, code="conflict")
    if job.status == "paused":
        _move_to_plan(tx, job, "Resumed. ")
    elif job.stop_reason == "pause":
        job.stop_reason = None  # if it is already saving, it is requeued instead
        add_event(tx, job, "stopping", "Resumed before it had paused.", reason=None)


def retry(tx: Transaction, job: Job) -> None:
    _move_to_plan(tx, job, "Retried. ")
    job.failures = 0


def succeed(tx: Transaction, job: Job, report: Json) -> None:
    is_conclusive = all(check["conclusive"] for check in report["checks"])
    doubt = "" if is_conclusive else ", which were inconclusive: the model barely moved"
    if error := report.get("error"):
        message = (
            f"The evaluation failed: {error['message']} The trained weights are unharmed. "
            "POST /v1/jobs/{id}/evaluate runs it again."
        )
        add_event(tx, job, "evaluation_failed", message, "warn", code=error["code"])
    done = f"The exports passed their checks{doubt}." if report["checks"] else "Evaluated."
    if kind_of(job.spec).answers_rows:
        done = "The predictions are written."
    job.report = report
    _move(tx, job, "succeeded", done)
    usage.recount_bytes(tx, job)
    for plan in dependencies.waiting_for(tx, job):
        # A plan that is being made will notice for itself that it is out of date.
        if plan.status == "succeeded" and not dependencies.unfinished(tx, plan):
            plan.status, plan.lost_attempts = "pending", 0
            if child := job_of(tx, plan):
                follow_plan(tx, child, f"{job.id} has succeeded. ")


def fail(tx: Transaction, job: Job, error: Json) -> None:
    _move(tx, job, "failed", error["message"], error["code"], "error", error)
    _end_chain(tx, job, f"{job.id} failed: {error['message']}")


def cancel(tx: Transaction, job: Job) -> None:
    """Cancels a job at once. Its worker finds the lease gone, and ends the process."""
    if job.status == "cancelled":
        return
    _move(tx, job, "cancelled", "Cancelled.")
    _end_chain(tx, job, f"{job.id} was cancelled.")


def job_of(tx: Transaction, plan: PlanRequest) -> Job | None:
    return tx.scalar(select(Job).where(Job.id == plan.job_id)) if plan.job_id else None


def close_plan(tx: Transaction, plan: PlanRequest, error: Json | None) -> None:
    """Marks a plan request as failed, so that no worker takes it again."""
    plan.status, plan.lease_expires_at, plan.error = "failed", None, error
    plan.is_provisional = False
    drop_dependencies_if_no_job(tx, plan)


def drop_dependencies_if_no_job(tx: Transaction, plan: PlanRequest) -> None:
    """Deletes the dependencies of a finished plan that has no job."""
    if plan.job_id is None:
        tx.execute(delete(Dependency).where(Dependency.plan_id == plan.id))


def _end_chain(tx: Transaction, first: Job, reason: str) -> None:
    """Fails every job and plan that waits, directly or not, for a job that will make no model."""
    if first.plan.status in ("pending", "running") or first.plan.is_provisional:
        close_plan(tx, first.plan, None)
    ended = [first]
    for job in ended:
        link = "" if job is first else f", which waited in vain for {first.id}"
        for plan in dependencies.waiting_for(tx, job):
            named = select(Dependency.param).filter_by(plan_id=plan.id, needed_id=job.id)
            error = {
                "message": f"It needs {job.id}{link}. {reason}",
                "code": "dependency_failed",
                "param": tx.scalar(named.limit(1)),
            }
            close_plan(tx, plan, error)
            if child := job_of(tx, plan):
                _move(tx, child, "failed", str(error["message"]), level="error", error=error)
                ended.append(child)


def _move(
    tx: Transaction,
    job: Job,
    status: JobStatus,
    message: str,
    outcome: str | None = None,
    level: str = "info",
    error: Json | None = None,
) -> None:
    if status not in _NEXT.get(job.status, ()):
        raise TuneryError(
            f"The job's status is {job.status}, which cannot become {status}.", code="conflict"
        )
    if job.status == "running":
        _end_attempt(tx, job, outcome or status)
    job.status, job.lease_expires_at, job.error = status, None, error
    job.stop_reason, job.is_reserving = None, False
    job.finished_at = tx.now if status in ENDED else None
    set_progress(job, stage=None, seconds_left=None)
    add_event(tx, job, "status", message, level, status=status)
    if status in ENDED:
        notices.announce_end(tx, job)
        notices.wake_feeds(tx, job)


def _end_attempt(tx: Transaction, job: Job, outcome: str) -> None:
    attempt = tx.get_one(Attempt, (job.id, job.attempt))
    # Charge only up to the lease's end, so that time when the box was off is not counted.
    attempt.ended_at = max(min(tx.now, job.lease_expires_at or tx.now), attempt.started_at)
    attempt.outcome = outcome
    usage.charge(tx, job, attempt)
    if attempt.made_progress:
        job.failures = 0
