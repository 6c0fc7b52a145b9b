"""The state machine of a job. Nothing else sets `Job.status`.

validating --> queued --> running --> succeeded
                  ^----------'  its worker stopped, or was lost
every state that has not ended --> failed | cancelled
"""

from typing import Any

from core.errors import TuneryError
from core.store.database import Transaction
from core.store.tables import Attempt, Event, Job, JobStatus, Json

ENDED: tuple[JobStatus, ...] = ("succeeded", "failed", "cancelled")
_NEXT: dict[JobStatus, tuple[JobStatus, ...]] = {
    "validating": ("queued", "failed", "cancelled"),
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


def fail(tx: Transaction, job: Job, error: Json) -> None:
    _move(tx, job, "failed", error["message"])
    job.error = error


def cancel(tx: Transaction, job: Job) -> None:
    """Takes effect at once: whoever works on the job finds its lease gone, and ends the process."""
    if job.status == "cancelled":
        return
    if job.plan.status in ("pending", "running"):
        job.plan.status, job.plan.lease_expires_at = "failed", None
    _move(tx, job, "cancelled", "Cancelled.")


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
