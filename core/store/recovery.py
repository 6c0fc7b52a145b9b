"""Taking work back from workers that have gone quiet."""

from itertools import takewhile

from sqlalchemy import delete, select

from core.store import plans, states
from core.store.database import Transaction
from core.store.tables import Attempt, Job, PlanRequest, Worker

MAX_LOST_ATTEMPTS = 3
KEEP_SECONDS = 24 * 3600
_KEEPS_DYING = {
    "message": f"Its worker was lost {MAX_LOST_ATTEMPTS} times with no progress in between. Look "
    "in the worker's log for why it dies (often for want of memory), then submit it again.",
    "code": "worker_lost",
    "param": None,
}


def expired(tx: Transaction) -> list[Job | PlanRequest]:
    found: list[Job | PlanRequest] = []
    for table in (Job, PlanRequest):
        lapsed = (table.status == "running") & (table.lease_expires_at < tx.now)
        found += tx.scalars(select(table).where(lapsed))
    return found


def take_back(tx: Transaction, work: Job | PlanRequest) -> None:
    if isinstance(work, PlanRequest):
        work.lost_attempts += 1
        if work.lost_attempts >= MAX_LOST_ATTEMPTS:
            plans.fail(tx, work, _KEEPS_DYING)
        else:
            plans.release(work)
    elif _lost_in_a_row(tx, work) >= MAX_LOST_ATTEMPTS:
        states.fail(tx, work, _KEEPS_DYING)
    else:
        states.requeue(tx, work, "lost", "Its worker went quiet.")


def _lost_in_a_row(tx: Transaction, job: Job) -> int:
    """Since the last checkpoint, and counting the attempt that is being taken back."""
    newest_first = select(Attempt).where(Attempt.job_id == job.id).order_by(Attempt.number.desc())
    fruitless = takewhile(lambda attempt: not attempt.made_progress, tx.scalars(newest_first))
    return sum(attempt.outcome in ("lost", None) for attempt in fruitless)


def forget_old(tx: Transaction) -> None:
    """Plans that belong to no job, and workers that are gone, are kept for a day."""
    old = tx.now - KEEP_SECONDS
    tx.execute(
        delete(PlanRequest).where(PlanRequest.job_id.is_(None), PlanRequest.created_at < old)
    )
    tx.execute(delete(Worker).where(Worker.alive_until < old))
