"""What each user uses, and the limits on it."""

from typing import Literal

from sqlalchemy import exists, func, select

from core.errors import TuneryError
from core.protocol.tasks import Manifest
from core.scheduling.snapshot import accrued, decayed
from core.store.database import Transaction
from core.store.policy import current_policy
from core.store.tables import Artifact, Attempt, Checkpoint, Dependency, File, Job, JobStatus, User

Limit = Literal["max_queued_jobs", "max_running_devices", "max_stored_bytes"]
NOT_STARTED: tuple[JobStatus, ...] = ("validating", "waiting", "queued", "paused")


def limit_of(tx: Transaction, user: User, limit: Limit) -> int | None:
    own = getattr(user, limit)
    return getattr(current_policy(tx), limit) if own is None else own


def charge(tx: Transaction, job: Job, attempt: Attempt) -> None:
    """Adds an ended attempt's time to its job and its owner. The owner's totals outlive the job."""
    assert attempt.ended_at is not None
    user, seconds = job.owner, max(attempt.ended_at - attempt.started_at, 0)
    job.seconds_used += seconds
    user.device_seconds += seconds * len(attempt.devices)
    user.recent_seconds, user.recent_at = recent_seconds(tx, user, [attempt]), tx.now


def recent_seconds(tx: Transaction, user: User, uncharged: list[Attempt]) -> float:
    """Returns the user's decayed device time, including `uncharged` attempts, for fair share."""
    policy = current_policy(tx)
    seconds = decayed(user.recent_seconds, tx.now - user.recent_at, policy)
    for attempt in uncharged:
        end = attempt.ended_at or tx.now
        held = accrued(end - attempt.started_at, policy) * len(attempt.devices)
        seconds += decayed(held, tx.now - end, policy)
    return seconds


def open_attempts(tx: Transaction, user: User) -> list[Attempt]:
    running = select(Job.id).where(Job.owner_id == user.id, Job.status == "running")
    return list(
        tx.scalars(select(Attempt).filter_by(ended_at=None).where(Attempt.job_id.in_(running)))
    )


def queued_jobs(tx: Transaction, user: User) -> int:
    own = (Job.owner_id == user.id) & Job.status.in_(NOT_STARTED)
    return tx.scalar(select(func.count()).where(own)) or 0


def stored_bytes(tx: Transaction, user: User) -> int:
    files = tx.scalar(select(func.sum(File.bytes)).where(File.owner_id == user.id))
    jobs = tx.scalar(select(func.sum(Job.stored_bytes)).where(Job.owner_id == user.id))
    return int(files or 0) + int(jobs or 0)


def recount_bytes(tx: Transaction, job: Job) -> None:
    """Recomputes `job.stored_bytes`. Call it when tokens, checkpoints or artifacts change."""
    job.stored_bytes = 0 if job.status == "succeeded" else job.plan.prepared_bytes
    for table in (Checkpoint, Artifact):
        manifests = tx.scalars(select(table.manifest).where(table.job_id == job.id))
        job.stored_bytes += sum(Manifest.model_validate(each).total_bytes for each in manifests)


def check_can_queue(tx: Transaction, user: User) -> None:
    most = limit_of(tx, user, "max_queued_jobs")
    if most is not None and queued_jobs(tx, user) >= most:
        raise _refusal(
            f"{user.name} has as many jobs waiting or paused as max_queued_jobs allows ({most}). "
            "Wait for one to start or cancel one"
        )


def check_devices(tx: Transaction, user: User, count: int) -> None:
    most = limit_of(tx, user, "max_running_devices")
    if most is not None and count > most:
        raise _refusal(
            f"The job asks for {count} of the devices, and {user.name}'s max_running_devices is "
            f"{most}. Ask for fewer",
            "resources.devices",
        )


def check_can_store(tx: Transaction, user: User, size: int, what: str) -> None:
    """Raises if `size` more bytes would exceed the user's storage limit.

    It counts what unfinished jobs have yet to write, so that none has to be stopped later.
    """
    most = limit_of(tx, user, "max_stored_bytes")
    if most is None:
        return
    stored, promised = stored_bytes(tx, user), _promised_bytes(tx, user)
    if stored + promised + size > most:
        raise _refusal(
            f"{what} needs about {size:,} bytes. {user.name} stores {stored:,}, unfinished jobs "
            f"will add {promised:,}, and max_stored_bytes is {most:,}. Delete files, jobs or "
            "checkpoints"
        )


def bytes_left(tx: Transaction, user: User) -> int | None:
    """Returns how many more bytes the user may store, or None if there is no limit."""
    most = limit_of(tx, user, "max_stored_bytes")
    return None if most is None else most - stored_bytes(tx, user) - _promised_bytes(tx, user)


def _promised_bytes(tx: Transaction, user: User) -> int:
    """Returns what the user's unfinished jobs are still to write.

    Checkpoints that are tagged, or that another job names, are kept on top of the plan's figure.
    """
    unfinished = (Job.owner_id == user.id) & Job.status.in_((*NOT_STARTED, "running"))
    planned = select(Job.id, Job.disk_bytes - Job.stored_bytes).where(unfinished)
    to_write = dict(tx.execute(planned).all())
    is_named = exists().where(
        Dependency.needed_id == Job.id, Dependency.checkpoint_id == Checkpoint.id
    )
    kept = select(Job.id, Checkpoint.manifest).join_from(Checkpoint, Job).where(unfinished)
    for job_id, manifest in tx.execute(kept.where(Checkpoint.tag.is_not(None) | is_named)):
        to_write[job_id] += Manifest.model_validate(manifest).total_bytes
    return sum(max(size, 0) for size in to_write.values())


def _refusal(message: str, param: str | None = None) -> TuneryError:
    fix = f"{message}, or ask an admin to raise the limit."
    return TuneryError(fix, code="limit_reached", param=param)
