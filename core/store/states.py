"""The state machine of a job. Nothing else sets `Job.status`.

validating --> queued --> running --> succeeded
  |     ^         ^----------'  its worker stopped, or was lost
  v     |  the jobs that it needs have succeeded
  waiting
every state that has not ended --> failed | cancelled
"""

from typing import Any

from sqlalchemy import delete, select

from core.errors import TuneryError
from core.store import dependencies
from core.store.database import Transaction
from core.store.tables import Attempt, Dependency, Event, Job, JobStatus, Json, PlanRequest

ENDED: tuple[JobStatus, ...] = ("succeeded", "failed", "cancelled")
_NEXT: dict[JobStatus, tuple[JobStatus, ...]] = {
    "validating": ("waiting", "queued", "failed", "cancelled"),
    "waiting": ("validating", "failed", "cancelled"),
    "queued": ("running", "failed", "cancelled"),
    "running": ("queued", *ENDED),
}


def add_event(
    tx: Transaction, job: Job, type: str, message: str, level: str = "info", **data: Any
) -> None:
    tx.add(
        Event(job_id=job.id, type=type, level=level, message=message, data=data, created_at=tx.now)
    )


def set_progress(job: Job, **changes: Any) -> None:
    job.progress = job.progress | changes  # a new object, or SQLAlchemy sees no change


def enqueue(tx: Transaction, job: Job) -> None:
    _move(tx, job, "queued", "Planned, and waiting for a device.")


def wait(tx: Transaction, job: Job, awaited: list[str]) -> None:
    _move(tx, job, "waiting", f"Checked, and waiting for {' and '.join(awaited)} to succeed.")


def start(tx: Transaction, job: Job, worker_id: str, device: Json, lease_seconds: float) -> None:
    _move(tx, job, "running", f"Attempt {job.attempt + 1} started on {device['name']}.")
    job.attempt += 1
    job.lease_expires_at = tx.now + lease_seconds
    job.started_at = job.started_at or tx.now
    set_progress(job, stage="loading")
    tx.add(
        Attempt(
            job_id=job.id,
            number=job.attempt,
            worker_id=worker_id,
            devices=[device],
            started_at=tx.now,
        )
    )


def requeue(tx: Transaction, job: Job, outcome: str, why: str) -> None:
    _move(tx, job, "queued", f"{why} The job will go on from its last checkpoint.", outcome)


def succeed(tx: Transaction, job: Job, report: Json) -> None:
    is_conclusive = all(check["conclusive"] for check in report["checks"])
    doubt = "" if is_conclusive else ", which were inconclusive: the model barely moved"
    _move(tx, job, "succeeded", f"The exports passed their checks{doubt}.")
    job.report = report
    for plan in dependencies.waiting_for(tx, job):
        # One that is being made finds for itself that it is out of date.
        if plan.status == "succeeded" and not dependencies.unfinished(tx, plan):
            plan.status, plan.lost_attempts = "pending", 0
            if child := job_of(tx, plan):
                _move(tx, child, "validating", f"{job.id} has succeeded. Planning from its result.")


def fail(tx: Transaction, job: Job, error: Json) -> None:
    _move(tx, job, "failed", error["message"])
    job.error = error
    _end_chain(tx, job, f"{job.id} failed: {error['message']}")


def cancel(tx: Transaction, job: Job) -> None:
    """Takes effect at once: whoever works on the job finds its lease gone, and ends the process."""
    if job.status == "cancelled":
        return
    _move(tx, job, "cancelled", "Cancelled.")
    _end_chain(tx, job, f"{job.id} was cancelled.")


def job_of(tx: Transaction, plan: PlanRequest) -> Job | None:
    return tx.scalar(select(Job).where(Job.id == plan.job_id)) if plan.job_id else None


def close_plan(tx: Transaction, plan: PlanRequest, error: Json | None) -> None:
    """Nothing more will be made of it."""
    plan.status, plan.lease_expires_at, plan.error = "failed", None, error
    plan.is_provisional = False
    forget_needs_of_lone(tx, plan)


def forget_needs_of_lone(tx: Transaction, plan: PlanRequest) -> None:
    if plan.job_id is None:
        tx.execute(delete(Dependency).where(Dependency.plan_id == plan.id))


def _end_chain(tx: Transaction, first: Job, reason: str) -> None:
    """Fails all that waits for a job that will give no model, however far down the chain."""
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
                _move(tx, child, "failed", str(error["message"]))
                child.error = error
                ended.append(child)


def _move(
    tx: Transaction, job: Job, status: JobStatus, message: str, outcome: str | None = None
) -> None:
    if status not in _NEXT.get(job.status, ()):
        raise TuneryError(
            f"The job's status is {job.status}, which cannot become {status}.", code="conflict"
        )
    if job.status == "running":
        attempt = tx.get_one(Attempt, (job.id, job.attempt))
        attempt.ended_at, attempt.outcome = tx.now, outcome or status
    job.status, job.lease_expires_at = status, None
    job.finished_at = tx.now if status in ENDED else None
    set_progress(job, stage=None, seconds_left=None)
    add_event(tx, job, "status", message, "error" if status == "failed" else "info", status=status)
